"""The threads that tools block in. Every session shares them, and none can take them all."""

import asyncio
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

# Work that may be long. It yields wherever it can pause, and returns its result.
Steps = Generator[None, None, T]

SLICE_S = 0.05


class FairPool:
    """Each session may queue only a few jobs at a time, so nobody waits behind many of them."""

    def __init__(self, name: str, *, threads: int, per_session: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._per_session = per_session
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, session_id: str, function: Callable[..., T], *arguments: object) -> T:
        async with self._shares.setdefault(session_id, asyncio.Semaphore(self._per_session)):
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, function, *arguments)


# Work with a bound on its size, such as a write. It never waits behind a scan or a snapshot.
FILES = FairPool("files", threads=32, per_session=2)
# Scans keep the interpreter busy. More threads would not speed them up, and would slow all else.
SCANS = FairPool("scan", threads=2, per_session=1)
# These wait for git, and for each other if they are of one directory.
SNAPSHOTS = FairPool("snapshot", threads=64, per_session=1)


def run_in_place(steps: Steps[str]) -> str:
    """For work that is known to be short."""
    try:
        while True:
            next(steps)
    except StopIteration as finished:
        return str(finished.value)


async def run_in_slices(
    session_id: str, steps: Steps[str], check: Callable[[float], None], first: FairPool = SCANS
) -> str:
    """Go to the back of the queue after each slice of time, so that sessions take turns.

    `check` is given the seconds of work so far, before each slice. It raises to end the work.
    """
    worked_s, pool = 0.0, first

    def run_slice() -> str | None:
        nonlocal worked_s
        started = time.monotonic()
        try:
            check(worked_s)
            while time.monotonic() - started < SLICE_S:
                next(steps)
        except StopIteration as finished:
            return str(finished.value)
        except BaseException:
            steps.close()
            raise
        worked_s += time.monotonic() - started
        return None

    while (result := await pool.run(session_id, run_slice)) is None:
        pool = SCANS
    return result
