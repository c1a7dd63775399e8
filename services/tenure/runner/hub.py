"""What this runner hears of sessions, passed to whoever follows them. Nothing here waits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tenure import v1 as pb
from tenure.core.summary import birth_of


@dataclass(slots=True, eq=False)
class LiveAnswer:
    """The text so far, as UTF-8. Followers read what they lack, so a slow one costs nothing."""

    birth: int
    message_id: str
    seq: int  # The answer was still open after this event.
    text: bytearray = field(default_factory=bytearray)
    reasoning: bytearray = field(default_factory=bytearray)
    begun: bool = False


class Listener(Protocol):
    def offer(self, birth: int, events: Sequence[pb.Event]) -> None: ...
    def advance(self, birth: int, last_seq: int) -> None: ...
    def touch(self, *, urgent: bool) -> None: ...
    def fail(self, failure: pb.Failure) -> None: ...


class Hub:
    def __init__(self) -> None:
        self.listeners: dict[str, set[Listener]] = {}
        self.live: dict[str, LiveAnswer] = {}

    def add(self, session_id: str, listener: Listener) -> None:
        self.listeners.setdefault(session_id, set()).add(listener)

    def remove(self, session_id: str, listener: Listener) -> None:
        self.listeners[session_id].remove(listener)
        if not self.listeners[session_id]:
            del self.listeners[session_id]

    def announce(self, session: pb.Session, events: Sequence[pb.Event]) -> None:
        """Consecutive committed events of one session. They may be old, or follow a gap."""
        session_id = session.id
        if (live := self.live.get(session_id)) and live.birth == birth_of(session):
            for event in events:
                if event.seq == live.seq + 1:
                    live.seq = event.seq
                    if event.HasField("answer_ended"):
                        self.end_answer(session_id, live)
        for listener in self.listeners.get(session_id, ()):
            listener.offer(birth_of(session), events)

    def begin_answer(self, session_id: str, live: LiveAnswer) -> None:
        # A runner that has lost the session may still be heard from.
        other = self.live.get(session_id)
        if other is None or (other.birth, other.seq) <= (live.birth, live.seq):
            self.live[session_id] = live

    def answer_grew(self, session_id: str, live: LiveAnswer) -> None:
        for listener in self.listeners.get(session_id, ()):
            listener.touch(urgent=not live.begun)
        live.begun = True

    def end_answer(self, session_id: str, live: LiveAnswer | None) -> None:
        if live and self.live.get(session_id) is live:
            del self.live[session_id]
