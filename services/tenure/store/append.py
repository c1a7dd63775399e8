"""The one write to a log: fenced, atomic, safe to repeat, and shared by concurrent sessions."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Final

import psycopg

from tenure import v1 as pb
from tenure.concurrency import Batcher
from tenure.core.errors import session_not_found
from tenure.faults import fault_point
from tenure.store.commit import Commit
from tenure.store.database import Database, Row, jsonb
from tenure.store.schema import REVISION

APPEND: Final = f"select outcome, final_seq, commit_time from tenure_append_{REVISION}(%b, %b, %b)"

Announce = Callable[[pb.Session, Sequence[pb.Event]], None]


class Refusal(StrEnum):
    """Why a commit changed nothing. `routines/append.sql` explains each."""

    STALE = "stale"
    FENCED = "fenced"
    DUPLICATE = "duplicate"


class Appender:
    def __init__(self, database: Database, announce: Announce = lambda *_: None) -> None:
        self._database = database
        self._announce = announce
        self._grouped = Batcher(self._write)

    async def append(self, commit: Commit) -> pb.Session | Refusal:
        """Return the session after the commit. Its events then have their place and time."""
        fault_point("before_commit", commit.seen.id)
        row = await self._grouped(commit) if commit.is_small else None
        if row is None or row[0] == "locked":
            [row] = await self._call([commit], patient=True)
        outcome, final_seq, time = row
        if outcome == "missing":
            raise session_not_found(commit.seen.id)
        if outcome != "committed":
            return Refusal(outcome)
        fault_point("after_commit", commit.seen.id)
        session = commit.committed(final_seq, time)
        if commit.events:
            self._announce(session, commit.events)
        return session

    async def _write(self, commits: list[Commit]) -> Sequence[Row | BaseException]:
        try:
            return await self._call(commits, patient=False)
        except psycopg.Error as error:
            if len(commits) == 1:
                return [error]
            # Postgres refused something in the group. Only the commit at fault may fail.
            return [(await self._write([commit]))[0] for commit in commits]

    async def _call(self, commits: list[Commit], *, patient: bool) -> list[Row]:
        order = sorted(range(len(commits)), key=lambda index: commits[index].seen.id)
        payload = bytearray()
        described = [commits[index].describe(payload) for index in order]
        rows = await self._database.fetch(APPEND, (jsonb(described), payload, patient))
        return [row for _, row in sorted(zip(order, rows, strict=True))]
