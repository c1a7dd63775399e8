"""What operators are shown of ownership: each session that is held, recovered or waiting."""

from datetime import timedelta
from typing import Final, NamedTuple

from tenure import v1 as pb
from tenure.store.database import Database

REPORT: Final = """
select s.id, s.workspace, s.format, coalesce(e.owner_id, ''), coalesce(e.id, r.execution_id, ''),
       coalesce(e.phase, r.phase, ''), s.wake_attempts,
       now() - coalesce(e.time_created, r.time_created, s.time_updated), e.expires_at - now(),
       coalesce(r.recovery_error, ''),
       (select case when type = 'turn_started' then data end from session_event
        where session_id = s.id and type in ('turn_started', 'answer_ended')
        order by seq desc limit 1)
from session s
left join session_execution e on e.session_id = s.id
left join session_recovery r on r.session_id = s.id
where s.id = any(array(
    select session_id from session_execution
    union select session_id from session_recovery
    union select id from session where turn_owed
))
order by s.id
"""


class LeaseReport(NamedTuple):
    session_id: str
    workspace: str
    format: int
    owner_id: str  # Empty if no runner holds the session.
    execution_id: str  # With no owner, this and the phase are those of the one that was lost.
    phase: str
    attempts: int  # Leases granted since the session last finished a turn.
    age: timedelta
    time_left: timedelta | None
    recovery_error: str
    open_answer_id: str


async def report_leases(database: Database) -> list[LeaseReport]:
    return [
        LeaseReport._make([*row, pb.Event.FromString(open_turn or b"").turn_started.message_id])
        for *row, open_turn in await database.fetch(REPORT)
    ]
