"""Runs stored logs through `LogValidator`, and remembers how far, so that each is read once."""

from collections.abc import Sequence
from contextlib import aclosing, suppress

from cachetools import LRUCache

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.validation import LogValidator
from tenure.store.events import Events

KEPT_BYTES = 64 * limits.MIB


class LogValidators:
    """What is remembered is never trusted. An event's id stands for the whole log up to it, so a
    validator is used again only if the log still has the event that it took last.
    """

    def __init__(self, events: Events) -> None:
        self._events = events
        self._kept = LRUCache[str, LogValidator](KEPT_BYTES, getsizeof=LogValidator.size)

    async def check(
        self, session: pb.Session, through_seq: int, through_id: str, more: Sequence[pb.Event] = ()
    ) -> LogValidator:
        """Check the stored log up to the event with this seq and id, followed by `more`.

        An id that is not known may be left empty, which costs a read.
        """
        kept = self._kept.get(session.id)
        if kept and (kept.last_seq, kept.last_id) == (through_seq, through_id):
            validator = kept.clone()
        else:
            validator = await self._read(session, through_seq, kept)
        validator.take(more)
        return validator

    def keep(self, session_id: str, validator: LogValidator) -> None:
        """Call this once the events that it has taken are stored."""
        with suppress(ValueError):  # It is over the limit by itself.
            self._kept[session_id] = validator

    async def _read(
        self, session: pb.Session, through_seq: int, kept: LogValidator | None
    ) -> LogValidator:
        validator = LogValidator()
        if kept and 0 <= kept.last_seq <= through_seq:
            last = await self._events.page(session, kept.last_seq - 1, items=1)
            if last and last[0].id == kept.last_id:
                validator = kept.clone()
        unread = self._events.between(session, validator.last_seq, through_seq)
        async with aclosing(unread) as events:
            async for event in events:
                validator.take([event])
        self.keep(session.id, validator.clone())
        return validator
