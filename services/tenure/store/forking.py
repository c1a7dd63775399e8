"""Makes a fork, in one commit however long the log is."""

from tenure import v1 as pb
from tenure.core.errors import TenureError, session_not_found
from tenure.core.forks import Prefix
from tenure.store.append import Commit, Original, Refusal
from tenure.store.log import Log


async def read_prefix(log: Log, source: pb.Session, prefix: Prefix) -> None:
    while (seq := prefix.session.last_seq) < source.last_seq:
        page = await log.events.page(source.id, seq, min(source.last_seq - seq, 1000))
        if not page:
            raise session_not_found(source.id)
        if not prefix.take(page):
            return


async def fork(log: Log, source: pb.Session, message_id: str, fork_id: str) -> pb.Session:
    prefix = Prefix(fork_id, source.project, message_id)
    await read_prefix(log, source, prefix)
    if not prefix.found:
        message = f"session {source.id} has no message {message_id!r}"
        raise TenureError(pb.ERROR_REASON_MESSAGE_NOT_FOUND, message)
    original = Original(source.id, prefix.contents)
    outcome = await log.appender.append(
        Commit(prefix.session, prefix.parting(source), original=original)
    )
    if not isinstance(outcome, Refusal):
        return outcome
    [taken] = await log.sessions.heads([fork_id])
    if taken and (taken.session.project, taken.session.forked_from) == (source.project, source.id):
        [forked] = await log.events.latest(fork_id, "session_forked", 1)
        if forked.session_forked.message_id == message_id:
            return taken.session
    raise TenureError(pb.ERROR_REASON_SESSION_EXISTS, f"there is already a session {fork_id!r}")
