"""One session on one `Watch` stream."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import session_not_found
from tenure.runner.hub import LiveAnswer
from tenure.store.incarnations import requested_birth

# What a stream keeps for a client that lags. Past it, events are read from Postgres again.
QUEUED_BYTES = 16 * limits.MIB


class Stream(Protocol):
    queued_bytes: int

    def mark(self, follower: "Follower", *, urgent: bool) -> None: ...


class Follower:
    """Only ever sends the event after `seq`, so there is no gap and no duplicate."""

    def __init__(self, stream: Stream, follow: pb.Follow) -> None:
        self._stream = stream
        self.session_id, self.tag = follow.session_id, follow.tag
        self.seq = self.known_seq = follow.after_seq if follow.HasField("after_seq") else -1
        self.wanted_birth = requested_birth(follow.create_time)
        self._birth_told = False
        self.birth: int | None = None  # Set once the session is known to be the caller's.
        self._heard: dict[int, int] = {}  # Until then, the last event heard of, by birth.
        self.failure: pb.Failure | None = None
        self.queue: deque[tuple[pb.Event, int]] = deque()
        self._spelled = ("", 0, 0)  # An answer, and the bytes of its text and reasoning sent.

    @property
    def behind(self) -> bool:
        return not self.queue and self.seq < self.known_seq

    def admit(self, birth: int, last_seq: int) -> None:
        self.birth = birth
        self.advance(birth, max(last_seq, self._heard.get(birth, -1)))

    def offer(self, birth: int, events: Sequence[pb.Event]) -> None:
        self.advance(birth, events[-1].seq)
        if birth == self.birth and self._stream.queued_bytes < QUEUED_BYTES:
            self.enqueue(events)
        self.touch(urgent=events[-1].HasField("status_changed"))

    def enqueue(self, events: Sequence[pb.Event]) -> None:
        for event in events:
            if event.seq == self.seq + len(self.queue) + 1:
                self.queue.append((event, size := event.ByteSize()))
                self._stream.queued_bytes += size

    def advance(self, birth: int, last_seq: int) -> None:
        if self.birth is None:
            self._heard[birth] = max(last_seq, self._heard.get(birth, -1))
        elif birth > self.birth:
            self.fail(session_not_found(self.session_id).failure)
        elif birth == self.birth and last_seq > self.known_seq:
            self.known_seq = last_seq
            self.touch(urgent=False)

    def touch(self, *, urgent: bool) -> None:
        self._stream.mark(self, urgent=urgent)

    def fail(self, failure: pb.Failure) -> None:
        self.failure = failure
        self.touch(urgent=True)

    def fill(self, frame: pb.WatchResponse, room: int, live: LiveAnswer | None) -> int:
        """Add updates while there is room, and return the room left."""
        first = len(frame.updates)
        while self.queue and room > 0:
            event, size = self.queue[0]
            if event.HasField("answer_ended"):
                parts = event.answer_ended.parts
                text = "".join([part.text for part in parts]).encode()
                reasoning = "".join([part.reasoning for part in parts]).encode()
                room -= self._spell(frame, event.answer_ended.message_id, text, reasoning)
                if room <= 0:
                    break
            frame.updates.add(session_id=self.session_id, tag=self.tag, event=event)
            self.queue.popleft()
            self._stream.queued_bytes -= size
            self.seq, room = event.seq, room - size - len(self.session_id)
        if live and (live.birth, live.seq) == (self.birth, self.seq) and room > 0:
            room -= self._spell(frame, live.message_id, live.text, live.reasoning)
        if not self._birth_told and len(frame.updates) > first:
            frame.updates[first].create_time.FromMicroseconds(self.birth or 0)
            self._birth_told = True
        return room

    def _spell(
        self,
        frame: pb.WatchResponse,
        message_id: str,
        text: bytes | bytearray,
        reasoning: bytes | bytearray,
    ) -> int:
        """Add what is still unsent of an answer, and return its size."""
        if self._spelled[0] != message_id:
            self._spelled = (message_id, 0, 0)
        _, text_sent, reasoning_sent = self._spelled
        text, reasoning = text[text_sent:], reasoning[reasoning_sent:]
        if not (text or reasoning):
            return 0
        self._spelled = (message_id, text_sent + len(text), reasoning_sent + len(reasoning))
        delta = frame.updates.add(session_id=self.session_id, tag=self.tag).delta
        delta.message_id, delta.text = message_id, text.decode()
        if reasoning:
            delta.reasoning = reasoning.decode()
        return len(text) + len(reasoning) + len(self.session_id)
