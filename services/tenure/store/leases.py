"""Granting, renewing and ending leases, by the database's clock."""

import asyncio
from collections.abc import Mapping
from datetime import datetime
from typing import Final, NamedTuple

from tenure import v1 as pb
from tenure.core import phases
from tenure.core.ids import new_id
from tenure.core.placement import Candidate
from tenure.store.database import Database, Row, jsonb
from tenure.store.schema import REVISION

# What `decode_lease` takes, from a row of the view `session_lease` that is named `lease`.
LEASE: Final = """
    lease.session_id, lease.execution_id, lease.owner_id, lease.owner_address, lease.phase,
    lease.recovery_input_id, lease.expires_at
"""
LEASES: Final = f"select {LEASE} from session_lease lease"

PHASES_BY_NAME = {name: phase for phase, name in phases.NAMES.items()}

# Only as many as the workspace's runners could hold, however long its backlog.
CANDIDATES: Final = """
select s.id, workspace, s.wake_attempts, date_part('epoch', now() - s.time_updated), s.traceparent,
       s.format, s.client_format
from (
    select workspace, sum(capacity) as places, max(format) as newest from runner group by workspace
) as w,
lateral (
    select id, wake_attempts, time_updated, traceparent, format, client_format from session
    where turn_owed and session.workspace = w.workspace and format <= w.newest
    order by wake_attempts, time_updated limit least(w.places, 1000)
) as s
order by s.wake_attempts, s.time_updated
"""

UNHEARD: Final = """
select id from session_execution
where owner_id = any(%s) and expires_at > now()
  and (phase in ('ready', 'cancelling') or news_at > now() - interval '2 s')
"""

SURVEY: Final = f"""
select now(),
       exists (select from runner where attached_until < now()),
       exists (select from session_execution where expires_at <= now())
           or (select true from session where turn_owed order by workspace limit 1) is not null,
       exists ({UNHEARD})
"""

# It skips locked rows, since waiting for one would let all of the runner's leases run out. It gives
# each standing lease, with null if it was renewed, or else the milliseconds that it has left.
RENEW: Final = """
with standing as (
    select id, expires_at from session_execution
    where owner_id = %(owner_id)s and expires_at > now()
      and (%(only)s::text[] is null or id = any(%(only)s::text[]))
), renewed as (
    update session_execution set expires_at = now() + %(lease_ms)s * interval '1 ms'
    where id = any(array(
        select id from session_execution
        where id = any(array(select id from standing)) and expires_at > now()
        for no key update skip locked
    ))
    returning id
)
select id, case when id not in (select id from renewed)
                then (extract(epoch from expires_at - now()) * 1000)::int end
from standing
"""
# An ordinary commit has a lease's row for a few milliseconds, so it is tried again after these.
RENEW_PAUSES_S = (0.002, 0.005, 0.01, 0.02, 0.05)

# It gives no row if there is no such lease, and false if the lease's row is locked.
END: Final = """
with ended as (
    update session_execution set expires_at = '2000-01-01'
    where id = (
        select id from session_execution where id = %(id)s and owner_id = %(owner_id)s
        for no key update skip locked
    )
    returning id
)
select exists (select from ended)
from session_execution where id = %(id)s and owner_id = %(owner_id)s
"""
LOCKED_PAUSE_S = 0.05


class Survey(NamedTuple):
    """What a scan has to do. Most have nothing, and this is then their only statement."""

    now: datetime
    runners_gone: bool
    sessions_wait: bool
    owners_need_news: bool


def decode_lease(row: Row, last_event_id: str = "") -> pb.Lease:
    session_id, execution_id, owner_id, owner_address, phase, recovery_input_id, expires_at = row
    return pb.Lease(
        session_id=session_id,
        execution_id=execution_id,
        owner_id=owner_id,
        owner_address=owner_address,
        phase=PHASES_BY_NAME[phase],
        recovery_input_id=recovery_input_id,
        expire_time=expires_at,
        last_event_id=last_event_id,
    )


class Leases:
    def __init__(self, database: Database, lease_ms: int) -> None:
        self._database = database
        self.lease_ms = lease_ms

    async def survey(self, owner_ids: list[str]) -> Survey:
        return Survey._make((await self._database.fetch(SURVEY, [owner_ids]))[0])

    async def candidates(self) -> list[Candidate]:
        """Sessions that wait for a runner: the fewest attempts first, then the longest wait."""
        return [Candidate(*row) for row in await self._database.fetch(CANDIDATES)]

    async def grant(self, owners: Mapping[str, str]) -> list[pb.Lease]:
        plan = [
            {"nth": nth, "session_id": session, "owner_id": owner, "execution_id": new_id("exe")}
            for nth, (session, owner) in enumerate(owners.items())
        ]
        rows = await self._database.fetch(
            f"select {LEASE}, last_event_id from tenure_grant_{REVISION}(%b, %s::int) granted,"
            " unnest(array[granted.lease]) lease",
            (jsonb(plan), self.lease_ms),
        )
        return [decode_lease(row[:-1], row[-1].hex) for row in rows]

    async def renew(self, owner_id: str) -> tuple[list[str], int]:
        """The executions that the runner still has, and how many milliseconds they all last.

        A lease whose row stays locked, as by a delete, cannot be renewed, so it shortens the time
        that is returned. With a quarter of its time left it is left out, and the runner drops it.
        Otherwise the runner would soon drop them all.
        """
        left_ms = await self._renew(owner_id, None)
        for pause_s in RENEW_PAUSES_S:
            if not (locked := [each for each, left in left_ms.items() if left is not None]):
                break
            await asyncio.sleep(pause_s)
            left_ms = {each: None for each, left in left_ms.items() if left is None}
            left_ms |= await self._renew(owner_id, locked)
        lasting = {each: self.lease_ms if left is None else left for each, left in left_ms.items()}
        kept = {each: left for each, left in lasting.items() if left > self.lease_ms // 4}
        return list(kept), min([self.lease_ms, *kept.values()])

    async def _renew(self, owner_id: str, only: list[str] | None) -> dict[str, int | None]:
        parameters = {"owner_id": owner_id, "only": only, "lease_ms": self.lease_ms}
        return dict(await self._database.fetch(RENEW, parameters))

    async def end(self, execution_id: str, owner_id: str) -> bool:
        """If its row is locked, wait here: waiting in Postgres takes a connection from renewals."""
        while rows := await self._database.fetch(END, {"id": execution_id, "owner_id": owner_id}):
            if rows[0][0]:
                return True
            await asyncio.sleep(LOCKED_PAUSE_S)
        return False

    async def reap(self) -> list[str]:
        recovered = [phases.NAMES[phase] for phase in phases.RECOVERED]
        rows = await self._database.fetch(f"select tenure_reap_{REVISION}(%s::text[])", [recovered])
        return [session_id for (session_id,) in rows]

    async def give_up_recovery(self, session_id: str, error: str) -> None:
        await self._database.fetch(
            "update session_recovery set recovery_error = %s where session_id = %s",
            (error, session_id),
        )

    async def of_sessions(self, session_ids: list[str]) -> list[pb.Lease]:
        rows = await self._database.fetch(f"{LEASES} where session_id = any(%s)", [session_ids])
        return list(map(decode_lease, rows))

    async def needing_attention(self, owner_ids: list[str]) -> list[pb.Lease]:
        """Leases whose owner may not have heard of them, or of what a client has done."""
        rows = await self._database.fetch(
            f"{LEASES} where execution_id = any(array({UNHEARD}))", [owner_ids]
        )
        return list(map(decode_lease, rows))

    async def page(self, after_session_id: str, items: int) -> list[pb.Lease]:
        rows = await self._database.fetch(
            f"{LEASES} where session_id > %s order by session_id limit %s",
            (after_session_id, items),
        )
        return list(map(decode_lease, rows))
