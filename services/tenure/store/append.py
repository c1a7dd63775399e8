"""The one write to a log: fenced, atomic, safe to repeat, and shared by concurrent sessions."""

import asyncio
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Final

import psycopg

from tenure import v1 as pb
from tenure.concurrency import Batcher, FairSemaphore
from tenure.core.errors import TenureError, session_not_found
from tenure.core.formats import FORMAT, TOO_NEW
from tenure.faults import fault_point
from tenure.store.commit import Commit, ForkCommit
from tenure.store.contents import STATEMENT_BYTES, Contents
from tenure.store.database import Database, Row, jsonb
from tenure.store.schema import REVISION

APPEND: Final = f"""
select outcome, final_seq, commit_time from tenure_append_{REVISION}(%b, %b, %b, {FORMAT})
"""
# Both pass as an upgrade goes on, so callers are told to try again.
DURING_UPGRADE = {
    "too_new": TOO_NEW,
    "too_early": "is being run by an earlier release of Tenure; try again when it has stopped",
}

# These keep a connection for long, so only a few go at once, and small commits always find one.
LARGE_AT_ONCE = 3
FORKS_AT_ONCE = 2
LOCKED_PAUSE_S = 0.05  # The longest pause before a session's row is tried again.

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
        self._contents = Contents(database)
        self._grouped = Batcher(self._write)
        self._large = FairSemaphore(LARGE_AT_ONCE)
        self._forks = FairSemaphore(FORKS_AT_ONCE)

    async def append(self, commit: Commit) -> pb.Session | Refusal:
        """Return the session after the commit. Its events then have their place and time."""
        fault_point("before_commit", commit.seen.id)
        row = await (self._with_others(commit) if commit.is_small else self._alone(commit))
        outcome, final_seq, time = row
        if outcome == "missing":
            raise session_not_found(commit.seen.id)
        if why := DURING_UPGRADE.get(outcome):
            message = f"session {commit.seen.id} {why}"
            raise TenureError(pb.ERROR_REASON_SERVICE_UNAVAILABLE, message)
        if outcome != "committed":
            return Refusal(outcome)
        fault_point("after_commit", commit.seen.id)
        session = commit.committed(final_seq, time)
        if commit.events:
            self._announce(session, commit.events)
        return session

    async def _with_others(self, commit: Commit) -> Row:
        """If the session's row is locked, wait here: waiting in Postgres takes a connection."""
        pause_s = 0.001
        while (row := await self._grouped(commit))[0] == "locked":
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, LOCKED_PAUSE_S)
        return row

    async def _alone(self, commit: Commit) -> Row:
        if isinstance(commit, ForkCommit):
            place = self._forks.place_for(commit.original_id)
        else:
            place = self._large.place_for(commit.seen.id)
        async with place:
            if sum(map(len, commit.contents)) > STATEMENT_BYTES:
                await self._contents.store(commit.seen, commit.contents)
                commit.contents = ()
            [row] = await self._call([commit], patient=True)
        return row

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
