"""Reading logs, inboxes and stored content."""

from collections.abc import AsyncIterator
from datetime import datetime
from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

from tenure import v1 as pb
from tenure.concurrency import Batcher
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.store.database import Database, Row, jsonb

COLUMNS: Final = "seq, uuid_send(id), time, trace_id, data"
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

    async def between(self, session_id: str, after_seq: int, last: int) -> AsyncIterator[pb.Event]:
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

    async def approval_answers(self, session_id: str) -> list[pb.ApprovalAnswered]:
        """The latest answers, newest first: enough to cover a whole turn's calls."""
        rows = await self._database.fetch(
            f"select {COLUMNS} from session_event"
            " where session_id = %s and type = 'approval_answered' order by seq desc limit %s",
            (session_id, limits.ANSWER_CALLS),
        )
        return [_decode(session_id, *row).approval_answered for row in rows]

    async def content(
        self, session_id: str, digest: bytes, offset: int
    ) -> pb.ReadContentResponse | None:
        rows = await self._database.fetch(
            "select substring(data from least(%s::bigint, length(data))::int + 1 for %s::int),"
            " length(data) from session_content where session_id = %s and hash = %s",
            (offset, limits.PAGE_BYTES, session_id, digest),
        )
        return pb.ReadContentResponse(data=rows[0][0], size_bytes=rows[0][1]) if rows else None

    async def _read_pages(self, wants: list[_Want]) -> list[list[Row]]:
        pages: list[list[Row]] = [[] for _ in wants]
        asked = [want._asdict() | {"nth": nth} for nth, want in enumerate(wants)]
        for row in await self._database.fetch(PAGES, [jsonb(asked)]):
            pages[row[0]].append(row[1:])
        return pages


def _decode(
    session_id: str, seq: int, event_id: bytes, time: datetime, trace_id: bytes | None, data: bytes
) -> pb.Event:
    try:
        event = pb.Event.FromString(data)
    except DecodeError:
        message = f"event {seq} of session {session_id} cannot be decoded"
        raise TenureError(pb.ERROR_REASON_MESSAGE_UNDECODABLE, message) from None
    event.id, event.session_id, event.seq = event_id.hex(), session_id, seq
    event.trace_id = trace_id.hex() if trace_id else ""
    event.time.FromDatetime(time)
    return event
