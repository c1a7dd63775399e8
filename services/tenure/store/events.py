"""Reading logs and inboxes. A session that has been deleted has none, whoever has its id now."""

from collections.abc import AsyncGenerator
from typing import Final, LiteralString

from google.protobuf.message import DecodeError

from tenure import v1 as pb
from tenure.concurrency import Batcher
from tenure.core import limits
from tenure.core.errors import TenureError, session_not_found
from tenure.store.database import Database, Row, jsonb
from tenure.store.incarnations import BIRTH, STILL_THERE, named

END_OF_LOG = 2**62

STORED: Final = "seq, id, time, trace_id, data"
COLUMNS: Final = "seq, uuid_send(id), (extract(epoch from time) * 1000000)::bigint, trace_id, data"
# Taking the length of a value does not fetch it, so rows past the page's end cost little.
BYTES_BEFORE: Final = "sum(length(data)) over (order by seq) - length(data) as bytes_before"

PAGES: Final = f"""
select nth, {COLUMNS}
from jsonb_to_recordset(%b)
    as want (nth int, session_id text, after_seq bigint, items int, bytes int, birth bigint),
lateral (
    select {STORED} from (
        select {STORED}, {BYTES_BEFORE} from session_event
        where session_id = want.session_id and seq > want.after_seq order by seq limit want.items
    ) as events where bytes_before < want.bytes order by seq
) as page
where want.birth is null or want.birth = (select {BIRTH} from session where id = want.session_id)
"""

INBOX: Final = f"""
select {COLUMNS}, more from (
    select seq, e.id, time, trace_id, data, {BYTES_BEFORE},
           lead(true, 1, false) over (order by seq) as more
    from session_input i join session_event e on (e.session_id, seq) = (i.session_id, admitted_seq)
    where i.session_id = %(session_id)s and promoted_seq is null and admitted_seq > %(after_seq)s
    order by seq limit %(items)s
) as events where bytes_before < %(bytes)s and {STILL_THERE} order by seq
"""

ADMISSIONS: Final = f"""
select {COLUMNS} from session_event where session_id = %(session_id)s and seq in (
    select admitted_seq from session_input where session_id = %(session_id)s and id = any(%(ids)s)
) and {STILL_THERE} order by seq
"""

INPUT_STATE: Final = f"""
select case when cancelled then 'cancelled'
            when promoted_seq is null then 'waiting'
            else 'promoted' end
from session_input where session_id = %(session_id)s and id = %(id)s and {STILL_THERE}
"""

LATEST: Final = f"""
select {COLUMNS} from session_event
where session_id = %(session_id)s and type = %(kind)s and {STILL_THERE}
order by seq desc limit %(items)s
"""

TURN: Final = f"""
select turn, seq, coalesce(checkpoint_seq, 0) from (
    select seq, type,
           count(*) filter (where type = 'turn_started') over so_far as turn,
           max(seq) filter (where type = 'compaction_ended') over so_far as checkpoint_seq
    from session_event
    where session_id = %(session_id)s and type in ('turn_started', 'compaction_ended')
    window so_far as (order by seq)
) as events
where type = 'turn_started' and %(turn)s in (0, turn) and {STILL_THERE} order by seq desc limit 1
"""


class Events:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._pages = Batcher(self._read_pages, max_items=64)

    async def page(
        self,
        session: pb.Session,
        after_seq: int,
        items: int = limits.PAGE_ITEMS,
        size: int = limits.PAGE_BYTES,
    ) -> list[pb.Event]:
        want = named(session) | {"after_seq": after_seq, "items": items, "bytes": size}
        return _decode_all(session, await self._pages(want))

    async def between(
        self, session: pb.Session, after_seq: int, last: int = END_OF_LOG
    ) -> AsyncGenerator[pb.Event]:
        """Raises if the session is deleted before the event `last` has been read."""
        while after_seq < last:
            page = await self.page(session, after_seq, min(last - after_seq, limits.PAGE_ITEMS))
            if not page and last == END_OF_LOG:
                return
            if not page:
                raise session_not_found(session.id)
            for event in page:
                yield event
            after_seq = page[-1].seq

    async def inbox(
        self, session: pb.Session, after_seq: int, items: int
    ) -> tuple[list[pb.Event], bool]:
        """A page of the events that admitted the inputs still waiting, and whether more follow."""
        rows = await self._ask(
            INBOX, session, after_seq=after_seq, items=items, bytes=limits.PAGE_BYTES
        )
        return _decode_all(session, [row[:-1] for row in rows]), bool(rows) and rows[-1][-1]

    async def admissions(self, session: pb.Session, input_ids: list[str]) -> list[pb.Event]:
        """The events that admitted these inputs, promoted or not."""
        return _decode_all(session, await self._ask(ADMISSIONS, session, ids=input_ids))

    async def input_state(self, session: pb.Session, input_id: str) -> str | None:
        """`waiting`, `promoted` or `cancelled`."""
        rows = await self._ask(INPUT_STATE, session, id=input_id)
        return rows[0][0] if rows else None

    async def latest(
        self, session: pb.Session, kind: str, items: int = limits.ANSWER_CALLS
    ) -> list[pb.Event]:
        """Of one kind, newest first. By default, enough to cover a whole turn's calls."""
        return _decode_all(session, await self._ask(LATEST, session, kind=kind, items=items))

    async def find_turn(self, session: pb.Session, turn: int) -> Row | None:
        """The turn's number, its seq, and that of the checkpoint before it. Turn 0 is the last."""
        rows = await self._ask(TURN, session, turn=turn)
        return rows[0] if rows else None

    async def id_at(self, session: pb.Session, seq: int) -> str:
        """The id that the session had at an event: before a fork, that of its source."""
        forks = await self.latest(session, "session_forked", limits.PAGE_ITEMS)
        later = [event.session_forked.source_id for event in forks if event.seq > seq]
        return later[-1] if later else session.id

    async def _ask(
        self, query: LiteralString, session: pb.Session, **parameters: object
    ) -> list[Row]:
        return await self._database.fetch(query, named(session) | parameters)

    async def _read_pages(self, wants: list[dict[str, object]]) -> list[list[Row]]:
        pages: list[list[Row]] = [[] for _ in wants]
        asked = [want | {"nth": nth} for nth, want in enumerate(wants)]
        for row in await self._database.fetch(PAGES, [jsonb(asked)]):
            pages[row[0]].append(row[1:])
        return pages


def _decode_all(session: pb.Session, rows: list[Row]) -> list[pb.Event]:
    return [_decode(session.id, *row) for row in rows]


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
