"""A past turn's request, from the log alone, by the code that first made it."""

from functools import partial
from typing import NamedTuple

from google.protobuf.message import DecodeError

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.summary import birth_of
from tenure.llm.request import TurnRequests
from tenure.runner.offloading import request_body
from tenure.store.incarnations import incarnation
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
    place = await log.events.find_turn(session, turn)
    if place is None:
        message = f"session {session.id} has " + (f"no turn {turn}" if turn else "made no request")
        raise TenureError(pb.ERROR_REASON_MESSAGE_NOT_FOUND, message)
    turn, seq, checkpoint_seq = place
    then = incarnation(session.id, birth_of(session))
    then.last_seq, then.checkpoint_seq = seq, checkpoint_seq
    history = await log.fold(then)
    started = history.last_event
    setup = await log.contents.whole(session.id, started.turn_started.setup_hash.hex())
    requests = TurnRequests(await log.events.id_at(session, seq))
    try:
        builder = requests.builder(pb.RequestSetup.FromString(setup), history)
        read = partial(log.contents.by_hash, session.id)
        body = await request_body(session.id, builder, history.messages, read)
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
