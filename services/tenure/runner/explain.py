"""A past turn's request, from the log alone, by the code that first made it."""

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.llm.request import TurnRequests
from tenure.store.log import Log


async def explain(log: Log, session: pb.Session, turn: int) -> tuple[int, pb.Event, bytes]:
    """The turn's number, its `TurnStarted` and its body. Turn 0 is the last."""
    place = await log.events.find_turn(session.id, turn)
    if place is None:
        message = f"session {session.id} has " + (f"no turn {turn}" if turn else "made no request")
        raise TenureError(pb.ERROR_REASON_MESSAGE_NOT_FOUND, message)
    turn, seq, checkpoint_seq = place
    history = await log.fold(pb.Session(id=session.id, last_seq=seq, checkpoint_seq=checkpoint_seq))
    [started] = await log.events.page(session.id, seq - 1, items=1)
    setup = await log.contents.whole(session.id, started.turn_started.setup_hash.hex())
    requests = TurnRequests(await log.events.id_at(session.id, seq))
    builder = requests.builder(pb.RequestSetup.FromString(setup), history)
    contents = await log.contents.by_hash(session.id, builder.wanted(history.messages))
    return turn, started, builder.body(history.messages, len(history.messages) - 1, contents)
