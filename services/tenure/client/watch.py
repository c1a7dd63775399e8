"""One session's updates, without a gap or a repeat however often the connection is lost."""

import time
from collections import deque
from collections.abc import AsyncGenerator

from tenure import v1 as pb
from tenure.client.retries import Patience
from tenure.concurrency import Bell
from tenure.core.errors import TenureError
from tenure.follows import FollowStream

# A reader that falls this far behind is taken off the shared stream, and later catches up.
BACKLOG = 4096
# A follow that lasted longer than any attempt to connect was working, even if it was quiet.
HEALTHY_S = 30


class Subscription:
    def __init__(self, stream: FollowStream, session_id: str, after_seq: int, birth: int) -> None:
        self._stream = stream
        self.updates: deque[pb.Update] = deque()
        self.arrived = Bell()
        self.open = True
        self.opened_at = time.monotonic()
        self._follow = stream.follow(session_id, after_seq, self._take, birth)

    def close(self) -> None:
        self.open = False
        self._stream.unfollow(self._follow)

    def _take(self, update: pb.Update) -> None:
        self.updates.append(update)
        self.arrived.ring()
        if len(self.updates) >= BACKLOG:
            self.close()


class Spelling:
    """Drops the text that a new follow repeats, as it spells the open answer from its start."""

    def __init__(self) -> None:
        self._message_id = ""
        self._text = self._reasoning = 0  # Characters passed on,
        self._text_again = self._reasoning_again = 0  # and how many of them are yet to come again.

    def restart(self) -> None:
        self._text_again, self._reasoning_again = self._text, self._reasoning

    def trim(self, delta: pb.Delta) -> bool:
        """Return whether anything is left."""
        if delta.message_id != self._message_id:
            self._message_id, self._text, self._reasoning = delta.message_id, 0, 0
            self.restart()
        text, reasoning = delta.text, delta.reasoning
        if self._text_again or self._reasoning_again:
            delta.text = text[self._text_again :]
            delta.reasoning = reasoning[self._reasoning_again :]
            self._text_again = max(0, self._text_again - len(text))
            self._reasoning_again = max(0, self._reasoning_again - len(reasoning))
            text, reasoning = delta.text, delta.reasoning
        self._text += len(text)
        self._reasoning += len(reasoning)
        return bool(text or reasoning)


async def watch(
    stream: FollowStream, session_id: str, after_seq: int, patience: Patience, birth: int = 0
) -> AsyncGenerator[pb.Update]:
    """It never goes on in a later session with the same id. The first update tells the `birth`."""
    spelling = Spelling()
    while True:
        spelling.restart()
        subscription = Subscription(stream, session_id, after_seq, birth)
        try:
            while subscription.updates or (subscription.open and await subscription.arrived.wait()):
                if not subscription.updates:
                    continue
                update = subscription.updates.popleft()
                kind = update.WhichOneof("body")
                if kind == "error":
                    if time.monotonic() - subscription.opened_at > HEALTHY_S:
                        patience.reset()
                    await patience.pause_or_raise(TenureError.of(update.error))
                    break
                patience.reset()
                birth = birth or update.create_time.ToMicroseconds()
                if kind == "event":
                    after_seq = update.event.seq
                if kind != "delta" or spelling.trim(update.delta):
                    yield update
        finally:
            subscription.close()
