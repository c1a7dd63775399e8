"""Seeded filler that tokenizes like the real thing."""

import random
import re

WORDS = [
    "the",
    "lease",
    "ends",
    "when",
    "a",
    "runner",
    "stops",
    "and",
    "its",
    "sessions",
    "move",
    "on",
    "to",
    "another",
    "with",
    "room",
]
HANZI = "会话在进程和机器之外继续运行每一步都写入日志租约到期之后由另一个节点接管工作"


def english(characters, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=characters // 2))[:characters]


def chinese(characters, seed=0):
    return "".join(random.Random(seed).choices(HANZI, k=characters))


def code(characters, seed=0):
    rng = random.Random(seed)
    lines = (
        f"    {rng.choice(WORDS)}_{rng.randrange(999)} = f(x[{n}], 0x{rng.getrandbits(24):x})\n"
        for n in range(characters // 20)
    )
    return "".join(lines)[:characters]


def inside(tag, text):
    """What the one pair of these tags holds."""
    [inner] = re.findall(f"<{tag}>\n(.*?)\n?</{tag}>", text, re.DOTALL)
    assert text.count(f"</{tag}>") == 1
    return inner
