"""What sync reads and writes beside the logs: where they end, and content that is on its way."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Final, NamedTuple

from tenure import v1 as pb
from tenure.concurrency import Batcher
from tenure.store.database import Database, jsonb
from tenure.store.incarnations import BIRTH, incarnation, named

TIP: Final = f"id, last_seq, coalesce(own_seq, last_seq), split_seq, {BIRTH}"
TIP_COLUMNS: Final = "id, last_seq, own_seq, split_seq, time_created"
TIPS_AT_ONCE = 10_000

# A commit changes the summary, and with it `time_updated`, unless it is under a lease.
CHANGED: Final = f"""
select now(), {TIP} from (values (1)) as always
left join (
    select {TIP_COLUMNS} from session where project = %(project)s and time_updated > %(since)s
    union all
    select {TIP_COLUMNS} from (select session_id from session_execution) as leased,
    lateral (
        select {TIP_COLUMNS} from session where id = session_id and project = %(project)s limit 1
    ) s
) as changed on true
"""

STAGE: Final = """
insert into staged_piece (project, hash, start, data)
select %(project)s, decode(hash, 'hex'), start, substring(%(payload)b from place for size)
from jsonb_to_recordset(%(pieces)b) as (hash text, start bigint, place int, size int)
order by hash, start
on conflict (project, hash, start) do update set data = excluded.data, staged_at = now()
"""

EVENT_IDS: Final = f"""
select (
    select uuid_send(e.id) from session_event e
    where (e.session_id, seq) = (want.session_id, at_seq)
      and (birth is null or birth = (select {BIRTH} from session where id = want.session_id))
)
from rows from (jsonb_to_recordset(%b) as (session_id text, birth bigint, at_seq bigint))
    with ordinality as want (session_id, birth, at_seq, nth)
order by nth
"""


class Tip(NamedTuple):
    session_id: str
    last_seq: int
    own_seq: int  # The last event that was written here.
    split_seq: int
    birth: int

    @property
    def session(self) -> pb.Session:
        return incarnation(self.session_id, self.birth)


class Exchange:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._event_ids = Batcher(self._read_event_ids)

    async def tips(self, project: str, only: Sequence[str] = ()) -> AsyncIterator[list[Tip]]:
        among, after = "and id = any(%(only)s)" if only else "", ""
        query = f"select {TIP} from session where id > %(after)s and project = %(project)s {among}"
        parameters = {"project": project, "only": list(only), "most": TIPS_AT_ONCE}
        while rows := await self._database.fetch(
            query + " order by id limit %(most)s", parameters | {"after": after}
        ):
            yield list(map(Tip._make, rows))
            after = rows[-1][0]

    async def changed(self, project: str, since: datetime | None) -> tuple[datetime, list[Tip]]:
        """The database's time, and at least the sessions whose commits began after `since`."""
        rows = await self._database.fetch(CHANGED, {"project": project, "since": since})
        return rows[0][0], [Tip._make(row[1:]) for row in rows if row[1]]

    async def splits(self, project: str) -> list[Tip]:
        query = f"select {TIP} from session where split_seq > 0 and project = %s"
        return list(map(Tip._make, await self._database.fetch(query, [project])))

    async def copies_at_work(
        self, project: str, owners: Sequence[str], after: str, most: int
    ) -> list[Tip]:
        rows = await self._database.fetch(
            f"select {TIP} from session"
            " where project = %s and workspace = any(%s) and id > %s and own_seq is not null"
            " and status not in ('idle', 'interrupted', 'failed') order by id limit %s",
            (project, list(owners), after, most),
        )
        return list(map(Tip._make, rows))

    async def event_id(self, session: pb.Session, seq: int) -> str:
        return await self._event_ids(named(session) | {"at_seq": seq}) if seq >= 0 else ""

    async def runner_workspaces(self) -> list[str]:
        rows = await self._database.fetch("select distinct workspace from runner")
        return [workspace for (workspace,) in rows]

    async def stage(self, project: str, pieces: Sequence[pb.ContentPiece]) -> None:
        payload, described = bytearray(), {}
        for piece in pieces:
            place = {"place": len(payload) + 1, "size": len(piece.data)}
            described[piece.hash, piece.offset] = place | {
                "hash": piece.hash,
                "start": piece.offset,
            }
            payload += piece.data
        parameters = {
            "project": project,
            "payload": payload,
            "pieces": jsonb([*described.values()]),
        }
        await self._database.fetch(STAGE, parameters)

    async def drop_old_pieces(self) -> None:
        await self._database.fetch(
            "delete from staged_piece where staged_at < now() - interval '1 h'"
        )

    async def _read_event_ids(self, places: list[dict[str, object]]) -> list[str]:
        rows = await self._database.fetch(EVENT_IDS, [jsonb(places)])
        return [event_id.hex() if event_id else "" for (event_id,) in rows]
