"""Reading many slow streams once a frame, and not at each delta.

Watchers get deltas in frames anyway. Between two, a stream's bytes wait in its socket, which costs
nothing, and one read then takes them all.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from tenure.core.limits import FRAME_S

# A pause also puts off the end of an answer, so it is made only where it pays: among many
# streams, and in one that has long been coming in small pieces.
MANY_STREAMS = 16
AFTER_READS = 8
SMALL_READ_BYTES = 4096


class Pacer:
    def __init__(self) -> None:
        self._streams = 0
        self._paused: list[asyncio.Transport] = []

    @contextmanager
    def counting(self) -> Iterator[None]:
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    def pays(self, reads: int, size: int) -> bool:
        return reads >= AFTER_READS and size < SMALL_READ_BYTES and self._streams >= MANY_STREAMS

    def pause(self, transport: asyncio.Transport) -> None:
        """Until the next frame, which all streams share."""
        if not self._paused:
            asyncio.get_running_loop().call_later(FRAME_S, self._resume)
        transport.pause_reading()
        self._paused.append(transport)

    def _resume(self) -> None:
        paused, self._paused = self._paused, []
        for transport in paused:
            if not transport.is_closing():
                transport.resume_reading()
