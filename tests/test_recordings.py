"""Real providers' recorded responses, if there are any in the folder that `STREAMS` names.

Each is `PROTOCOL/NAME.sse` or, for an HTTP error, `NAME.json`, beside `NAME.expected.json`.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

from tenure.llm.errors import ModelError, Overflow, refusal
from tests.support.streams import decode

FOLDER = Path(os.environ.get("STREAMS", Path(__file__).parents[2] / "shared/streams"))
RECORDINGS = [
    str(path.relative_to(FOLDER)).removesuffix(".expected.json")
    for path in sorted(FOLDER.glob("*/*.expected.json"))
]
ANTHROPIC_INPUT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def parsed(arguments):
    with suppress(ValueError):
        return json.loads(arguments or "{}")
    return arguments


def play(name, expected, seed):
    if not (stream := FOLDER / f"{name}.sse").exists():
        raise refusal(expected["error"]["status"], {}, (FOLDER / f"{name}.json").read_bytes())
    return decode(stream.read_bytes(), seed, name.partition("/")[0])


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_gives_what_is_expected_however_it_is_split(name):
    expected = json.loads((FOLDER / f"{name}.expected.json").read_text())
    for seed in range(3):
        if expected["finish"] == "error":
            with pytest.raises(ModelError) as error:
                play(name, expected, seed)
            assert isinstance(error.value, Overflow) == ("overflow" in name)
            assert error.value.transient == ("rate_limit" in name or "groq_error" in name)
            continue
        draft, usage = play(name, expected, seed), expected["usage"] or {}
        parts = draft.parts(with_calls=True)
        calls = [part.tool for part in parts if part.HasField("tool")]
        hosted = [part.hosted_tool for part in parts if part.hosted_tool]
        assert "".join(part.text for part in parts) == expected["text"]
        assert "".join(part.reasoning for part in parts) == expected["reasoning"]
        assert [{"name": c.name, "arguments": parsed(c.arguments)} for c in calls] == expected[
            "tool_calls"
        ]
        assert [each for each in hosted if not each.endswith("result")] == expected["hosted_tools"]
        metadata = "".join(part.provider_metadata for part in parts)
        assert all(opaque in metadata for opaque in expected["opaque"])
        sent = usage.get("prompt_tokens", sum(usage.get(key, 0) for key in ANTHROPIC_INPUT))
        written = usage.get("completion_tokens", usage.get("output_tokens", 0))
        assert (draft.usage.input_tokens, draft.usage.output_tokens) == (sent, written)
