"""Reading logs and inboxes."""

from collections.abc import AsyncGenerator
from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

from tenure import v1 as pb
from tenure.concurrency import Batcher
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.store.database import Database, Row, jsonb

COLUMNS: Final = "seq, uuid_send(id), (extract(epoch from time) * 1000000)::bigint, trace_id, data"
# Taking the length of a value does not fetch it, so rows past the page's end cost little.
BYTES_BEFORE: Final = "sum(length(data)) over (order by seq) - length(data) as bytes_before"

PAGES: Final = f"""
select nth, page.*
from jsonb_to_recordset(%b)
    as want (nth int, session_id text, after_seq bigint, items int, bytes int, birth bigint),
lateral (
    select {COLUMNS} from (
        select *, {BYTES_BEFORE} from session_event
        where session_id = want.session_id and seq > want.after_seq order by seq limit want.items
    ) as events where bytes_before < want.bytes order by seq
) as page
where want.birth is null or want.birth = (
    select extract(epoch from time_created) * 1000000 from session where id = want.session_id
)
"""

INBOX: Final = f"""
select {COLUMNS}, more from (
    select e.*, {BYTES_BEFORE}, lead(true, 1, false) over (order by seq) as more
    from session_input i join session_event e on (e.session_id, seq) = (i.session_id, admitted_seq)
    where i.session_id = %s and promoted_seq is null and admitted_seq > %s order by seq limit %s
) as events where bytes_before < %s order by seq
"""

ADMISSIONS: Final = f"""
select {COLUMNS} from session_event where session_id = %(session_id)s and seq in (
    select admitted_seq from session_input where session_id = %(session_id)s and id = any(%(ids)s)
) order by seq
"""

TURN: Final = """
select turn, seq, coalesce(checkpoint_seq, 0) from (
    select seq, type,
           count(*) filter (where type = 'turn_started') over so_far as turn,
           max(seq) filter (where type = 'compaction_ended') over so_far as checkpoint_seq
    from session_event
    where session_id = %(session_id)s and type in ('turn_started', 'compaction_ended')
    window so_far as (order by seq)
) as events
where type = 'turn_started' and %(turn)s in (0, turn) order by seq desc limit 1
"""


class _Want(NamedTuple):
    session_id: str
    after_seq: int
    items: int
    bytes: int
    birth: int | None


class Events:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._pages = Batcher(self._read_pages, max_items=64)

    async def page(
        self,
        session_id: str,
        after_seq: int,
        items: int = limits.PAGE_ITEMS,
        size: int = limits.PAGE_BYTES,
        birth: int | None = None,
    ) -> list[pb.Event]:
        """With `birth`, only of a session that was created in that microsecond."""
        rows = await self._pages(_Want(session_id, after_seq, items, size, birth))
        return [_decode(session_id, *row) for row in rows]

    async def between(self, session_id: str, after_seq: int, last: int) -> AsyncGenerator[pb.Event]:
        while after_seq < last:
            page = await self.page(session_id, after_seq, min(last - after_seq, limits.PAGE_ITEMS))
            if not page:
                return  # The session was deleted.
            for event in page:
                yield event
            after_seq = page[-1].seq

    async def inbox(
        self, session_id: str, after_seq: int, items: int
    ) -> tuple[list[pb.Event], bool]:
        """A page of the events that admitted the inputs still waiting, and whether more follow."""
        rows = await self._database.fetch(INBOX, (session_id, after_seq, items, limits.PAGE_BYTES))
        return [_decode(session_id, *row[:-1]) for row in rows], bool(rows) and rows[-1][-1]

    async def admissions(self, session_id: str, input_ids: list[str]) -> list[pb.Event]:
        """The events that admitted these inputs, promoted or not."""
        rows = await self._database.fetch(ADMISSIONS, {"session_id": session_id, "ids": input_ids})
        return [_decode(session_id, *row) for row in rows]

    async def input_state(self, session_id: str, input_id: str) -> str | None:
        """`waiting`, `promoted` or `cancelled`."""
        rows = await self._database.fetch(
            "select case when cancelled then 'cancelled' when promoted_seq is null then 'waiting'"
            " else 'promoted' end from session_input where session_id = %s and id = %s",
            (session_id, input_id),
        )
        return rows[0][0] if rows else None

    async def latest(
        self, session_id: str, kind: str, items: int = limits.ANSWER_CALLS
    ) -> list[pb.Event]:
        """Of one kind, newest first. By default, enough to cover a whole turn's calls."""
        rows = await self._database.fetch(
            f"select {COLUMNS} from session_event"
            " where session_id = %s and type = %s order by seq desc limit %s",
            (session_id, kind, items),
        )
        return [_decode(session_id, *row) for row in rows]

    async def find_turn(self, session_id: str, turn: int) -> Row | None:
        """The turn's number, its seq, and that of the checkpoint before it. Turn 0 is the last."""
        rows = await self._database.fetch(TURN, {"session_id": session_id, "turn": turn})
        return rows[0] if rows else None

    async def id_at(self, session_id: str, seq: int) -> str:
        """The id that the session had at an event: before a fork, that of its source."""
        forks = await self.latest(session_id, "session_forked", limits.PAGE_ITEMS)
        later = [event.session_forked.source_id for event in forks if event.seq > seq]
        return later[-1] if later else session_id

    async def _read_pages(self, wants: list[_Want]) -> list[list[Row]]:
        pages: list[list[Row]] = [[] for _ in wants]
        asked = [want._asdict() | {"nth": nth} for nth, want in enumerate(wants)]
        for row in await self._database.fetch(PAGES, [jsonb(asked)]):
            pages[row[0]].append(row[1:])
        return pages


def _decode(
    session_id: str, seq: int, event_id: bytes, micros: int, trace_id: bytes | None, data: bytes
) -> pb.Event:
    try:
        event = pb.Event.FromString(data)
    except DecodeError:
        message = f"event {seq} of session {session_id} cannot be decoded"
        raise TenureError(pb.ERROR_REASON_MESSAGE_UNDECODABLE, message) from None
    event.id, event.session_id, event.seq = event_id.hex(), session_id, seq
    if trace_id:
        event.trace_id = trace_id.hex()
    time = event.time
    time.seconds, time.nanos = divmod(micros * 1000, 1_000_000_000)
    return event
