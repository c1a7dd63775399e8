"""What one write adds to a log, and its form as an argument of `tenure_append`."""

import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tenure import v1 as pb
from tenure.core import limits, phases
from tenure.core.family import has_kin
from tenure.core.files import stored_by
from tenure.core.formats import FORMAT, format_of, from_later_release
from tenure.core.summary import birth_of, owes_work, status_name, summarize
from tenure.core.usage import COUNTED, add_usage
from tenure.store.sessions import USAGE_FIELDS

Json = dict[str, Any]

# A larger commit goes by itself, and holds up no other.
GROUPED_BYTES = 256 * limits.KIB
ENVELOPE = ("id", "session_id", "seq", "time", "trace_id")  # These have columns.

AFTER_PHASES = {
    phase: [name for source, name in phases.NAMES.items() if phases.may_enter(phase, source=source)]
    for phase in phases.RULES
}


@dataclass(frozen=True, slots=True)
class Claim:
    execution_id: str
    owner_id: str


class Commit:
    """Events, and the session as their writer saw it.

    An execution has a claim, and its commit goes through only if it has seen the whole log. A
    client's call has none, and need only have seen the summary: turns do not get in its way.
    """

    max_event_bytes = limits.EVENT_BYTES

    def __init__(
        self,
        seen: pb.Session,
        events: Sequence[pb.Event],
        *,
        claim: Claim | None = None,
        phase: phases.Phase | None = None,
        contents: Sequence[bytes] = (),
        finishes_turn: bool = False,
    ) -> None:
        self.seen, self.events, self.claim, self.phase = seen, events, claim, phase
        self.contents = contents
        self.after = summarize(seen, events)
        self._used = pb.Usage()
        self._row: Json = {"session_id": seen.id, "seen_seq": seen.last_seq, "events": []}
        if seen.format < FORMAT:
            self._needs_format(format_of(events))
        if finishes_turn:
            self._row["finishes_turn"] = True
        self._bodies = self._seal()
        for nth, (event, envelope) in enumerate(zip(events, self._row["events"], strict=True), 1):
            envelope["nth"], envelope["type"] = nth, event.WhichOneof("body") or "unknown"
            self._project(envelope["type"], event, nth)
        self._check_sizes()

    @property
    def is_small(self) -> bool:
        return sum(map(len, self._bodies)) + sum(map(len, self.contents)) <= GROUPED_BYTES

    def describe(self, payload: bytearray) -> Json:
        """Its bytes go to the end of `payload`."""

        def put(data: bytes, into: Json) -> Json:
            into["start"], into["size"] = len(payload) + 1, len(data)
            payload.extend(data)
            return into

        row, after, releases = self._row, self.after, self.phase in phases.FINAL
        # A summary that points at one of the events must know that event's place.
        points = after.client_tools_seq != self.seen.client_tools_seq
        row["sees_all"], row["releases"] = releases or points or bool(self.claim), releases
        row["status"], row["owes_work"] = status_name(after.status), owes_work(after)
        row["usage"] = [getattr(self._used, field) for field in USAGE_FIELDS]
        row["birth"] = birth_of(self.seen) or None
        if self.phase is not None:
            row["phase"], row["after_phases"] = phases.NAMES[self.phase], AFTER_PHASES[self.phase]
        if self.claim:
            row["execution_id"], row["owner_id"] = self.claim.execution_id, self.claim.owner_id
        if self.claim is None or releases or after != self.seen:
            row["summary"] = put(after.SerializeToString(), _columns_of(after))
        if self.contents:
            row["contents"] = [put(content, {}) for content in self.contents]
        for body, envelope in zip(self._bodies, row["events"], strict=True):
            put(body, envelope)
        return row

    def committed(self, final_seq: int, commit_time: datetime) -> pb.Session:
        """Give the events their place and time, and return the session after them."""
        session = self.after
        session.last_seq = final_seq
        if "recounts" in self._row:
            session.ClearField("usage")
        add_usage(session.usage, self._used)
        session.update_time.FromDatetime(commit_time)
        if not session.HasField("create_time"):
            session.create_time.CopyFrom(session.update_time)
        self._stamp(final_seq - len(self.events))
        return session

    def _needs_format(self, needed: int) -> None:
        self._row["format"] = self.after.format = max(self.after.format, needed)

    def _check_sizes(self) -> None:
        """Nothing is stored that a response could not carry: no client could read past it."""
        for body, envelope in zip(self._bodies, self._row["events"], strict=True):
            if len(body) > self.max_event_bytes:
                what = f"the event {envelope['type']}"
                raise limits.too_large(what, len(body), self.max_event_bytes)
        size = self.after.ByteSize()
        # A session that is too large already must still be able to change its status.
        if size > limits.SESSION_BYTES and size > self.seen.ByteSize() + limits.KIB:
            raise limits.too_large("the session's open calls", size, limits.SESSION_BYTES)

    def _seal(self) -> list[bytes]:
        """Note each event's envelope, and return their bodies."""
        # Minted once, so that a repeat of this commit can be told from a new one. They begin with
        # the time, so that their index grows at its end.
        first_id = time.time_ns() // 1000 << 72 | secrets.randbits(71)
        bodies = []
        for index, event in enumerate(self.events):
            trace_id, event.trace_id = event.trace_id, ""
            bodies.append(event.SerializeToString())
            event.trace_id = trace_id
            self._row["events"].append(
                {"id": f"{first_id + index:032x}", "trace": trace_id or None}
            )
        return bodies

    def _stamp(self, seq_before: int) -> None:
        for event, envelope in zip(self.events, self._row["events"], strict=True):
            event.id, event.session_id = envelope["id"], self.after.id
            event.seq = seq_before + envelope["nth"]
            event.time.CopyFrom(self.after.update_time)

    def _project(self, kind: str, event: pb.Event, nth: int) -> None:
        """Add what the `nth` event changes in the tables beside the log."""
        row = self._row
        if kind in COUNTED:
            add_usage(self._used, getattr(event, kind).usage)
        elif kind == "session_created":
            row["creates"] = True
        elif kind == "session_forked":
            row["recounts"], self._used = True, pb.Usage()
        elif kind == "input_admitted":
            admitted = event.input_admitted
            delivery = "queue" if admitted.input.delivery == pb.DELIVERY_QUEUE else "steer"
            entry = {"id": admitted.input.id, "delivery": delivery, "nth": nth}
            row.setdefault("admitted", []).append(entry)
        elif kind in ("input_promoted", "input_cancelled"):
            entry = {"id": getattr(event, kind).input_id, "cancelled": kind == "input_cancelled"}
            row.setdefault("promoted", []).append(entry | {"nth": nth})


class ForkCommit(Commit):
    """A fork's first. The events that it has seen are copied from the original, with `contents`."""

    is_small = False

    def __init__(
        self,
        seen: pb.Session,
        events: Sequence[pb.Event],
        original: pb.Session,
        stored: Collection[str],
    ) -> None:
        super().__init__(seen, events)
        self.original_id = original.id
        copied = {"id": original.id, "birth": birth_of(original), "contents": [*stored]}
        self._row |= {"creates": True, "original": copied}
        self._needs_format(original.format)


class ChildCommit(Commit):
    """A subagent's first. It goes through only if the parent's summary is as it was seen."""

    def __init__(self, child_id: str, events: Sequence[pb.Event], parent: pb.Session) -> None:
        super().__init__(pb.Session(id=child_id, last_seq=-1), events)
        self._row["parent"] = {"birth": birth_of(parent), "seen_seq": parent.last_seq}
        self._needs_format(parent.format)


class ReplayCommit(Commit):
    """Events from elsewhere, which keep their ids and times. It ends any lease, and leaves a copy.

    Their content must be stored or staged. With `log_end`, the log must end there, and they
    replace all of it that has not been `seen`.
    """

    max_event_bytes = limits.REPLAYED_EVENT_BYTES

    def __init__(
        self, seen: pb.Session, events: Sequence[pb.Event], log_end: int | None = None
    ) -> None:
        super().__init__(seen, events, phase=pb.PHASE_SAFE)
        self.after.copy = True
        self._needs_format(FORMAT + 1 if from_later_release(events) else self.after.format)
        needed = {content for event in events for content in stored_by(event)}
        self._row |= {"replayed": True, "needs": [*needed] or None, "log_end": log_end}
        if log_end is not None and "recounts" not in self._row:
            self._row["recounts"] = True
            add_usage(self._used, seen.usage)

    def _check_sizes(self) -> None:
        # Release 0.1.0 showed all of a session's subagents' approvals in it, however large. They
        # cannot be answered through a copy, so its summary can do without them.
        if self.after.ByteSize() > limits.SESSION_BYTES:
            own = [approval for approval in self.after.approvals if not approval.child_id]
            self.after.ClearField("approvals")
            self.after.approvals.extend(own)
        super()._check_sizes()

    def _seal(self) -> list[bytes]:
        bodies = []
        for event in self.events:
            micros = event.time.seconds * 1_000_000 + event.time.nanos // 1000
            envelope = {"id": event.id, "trace": event.trace_id or None, "micros": micros}
            self._row["events"].append(envelope)
            body = pb.Event()
            body.CopyFrom(event)
            for field in ENVELOPE:
                body.ClearField(field)  # type: ignore[arg-type]
            bodies.append(body.SerializeToString())
        return bodies

    def _stamp(self, seq_before: int) -> None:
        pass


def _columns_of(session: pb.Session) -> Json:
    return {
        "project": session.project,
        "workspace": session.workspace,
        "directory": session.directory,
        "parent_id": session.parent.session_id or None,
        "family_news": has_kin(session) and not session.copy,
        "traceparent": session.traceparent,
        "copy": session.copy,
        "split_seq": session.split_seq,
    }
