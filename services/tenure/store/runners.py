"""Which runners exist, how busy they are, and when they count as gone."""

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Final

from tenure.core.placement import SUSPECT_ATTEMPTS, RunnerLoad
from tenure.store.database import Database, jsonb

RECORD: Final = """
insert into runner (id, workspace, address, capacity, attachment, heard_at, attached_until)
select id, workspace, address, capacity, attachment,
       now() - silent_s * interval '1 s', now() + attached_for_s * interval '1 s'
from jsonb_to_recordset(%b) as (
    id text, workspace text, address text, capacity int, attachment bigint,
    silent_s float, attached_for_s float
)
order by id collate "C"
on conflict (id) do update
set capacity = excluded.capacity, attachment = excluded.attachment,
    heard_at = excluded.heard_at, attached_until = excluded.attached_until
where runner.attachment <= excluded.attachment
"""

LOADS: Final = """
with suspect as materialized (
    select (select owner_id from session_execution where session_id = session.id), wake_attempts
    from session where wake_attempts > 1 and wake_attempts > %s
)
select id, workspace, capacity,
       (select count(*) from session_execution where owner_id = runner.id),
       array(select wake_attempts from suspect where owner_id = runner.id), format
from runner where capacity > 0 and heard_at > now() - %s * interval '1 s'
"""

# The time is fixed, not now(): a commit that began earlier must see the lease as ended too.
# A runner with a lease whose row is locked stays, so that the next scan can end that one too.
REVOKE: Final = """
with absent as materialized (
    select id from runner where attached_until < now() and now() < %s::timestamptz
    for update skip locked
), revoked as (
    update session_execution set expires_at = '2000-01-01'
    where id = any(array(
        select id from session_execution where owner_id = any(array(select id from absent))
        for no key update skip locked
    ))
    returning id
), gone as (
    delete from runner
    where id in (select id from absent) and not exists (
        select from session_execution e
        where owner_id = runner.id and e.id not in (select id from revoked)
    )
    returning id
)
select now(), array(select id from gone)
"""


@dataclass(frozen=True)
class Sighting:
    """What a replica knows of a runner. Times are relative, so that clocks need not agree."""

    id: str
    workspace: str
    address: str
    capacity: int
    attachment: int
    silent_s: float
    attached_for_s: float


class Runners:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def record(self, sightings: list[Sighting]) -> None:
        await self._database.fetch(RECORD, [jsonb(list(map(asdict, sightings)))])

    async def loads(self, heard_within_s: float) -> list[RunnerLoad]:
        rows = await self._database.fetch(LOADS, (SUSPECT_ATTEMPTS, heard_within_s))
        return [RunnerLoad(*row) for row in rows]

    async def any_address(self, workspace: str) -> str | None:
        rows = await self._database.fetch(
            "select address from runner where workspace = %s and capacity > 0"
            " order by heard_at desc limit 1",
            [workspace],
        )
        return rows[0][0] if rows else None

    async def revoke_gone(self, not_after: datetime) -> tuple[datetime, list[str]]:
        """Forget the runners that no replica vouches for, and end their leases.

        Returns the database's time and those runners. If it runs after `not_after`, it does
        nothing: whatever held it up has held up their reports too.
        """
        [(now, gone)] = await self._database.fetch(REVOKE, [not_after])
        return now, gone
