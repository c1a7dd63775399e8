"""Reading and deleting sessions."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Final

import psycopg

from tenure import v1 as pb
from tenure.concurrency import Batcher, FairSemaphore, never
from tenure.core import limits
from tenure.core.errors import TenureError, session_not_found
from tenure.core.family import awaited_as
from tenure.core.formats import FORMAT, TOO_NEW
from tenure.core.ids import check_name
from tenure.core.summary import birth_of
from tenure.store.database import Database, Row, jsonb
from tenure.store.incarnations import BIRTH
from tenure.store.leases import LEASE, LEASES, decode_lease
from tenure.store.schema import REVISION

SESSION: Final = """
    summary, format, last_seq, time_created, time_updated,
    input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, reasoning_tokens, cost_usd
"""
COLUMNS: Final = f"{SESSION}, {LEASE}"
# The limit keeps the planner from joining the whole view before it looks for one session.
WITH_LEASE: Final = f"left join lateral ({LEASES} where session_id = s.id limit 1) lease on true"

HEADS: Final = f"""
select want.id, {COLUMNS} from jsonb_array_elements_text(%b) as want (id),
lateral (select id, {SESSION} from session where id = want.id limit 1) s {WITH_LEASE}
"""

DELETE: Final = f"""
select {LEASE} from session s, tenure_delete_{REVISION}(s.id, s.time_created, {FORMAT}) lease
where s.id = %s
"""
DELETES_AT_ONCE = 2  # Each keeps a connection, for longer the longer its log is.

# The routine looks again under the family's locks, so one that is prompted meanwhile stays.
PRUNE: Final = f"""
with old as materialized (
    select id, time_created, now() - %(days)s * interval '1 day' as stopped_before from session s
    where id > %(after)s and %(project)s in ('', project)
      and time_updated < now() - %(days)s * interval '1 day'
      and status in ('idle', 'interrupted', 'failed')
      and not exists (select from session where id = s.parent_id and project = s.project)
    order by id limit 100
)
select id, tenure_prune_{REVISION}(id, time_created, stopped_before, %(dry_run)s, {FORMAT}), (
    -- The statement still sees the rows that it deletes.
    with recursive family as (
        select id, project from session where id = old.id
        union
        select s.id, s.project from family f
        join session s on s.parent_id = f.id and s.project = f.project
    )
    select count(*) from family
)
from old
"""

# A row that is locked keeps its mark for the next scan, and one of a later format for its release.
CLEAR_FAMILY_NEWS: Final = f"""
update session set family_news = false
where id = (
    select id from session
    where id = %s and {BIRTH} = %s and family_news and summary_seq <= %s and format <= {FORMAT}
    for no key update skip locked
)
"""

FAMILY_NEWS: Final = f"""
select {COLUMNS} from (
    select id, {SESSION} from session
    where family_news and workspace = %s and time_updated < now() - %s * interval '1 s'
    order by time_updated limit 500
) s {WITH_LEASE}
"""

USAGE_FIELDS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
    "cost_usd",
)

RECENT_FIRST: Final = "order by time_updated desc, id desc"


@dataclass(frozen=True, slots=True)
class Head:
    """A session and its lease, as of one instant."""

    session: pb.Session
    lease: pb.Lease | None


class Sessions:
    def __init__(self, database: Database, is_busy: Callable[[], bool] = never) -> None:
        self._database = database
        self._heads = Batcher(self.heads, is_busy=is_busy)
        self._deletes = FairSemaphore(DELETES_AT_ONCE)

    async def head(self, session_id: str, project: str | None = None, birth: int = 0) -> Head:
        """With a project, other projects' sessions do not exist. Nor do those of another birth."""
        head = await self.find(session_id)
        if head is None or project not in (None, head.session.project):
            raise session_not_found(session_id)
        if birth and birth != birth_of(head.session):
            raise session_not_found(session_id)
        return head

    async def reread(self, session: pb.Session) -> Head:
        """As it is now, unless it has been deleted."""
        return await self.head(session.id, birth=birth_of(session))

    async def find(self, session_id: str) -> Head | None:
        return await self._heads(check_name("session_id", session_id))

    async def is_awaited(self, session: pb.Session) -> bool:
        """Whether it is a subagent whose parent runs here, and has yet to hear of its end."""
        parent_id = session.parent.session_id
        parent = await self._heads(parent_id) if parent_id else None
        return bool(parent and not parent.session.copy and awaited_as(parent.session, session))

    async def page(
        self, project: str, directory: str, before: tuple[datetime, str], items: int
    ) -> tuple[list[pb.Session], bool]:
        """The sessions updated before `before`, and whether there are more."""
        in_directory = "and md5(directory) = md5(%(directory)s)" if directory else ""
        rows = await self._database.fetch(
            f"""
            select {COLUMNS}, more from (
                select id, {SESSION}, sum(length(summary)) over recent as so_far,
                       lead(true, 1, false) over recent as more
                from session
                where project = %(project)s {in_directory}
                  and (time_updated, id) < (%(time)s, %(id)s)
                window recent as ({RECENT_FIRST} rows unbounded preceding)
                {RECENT_FIRST} limit %(items)s
            ) s {WITH_LEASE} where so_far <= greatest(%(bytes)s, length(summary))
            {RECENT_FIRST}
            """,
            {
                "project": project,
                "directory": directory,
                "time": before[0],
                "id": before[1],
                "items": items,
                "bytes": limits.PAGE_BYTES,
            },
        )
        return [_decode(row[:-1]).session for row in rows], bool(rows) and rows[-1][-1]

    async def until(self, session: pb.Session, done: Callable[[pb.Session], bool]) -> pb.Session:
        pause_s = 0.002
        while not done(session):
            await asyncio.sleep(pause_s := min(2 * pause_s, 0.05))
            session = (await self.reread(session)).session
        return session

    async def delete(self, session: pb.Session) -> list[pb.Lease]:
        """With its subagents. Returns the leases that this has ended."""
        try:
            async with self._deletes.place_for(session.id):
                rows = await self._database.fetch(
                    f"{DELETE} and {BIRTH} = %s", (session.id, birth_of(session))
                )
        except psycopg.errors.FeatureNotSupported:
            message = f"the family of session {session.id} {TOO_NEW}"
            raise TenureError(pb.ERROR_REASON_SERVICE_UNAVAILABLE, message) from None
        return list(map(decode_lease, rows))

    async def prune(self, days: float, project: str, *, dry_run: bool) -> int:
        """Delete the families that have all been stopped for so long, and count their members."""
        count, after = 0, ""
        parameters: dict[str, object] = {"days": days, "project": project, "dry_run": dry_run}
        while rows := await self._database.fetch(PRUNE, parameters | {"after": after}):
            count, after = count + sum(size for _, pruned, size in rows if pruned), max(rows)[0]
        return count

    async def with_family_news(self, workspace: str, older_than_s: float) -> list[pb.Session]:
        rows = await self._database.fetch(FAMILY_NEWS, (workspace, older_than_s))
        return [_decode(row).session for row in rows]

    async def mark_oversized(self, workspace: str) -> None:
        """Release 0.1.0 showed all of its subagents' approvals in a session, which could make it
        too large for any response. A runner cuts it down when it acts on the mark.
        """
        await self._database.fetch(
            "update session set family_news = true"
            " where workspace = %s and length(summary) > %s and own_seq is null",
            (workspace, limits.PAGE_BYTES),
        )

    async def clear_family_news(self, seen: pb.Session) -> None:
        await self._database.fetch(CLEAR_FAMILY_NEWS, (seen.id, birth_of(seen), seen.last_seq))

    async def heads(self, session_ids: list[str]) -> list[Head | None]:
        rows = await self._database.fetch(HEADS, [jsonb(list(set(session_ids)))])
        by_id = {row[0]: row[1:] for row in rows}
        # Callers that ask for the same session each get a message of their own, to change freely.
        return [_decode(by_id[each]) if each in by_id else None for each in session_ids]


def _decode(row: Row) -> Head:
    summary, format_number, last_seq, created, updated = row[:5]
    session = pb.Session.FromString(summary)
    session.format, session.last_seq = format_number, last_seq
    session.create_time.FromDatetime(created)
    session.update_time.FromDatetime(updated)
    for field, amount in zip(USAGE_FIELDS, row[5:11], strict=True):
        setattr(session.usage, field, amount)
    lease = decode_lease(row[11:]) if row[11] else None
    session.owner_id = lease.owner_id if lease else ""
    return Head(session, lease)
