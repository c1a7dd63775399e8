"""Makes a fork, in one commit however long the log is."""

import psycopg

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError, session_not_found
from tenure.core.forks import Prefix
from tenure.core.formats import FORMAT, check_format
from tenure.store.append import Refusal
from tenure.store.commit import ForkCommit
from tenure.store.log import Log


async def read_prefix(log: Log, source: pb.Session, through_seq: int, prefix: Prefix) -> None:
    while (seq := prefix.session.last_seq) < through_seq:
        page = await log.events.page(source, seq, min(through_seq - seq, limits.PAGE_ITEMS))
        if not page:
            raise session_not_found(source.id)
        if not prefix.take(page):
            return


async def fork(
    log: Log,
    source: pb.Session,
    message_id: str,
    fork_id: str,
    workspace: str,
    arrival: pb.SessionArrived,
) -> pb.Session:
    if source.copy:
        check_format(source.id, source.format, FORMAT, f"the workspace {workspace}")
    # An earlier release may have stored the copy, unchecked.
    prefix = Prefix(fork_id, source.project, message_id, validate=source.copy)
    await read_prefix(log, source, source.last_seq, prefix)
    if not prefix.found:
        message = f"session {source.id} has no message {message_id!r}"
        raise TenureError(pb.ERROR_REASON_MESSAGE_NOT_FOUND, message)
    events = prefix.parting(source, workspace, arrival)
    try:
        outcome = await log.appender.append(
            ForkCommit(prefix.session, events, source, prefix.contents)
        )
    except psycopg.errors.NoDataFound:
        raise session_not_found(source.id) from None
    if not isinstance(outcome, Refusal):
        return outcome
    taken = await log.sessions.find(fork_id)
    if taken and (taken.session.project, taken.session.forked_from) == (source.project, source.id):
        [forked] = await log.events.latest(taken.session, "session_forked", 1)
        if forked.session_forked.message_id == message_id:
            return taken.session
    raise TenureError(pb.ERROR_REASON_SESSION_EXISTS, f"there is already a session {fork_id!r}")
