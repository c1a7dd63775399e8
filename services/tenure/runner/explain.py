"""A past turn's request, from the log alone, by the code that first made it."""

from typing import NamedTuple

from google.protobuf.message import DecodeError

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.llm.request import TurnRequests
from tenure.store.log import Log

# Content from elsewhere is checked only against its hash, so a stored setup may hold anything.
UNUSABLE_SETUP = (DecodeError, LookupError, TypeError, ValueError, AttributeError)


class Explanation(NamedTuple):
    turn: int
    started: pb.Event
    body: bytes
    exact: bool | None  # None if the log has no hash of the body that was sent.


async def explain(log: Log, session: pb.Session, turn: int) -> Explanation:
    """Turn 0 is the last."""
    place = await log.events.find_turn(session.id, turn)
    if place is None:
        message = f"session {session.id} has " + (f"no turn {turn}" if turn else "made no request")
        raise TenureError(pb.ERROR_REASON_MESSAGE_NOT_FOUND, message)
    turn, seq, checkpoint_seq = place
    history = await log.fold(pb.Session(id=session.id, last_seq=seq, checkpoint_seq=checkpoint_seq))
    [started] = await log.events.page(session.id, seq - 1, items=1)
    setup = await log.contents.whole(session.id, started.turn_started.setup_hash.hex())
    requests = TurnRequests(await log.events.id_at(session.id, seq))
    try:
        builder = requests.builder(pb.RequestSetup.FromString(setup), history)
        contents = await log.contents.by_hash(session.id, builder.wanted(history.messages))
        body = builder.body(history.messages, len(history.messages) - 1, contents)
    except UNUSABLE_SETUP as error:
        message = f"the stored setup of turn {turn} is damaged, or is of a later release"
        raise TenureError(pb.ERROR_REASON_MESSAGE_UNDECODABLE, message) from error
    sent_hash = await _sent_hash(log, session, seq)
    return Explanation(turn, started, body, builder.hash() == sent_hash if sent_hash else None)


async def _sent_hash(log: Log, session: pb.Session, seq: int) -> bytes:
    """It is in the turn's `AnswerEnded`, before which only clients' events can have come."""
    while page := await log.events.page(session, seq, items=4):
        for event in page:
            if event.HasField("answer_ended"):
                return event.answer_ended.request_hash
        seq = page[-1].seq
    return b""
