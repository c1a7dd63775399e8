"""The one write to a log: fenced, atomic, safe to repeat, and shared by concurrent sessions."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any

import psycopg

from tenure import v1 as pb
from tenure.concurrency import Batcher
from tenure.core import limits, phases
from tenure.core.errors import session_not_found
from tenure.core.family import has_kin
from tenure.core.summary import owes_work, status_name, summarize
from tenure.core.usage import count_events
from tenure.faults import fault_point
from tenure.store.database import Database, Row, jsonb
from tenure.store.sessions import USAGE_FIELDS

# A larger commit goes by itself, like one that must wait for a lock, and holds up no other.
GROUPED_BYTES = 256 * limits.KIB

AFTER_PHASES = {
    phase: [name for source, name in phases.NAMES.items() if phases.may_enter(phase, source=source)]
    for phase in phases.RULES
}

Announce = Callable[[pb.Session, Sequence[pb.Event]], None]


class Refusal(StrEnum):
    """Why a commit changed nothing. `routines/append.sql` explains each."""

    STALE = "stale"
    FENCED = "fenced"
    DUPLICATE = "duplicate"


@dataclass(frozen=True, slots=True)
class Claim:
    execution_id: str
    owner_id: str


@dataclass(frozen=True, slots=True)
class Original:
    """The session whose events, as far as a fork's first commit has seen, the fork begins with."""

    session_id: str
    contents: Collection[str]


class Commit:
    """Events, and the session as their writer saw it.

    An execution has a claim, and its commit goes through only if it has seen the whole log. A
    client's call has none, and need only have seen the summary: turns do not get in its way.
    """

    def __init__(
        self,
        seen: pb.Session,
        events: Sequence[pb.Event],
        *,
        claim: Claim | None = None,
        phase: phases.Phase | None = None,
        contents: Sequence[bytes] = (),
        finishes_turn: bool = False,
        original: Original | None = None,
    ) -> None:
        self.seen, self.events, self.claim, self.phase = seen, events, claim, phase
        self.contents, self.finishes_turn, self.original = contents, finishes_turn, original
        self.after = summarize(seen, events)
        self.bodies = [_body(event) for event in events]
        self.size = sum(map(len, self.bodies)) + sum(map(len, contents))
        # Minted once, so that a repeat of this commit can be told from a new one.
        self.event_ids = [secrets.token_hex(16) for _ in events]


class Appender:
    def __init__(self, database: Database, announce: Announce = lambda *_: None) -> None:
        self._database = database
        self._announce = announce
        self._grouped = Batcher(self._write)

    async def append(self, commit: Commit) -> pb.Session | Refusal:
        """Return the session after the commit. Its events then have their place and time."""
        fault_point("before_commit")
        small = commit.size <= GROUPED_BYTES and not commit.original
        row = await self._grouped(commit) if small else None
        if row is None or row[0] == "locked":
            [row] = await self._call([commit], patient=True)
        outcome, final_seq, time = row
        if outcome == "missing":
            raise session_not_found(commit.seen.id)
        if outcome != "committed":
            return Refusal(outcome)
        fault_point("after_commit")
        _stamp(commit, final_seq, time)
        if commit.events:
            self._announce(commit.after, commit.events)
        return commit.after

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
        described = [_describe(commits[index], payload) for index in order]
        rows = await self._database.fetch(
            "select * from tenure_append(%b, %b, %b)", (jsonb(described), payload, patient)
        )
        return [row for _, row in sorted(zip(order, rows, strict=True))]


def _body(event: pb.Event) -> bytes:
    trace_id, event.trace_id = event.trace_id, ""  # It has a column.
    body = event.SerializeToString()
    event.trace_id = trace_id
    return body


def _stamp(commit: Commit, final_seq: int, time: datetime) -> None:
    session = commit.after
    session.last_seq = final_seq
    count_events(session.usage, commit.events)
    session.update_time.FromDatetime(time)
    if not session.HasField("create_time"):
        session.create_time.CopyFrom(session.update_time)
    first_seq = final_seq - len(commit.events) + 1
    for index, event in enumerate(commit.events):
        event.id, event.session_id = commit.event_ids[index], session.id
        event.seq = first_seq + index
        event.time.CopyFrom(session.update_time)


def _describe(commit: Commit, payload: bytearray) -> dict[str, Any]:
    """The commit as `tenure_append` takes it. Its bytes go to the end of `payload`."""

    def put(data: bytes) -> dict[str, Any]:
        payload.extend(data)
        return {"start": len(payload) - len(data) + 1, "size": len(data)}

    after, releases = commit.after, commit.phase in phases.FINAL
    row: dict[str, Any] = {
        "session_id": commit.seen.id,
        "seen_seq": commit.seen.last_seq,
        "sees_all": releases or commit.claim is not None or _names_a_seq(commit),
        "releases": releases,
        "finishes_turn": commit.finishes_turn,
        "status": status_name(after.status),
        "owes_work": owes_work(after),
        "events": [],
    }
    if commit.phase is not None:
        row["phase"], row["after_phases"] = phases.NAMES[commit.phase], AFTER_PHASES[commit.phase]
    if commit.claim:
        row["execution_id"], row["owner_id"] = commit.claim.execution_id, commit.claim.owner_id
    if commit.claim is None or releases or after != commit.seen:
        row["summary"] = put(after.SerializeToString()) | {
            "project": after.project,
            "workspace": after.workspace,
            "directory": after.directory,
            "parent_id": after.parent.session_id or None,
            "family_news": has_kin(after),
        }
    if commit.original:
        row["original"] = {
            "id": commit.original.session_id,
            "contents": [*commit.original.contents],
        }
    used = pb.Usage()
    count_events(used, commit.events)
    row["usage"] = [getattr(used, field) for field in USAGE_FIELDS]
    if commit.contents:
        row["contents"] = [put(content) for content in commit.contents]
    for index, event in enumerate(commit.events):
        nth, kind = index + 1, event.WhichOneof("body")
        envelope = {"id": commit.event_ids[index], "type": kind, "trace_id": event.trace_id or None}
        row["events"].append(put(commit.bodies[index]) | envelope | {"nth": nth})
        _project(row, event, nth)
    return row


def _names_a_seq(commit: Commit) -> bool:
    """Whether the summary now points at one of the events, whose place must then be known."""
    return commit.after.client_tools_seq != commit.seen.client_tools_seq


def _project(row: dict[str, Any], event: pb.Event, nth: int) -> None:
    """Add what the commit's `nth` event changes in the tables beside the log."""
    match event.WhichOneof("body"):
        case "turn_started":
            row["turn"] = {"id": event.turn_started.message_id, "nth": nth}
        case "session_created" | "session_forked":
            row["creates"] = True
        case "input_admitted":
            admitted = event.input_admitted
            row.setdefault("admitted", []).append(
                {
                    "id": admitted.input.id,
                    "delivery": "queue"
                    if admitted.input.delivery == pb.DELIVERY_QUEUE
                    else "steer",
                    "wake": admitted.wake,
                    "nth": nth,
                }
            )
        case "input_promoted" | "input_cancelled" as kind:
            left = {"id": getattr(event, kind).input_id, "cancelled": kind == "input_cancelled"}
            row.setdefault("promoted", []).append(left | {"nth": nth})
        case "interrupt_requested":
            row["clears_wakes"] = True
        case "status_changed" if event.status_changed.status == pb.STATUS_FAILED:
            row["clears_wakes"] = True
