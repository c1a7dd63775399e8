"""Summaries that are made ahead of their checkpoint."""

from dataclasses import dataclass
from typing import Final, NamedTuple

from tenure.core.formats import FORMAT
from tenure.store.database import Database
from tenure.store.incarnations import BIRTH, STILL_THERE

# The row is taken if it is for an older checkpoint or another model, or if its preparer is gone.
BEGIN: Final = f"""
insert into session_prepared_summary as old
    (session_id, checkpoint_seq, model, state, preparer_id, expires_at)
select id, %(checkpoint_seq)s, %(model)s, 'preparing', %(preparer_id)s,
       now() + %(hold_s)s * interval '1 s'
from session where id = %(session_id)s and {BIRTH} = %(birth)s and format <= {FORMAT}
for key share
on conflict (session_id) do update
set checkpoint_seq = excluded.checkpoint_seq, model = excluded.model, state = 'preparing',
    preparer_id = excluded.preparer_id, expires_at = excluded.expires_at,
    cut_seq = null, data = null
where (old.checkpoint_seq, old.model) <> (excluded.checkpoint_seq, excluded.model)
      and old.checkpoint_seq <= excluded.checkpoint_seq
   or old.state = 'preparing' and (old.expires_at < now() or old.preparer_id = excluded.preparer_id)
returning true
"""


class Basis(NamedTuple):
    """What a summary is good for."""

    session_id: str
    birth: int
    checkpoint_seq: int
    model: str


@dataclass(frozen=True)
class Prepared:
    summary: str
    cut_seq: int  # The last message that it covers.


class PreparedSummaries:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def hold(self, basis: Basis, preparer_id: str, hold_s: float) -> bool:
        """Take on a summary, or go on with it. False if it is made, failed, stale or another's."""
        parameters = basis._asdict() | {"preparer_id": preparer_id, "hold_s": hold_s}
        return bool(await self._database.fetch(BEGIN, parameters))

    async def finish(self, basis: Basis, preparer_id: str, prepared: Prepared | None) -> None:
        state, cut_seq, data = "failed", None, None
        if prepared:
            state, cut_seq, data = "ready", prepared.cut_seq, prepared.summary.encode()
        await self._database.fetch(
            "update session_prepared_summary set state = %s, cut_seq = %s, data = %s"
            " where session_id = %s and preparer_id = %s",
            (state, cut_seq, data, basis.session_id, preparer_id),
        )

    async def find(self, basis: Basis) -> tuple[str, Prepared | None]:
        """`missing`, `preparing`, `failed`, or `ready` with the summary."""
        rows = await self._database.fetch(
            "select state, cut_seq, data from session_prepared_summary"
            " where session_id = %(session_id)s and checkpoint_seq = %(checkpoint_seq)s"
            " and model = %(model)s and (state <> 'preparing' or expires_at > now())"
            f" and {STILL_THERE}",
            basis._asdict(),
        )
        state, cut_seq, data = rows[0] if rows else ("missing", None, None)
        return state, None if data is None else Prepared(data.decode(), cut_seq)
