"""What a driver must do, written once for the peers.

A driver is any command. Its last argument is the path of a JSON file with the fields of `Job`.

1. Start what you need. Every process must remain a descendant of the driver, or it is not counted.
2. Offer a tool `read` that takes `path` (or `filePath`) and returns the file's text.
3. Run the warm-up session, then print `READY` and your versions.
4. Wait for a line on standard input.
5. Run all prompts at once to their end, each as the first message of a new session. Make every step
   durable before the next begins, and consume every text delta as a UI would.
6. Print `DONE` and the number of characters in those deltas.
7. Stay alive until standard input closes, then stop your processes and exit.
"""

import asyncio
import gc
import json
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

MODEL = "bench"
API_KEY = "unused"
POOL_SIZE = 10


@dataclass(frozen=True)
class Job:
    database_url: str
    model_url: str
    work_dir: str
    state_dir: str
    warmup: str
    prompts: list[str]

    @classmethod
    def load(cls) -> "Job":
        return cls(**json.loads(Path(sys.argv[-1]).read_text()))


def variant(default: str, *others: str) -> str:
    """The VARIANT of PEER:VARIANT."""
    chosen = sys.argv[1] if len(sys.argv) > 2 else default
    if chosen not in (default, *others):
        sys.exit(f"the variants are: {', '.join((default, *others))}")
    return chosen


def versions(*distributions: str) -> str:
    return " ".join(f"{name}=={version(name)}" for name in distributions)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@asynccontextmanager
async def server(
    command: list[str], env: Mapping[str, str], is_up: Callable[[], Awaitable[bool]]
) -> AsyncIterator[None]:
    """Run a child process for the length of the block, entering it once the child is up."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=env) as process:
        try:
            while not await is_up():
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} exited with status {process.returncode}")
                await asyncio.sleep(0.1)
            yield
        finally:
            process.kill()


class Screen:
    """Stands in for a UI: every text delta is handed to it."""

    def __init__(self) -> None:
        self.chars = 0

    def show(self, text: str) -> None:
        self.chars += len(text)


screen = Screen()


async def drive(job: Job, run_session: Callable[[str, str], Awaitable[object]], about: str) -> None:
    """Follow the contract. `run_session(session_id, prompt)` runs one session to its end."""
    await run_session("warmup", job.warmup)
    screen.chars = 0
    gc.collect()
    gc.freeze()  # Keep the imported frameworks out of the timed part's collections.
    print("READY", about, flush=True)
    if not await asyncio.to_thread(sys.stdin.readline):
        return
    await asyncio.gather(*(run_session(f"s{i}", prompt) for i, prompt in enumerate(job.prompts)))
    print("DONE", screen.chars, flush=True)
    await asyncio.to_thread(sys.stdin.read)
