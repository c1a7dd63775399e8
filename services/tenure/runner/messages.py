"""A page of a session's messages, folded from only the events that it needs."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple

from pydantic import Field

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.history import History
from tenure.core.summary import birth_of
from tenure.runner.paged_reads import PagedReads
from tenure.store.events import Events

Count = Annotated[int, Field(ge=0, lt=2**62)]


class Place(NamedTuple):
    """Where a page begins: an event outside any turn, then messages and parts to pass over."""

    seq: Count = 0
    messages: Count = 0
    parts: Count = 0


class Turns(NamedTuple):
    """Whole turns, enough to fill a page."""

    messages: list[pb.Message]
    places: list[Place]  # Of each message,
    end: Place | None  # and of the next.


class MessagePages:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._long_turns = PagedReads[Turns](lambda turns: size_of(turns.messages))

    async def read(
        self, session: pb.Session, start: Place, items: int
    ) -> tuple[list[pb.Message], Place | None]:
        fold = partial(_fold, self._events, session, start, items)
        if start.parts:  # It goes on within an answer, which may fill many more pages.
            key = session.id, birth_of(session), session.last_seq, start.seq, start.messages, items
            turns = await self._long_turns.get(key, fold)
        else:
            turns = await fold()
        page, rest = cut_page(turns.messages, start, items)
        return page, turns.places[rest.messages]._replace(parts=rest.parts) if rest else turns.end


def size_of(messages: Sequence[pb.Message]) -> int:
    """Roughly, in memory."""
    return sum(message.ByteSize() + limits.KIB for message in messages)


def cut_page(
    messages: Sequence[pb.Message], start: Place, items: int
) -> tuple[list[pb.Message], Place | None]:
    """A page of these messages, and where in them the next begins."""
    page: list[pb.Message] = []
    room = limits.PAGE_BYTES
    for index in range(start.messages, len(messages)):
        if len(page) == items or room <= 0:
            return page, Place(start.seq, index)
        message = messages[index]
        if not message.HasField("assistant"):
            page.append(message)
            room -= message.ByteSize()
            continue
        parts = message.assistant.parts
        first = end = 0 if page else start.parts
        while end < len(parts) and room > 0:
            room -= parts[end].ByteSize()
            end += 1
        whole = first == 0 and end == len(parts)
        page.append(message if whole else _with_parts(message, parts[first:end]))
        if end < len(parts):
            return page, Place(start.seq, index, end)
    return page, None


def _with_parts(message: pb.Message, parts: Sequence[pb.Part]) -> pb.Message:
    """Field by field, as a copy of the whole would take as long as all its pages."""
    answer = {field.name: value for field, value in message.assistant.ListFields()}
    fields = {field.name: value for field, value in message.ListFields()}
    answer["parts"] = parts
    fields["assistant"] = pb.AssistantMessage(**answer)
    return pb.Message(**fields)


async def _fold(events: Events, session: pb.Session, start: Place, items: int) -> Turns:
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
                return Turns(history.messages[:-1], places, Place(event.seq))
            inside = None if outside_turn else places[-1]._replace(messages=places[-1].messages + 1)
            places.append(inside or Place(event.seq))
        size += event.ByteSize()
    return Turns(history.messages, places, None)
