"""Work on a history that is usually small, and now and then large enough to stall the event loop.

Small work is done in place, since a thread would cost more than it does. Large work goes to threads
that sessions share fairly.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import inf
from typing import TypeVar

from tenure import v1 as pb
from tenure.core import limits
from tenure.llm.request import RequestBuilder
from tenure.llm.tokens import count_tokens, load_vocabulary
from tenure.runner.tools.pools import FairPool

T = TypeVar("T")

HISTORIES = FairPool("history", threads=4, per_session=1)

# Each of these takes a few milliseconds.
COUNTED_IN_PLACE = 64 * limits.KIB
ENCODED_IN_PLACE = 256 * limits.KIB
COPIED_IN_PLACE = 4 * limits.MIB
# What one more text or message costs, however short, in bytes that would cost as much.
ITEM_BYTES = 256


class _TooMuch(Exception):
    pass


class TokenCounter:
    """For one session. How much there is to count shows only in counting, so it tries in place."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._allowance = inf

    def count(self, text: str) -> int:
        self._allowance -= len(text) + ITEM_BYTES
        if self._allowance < 0:
            raise _TooMuch
        return count_tokens(text)

    async def run(self, work: Callable[[], T], *, other_bytes: int = 0) -> T:
        """`work` calls `count`, and may be begun twice. It counts `other_bytes` by other means."""
        if other_bytes <= COUNTED_IN_PLACE and load_vocabulary.cache_info().currsize:
            self._allowance = COUNTED_IN_PLACE
            try:
                return work()
            except _TooMuch:
                pass
            finally:
                self._allowance = inf
        return await HISTORIES.run(self._session_id, work)


async def request_body(
    session_id: str,
    builder: RequestBuilder,
    messages: Sequence[pb.Message],
    read: Callable[[set[str]], Awaitable[Mapping[str, bytes]]],
) -> bytes:
    """For the turn whose answer is the last message. `read` gives stored files by their hashes."""
    large = builder.size > COPIED_IN_PLACE or _exceed(messages[builder.encoded :], ENCODED_IN_PLACE)
    if large:
        wanted = await HISTORIES.run(session_id, builder.wanted, messages)
    else:
        wanted = builder.wanted(messages)
    files = await read(wanted) if wanted else {}
    build = partial(builder.body, messages, len(messages) - 1, files)
    if large or sum(map(len, files.values())) > ENCODED_IN_PLACE:
        return await HISTORIES.run(session_id, build)
    return build()


def _exceed(messages: Iterable[pb.Message], limit: int) -> bool:
    return any(size > limit for size in accumulate(m.ByteSize() + ITEM_BYTES for m in messages))
