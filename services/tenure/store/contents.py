"""The bytes that events refer to by hash."""

from collections.abc import Collection, Sequence
from typing import Final, NamedTuple

from tenure import v1 as pb
from tenure.concurrency import Batcher
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.store.database import Database, jsonb
from tenure.store.incarnations import BIRTH, named

PIECES: Final = f"""
select nth, substring(data from least(start, length(data))::int + 1 for %s::int), length(data)
from jsonb_to_recordset(%b)
    as want (nth int, session_id text, hash text, start bigint, birth bigint),
lateral (
    select data from session_content
    where session_id = want.session_id and hash = decode(want.hash, 'hex') limit 1
) as content
where birth = 0 or birth = (select {BIRTH} from session where id = want.session_id)
"""


STORE: Final = f"""
insert into session_content (session_id, hash, data)
select id, sha256(data), data
from (select id from session where id = %(session_id)s and {BIRTH} = %(birth)s for key share) as s,
     unnest(%(contents)b::bytea[]) as data
on conflict do nothing
"""
# Sending a statement takes the event loop longer, for each byte, the larger it is.
STATEMENT_BYTES = 4 * limits.MIB


class _Want(NamedTuple):
    session_id: str
    hash: str
    start: int
    birth: int


class Contents:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._pieces = Batcher(self._read_pieces, max_items=16)

    async def piece(
        self, session_id: str, content_hash: str, start: int, birth: int = 0
    ) -> pb.ReadContentResponse:
        """Up to 1 MiB. Give the session's `birth` unless the hash comes from its own log."""
        if (piece := await self._pieces(_Want(session_id, content_hash, start, birth))) is None:
            message = f"session {session_id} stores no content {content_hash}"
            raise TenureError(pb.ERROR_REASON_CONTENT_NOT_FOUND, message)
        return piece

    async def whole(self, session_id: str, content_hash: str) -> bytes:
        data = bytearray()
        while True:
            piece = await self.piece(session_id, content_hash, len(data))
            data += piece.data
            if len(data) >= piece.size_bytes:
                return bytes(data)

    async def by_hash(self, session_id: str, hashes: Collection[str]) -> dict[str, bytes]:
        return {each: await self.whole(session_id, each) for each in hashes}

    async def store(self, session: pb.Session, contents: Sequence[bytes]) -> None:
        """Ahead of the commit that refers to them. Without it, they are merely unused."""
        batch: list[bytes] = []
        size = 0
        for nth, content in enumerate(contents, 1):
            batch.append(content)
            size += len(content)
            if size >= STATEMENT_BYTES or nth == len(contents):
                await self._database.fetch(STORE, named(session) | {"contents": batch})
                batch, size = [], 0

    async def _read_pieces(self, wants: list[_Want]) -> list[pb.ReadContentResponse | None]:
        asked = [want._asdict() | {"nth": nth} for nth, want in enumerate(wants)]
        rows = await self._database.fetch(PIECES, (limits.PAGE_BYTES, jsonb(asked)))
        found = {
            nth: pb.ReadContentResponse(data=data, size_bytes=size) for nth, data, size in rows
        }
        return [found.get(nth) for nth in range(len(wants))]
