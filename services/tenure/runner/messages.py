"""A page of a session's messages, folded from only the events that it needs."""

from typing import Annotated, NamedTuple

from pydantic import Field

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.history import History
from tenure.store.events import Events

Count = Annotated[int, Field(ge=0, lt=2**62)]


class Place(NamedTuple):
    """Where a page begins: an event outside any turn, then messages and parts to pass over."""

    seq: Count = 0
    messages: Count = 0
    parts: Count = 0


async def message_page(
    events: Events, session: pb.Session, start: Place, items: int
) -> tuple[list[pb.Message], Place | None]:
    messages, places, end = await _fold(events, session, start, items)
    page, rest = cut_page(messages, start, items)
    return page, places[rest.messages]._replace(parts=rest.parts) if rest else end


def cut_page(
    messages: list[pb.Message], start: Place, items: int
) -> tuple[list[pb.Message], Place | None]:
    """A page of these messages, which it may shorten, and where in them the next begins."""
    page: list[pb.Message] = []
    room = limits.PAGE_BYTES
    for index in range(start.messages, len(messages)):
        if len(page) == items or room <= 0:
            return page, Place(start.seq, index)
        message = messages[index]
        page.append(message)
        if not message.HasField("assistant"):
            room -= message.ByteSize()
            continue
        parts, passed = message.assistant.parts, start.parts if len(page) == 1 else 0
        del parts[:passed]
        for taken, part in enumerate(parts):
            if room <= 0:
                del parts[taken:]
                return page, Place(start.seq, index, passed + taken)
            room -= part.ByteSize()
    return page, None


async def _fold(
    events: Events, session: pb.Session, start: Place, items: int
) -> tuple[list[pb.Message], list[Place], Place | None]:
    """Whole turns, enough to fill a page: their messages, the place of each, and of the next."""
    history, size = History(whole=True), 0
    places: list[Place] = []
    async for event in events.between(session, start.seq - 1, session.last_seq):
        if event.HasField("input_promoted") and event.input_promoted.input_id not in history.inbox:
            for admission in await events.admissions(session, [event.input_promoted.input_id]):
                history.apply(admission)
                size += admission.ByteSize()
        outside_turn = not history.in_turn
        history.apply(event)
        if len(history.messages) > len(places):
            taken = len(places) - start.messages
            if outside_turn and taken > 0 and (taken >= items or size >= limits.PAGE_BYTES):
                return history.messages[:-1], places, Place(event.seq)
            inside = None if outside_turn else places[-1]._replace(messages=places[-1].messages + 1)
            places.append(inside or Place(event.seq))
        size += event.ByteSize()
    return history.messages, places, None
