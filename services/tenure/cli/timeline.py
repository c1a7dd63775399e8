"""A log as a timeline: what took how long, for each period in which the session was busy."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tenure import v1 as pb
from tenure.cli.describe import describe_call, describe_status
from tenure.core import notes
from tenure.core.summary import STOPPED
from tenure.core.text import one_line

BAR_WIDTH = 30
LABEL_WIDTH = 60


@dataclass(slots=True)
class Stretch:
    kind: str
    label: str
    start: float
    end: float | None = None  # None while it lasts.


@dataclass
class Period:
    trace_id: str
    stretches: list[Stretch] = field(default_factory=list)
    outcome: str = "not yet stopped"


class Timeline:
    """Events are dated by their commits, so a quick read is part of its turn's time."""

    def __init__(self) -> None:
        self._period: Period | None = None
        self._open: dict[str, Stretch] = {}
        self._turns = 0
        self._status = pb.StatusChanged(status=pb.STATUS_IDLE)
        self._now = self._before = 0.0  # The times of the last two commits.

    def take(self, event: pb.Event) -> Period | None:
        """Return a period that the event ends."""
        if (time := event.time.ToMicroseconds() / 1e6) != self._now:
            self._before, self._now = self._now, time
        self._apply(event)
        if event.HasField("status_changed"):
            self._status = event.status_changed
        # A session that moves while it is stopped keeps its status.
        may_end = event.HasField("status_changed") or event.HasField("session_moved")
        if not (may_end and self._status.status in STOPPED and self._period):
            return None
        self._period.outcome = describe_status(self._status)
        for key in list(self._open):
            self._end(key)
        return self.rest()

    def rest(self) -> Period | None:
        period, self._period = self._period, None
        return period

    def _apply(self, event: pb.Event) -> None:
        match event.WhichOneof("body"):
            case "input_admitted" if notes.is_continuation(event.input_admitted.input):
                self._begin(
                    event, "takeover", "takeover", "another runner goes on"
                ).start = self._before
                self._end("takeover")
            case "input_admitted":
                given = event.input_admitted.input
                self._begin(
                    event, given.id, "prompt" if not given.call.name else "shell", given.text
                )
            case "input_promoted" | "input_cancelled" as kind:
                waited = self._open.get(input_id := getattr(event, kind).input_id)
                if waited and (waited.kind == "prompt" or kind == "input_cancelled"):
                    self._end(input_id)
            case "turn_started":
                self._turns += 1
                self._end("retry")
                self._begin(event, "turn", f"turn {self._turns}", event.turn_started.model)
            case "answer_ended":
                self._end_answer(event)
            case "approval_requested":
                approval = event.approval_requested.approval
                self._begin(event, f"ask {approval.id}", "approval", approval.subject)
            case "approval_answered":
                self._end(f"ask {event.approval_answered.approval_id}")
            case "tool_started" if call := self._open.get(event.tool_started.call_id):
                call.start = self._now
            case "tool_ended":
                self._end(f"ask {event.tool_ended.call_id}")
                self._end(event.tool_ended.call_id, event.tool_ended.result.error)
            case "compaction_started":
                self._begin(event, "summary", "summary", "a checkpoint")
            case "compaction_ended" | "compaction_failed":
                self._end("summary", event.compaction_failed.error.message)
            case "session_moved":
                self._begin(event, "move", "move", f"to {event.session_moved.workspace}")
            case "session_arrived":
                self._end("move")

    def _end_answer(self, event: pb.Event) -> None:
        ended = event.answer_ended
        tokens = f"{ended.usage.input_tokens} tokens in, {ended.usage.output_tokens} out"
        cut = {pb.FINISH_ABANDONED: "abandoned", pb.FINISH_INTERRUPTED: "interrupted"}
        self._end("turn", "failed" if ended.HasField("error") else cut.get(ended.finish, tokens))
        if ended.HasField("retry"):
            self._begin(event, "retry", "retry", ended.error.message)
        for part in ended.parts:
            if part.HasField("tool"):
                self._begin(event, part.tool.id, "tool", describe_call(part.tool))

    def _begin(self, event: pb.Event, key: str, kind: str, label: str) -> Stretch:
        self._period = self._period or Period(event.trace_id)
        stretch = self._open[key] = Stretch(kind, one_line(label, LABEL_WIDTH), self._now)
        self._period.stretches.append(stretch)
        return stretch

    def _end(self, key: str, outcome: str = "") -> None:
        if stretch := self._open.pop(key, None):
            stretch.end = self._now
            stretch.label += f": {one_line(outcome, LABEL_WIDTH)}" if outcome else ""


def draw(period: Period, now: float) -> Iterator[str]:
    stretches = sorted(period.stretches, key=lambda stretch: stretch.start)
    ends = [max(now, each.start) if each.end is None else each.end for each in stretches]
    first = stretches[0].start
    length = max(ends) - first
    yield f"{duration(length)}, {period.outcome}" + f"; trace {period.trace_id}" * bool(
        period.trace_id
    )
    scale = BAR_WIDTH / (length or 1)
    for stretch, end in zip(stretches, ends, strict=True):
        left = min(int((stretch.start - first) * scale), BAR_WIDTH - 1)
        bar = " " * left + ("█" * round((end - stretch.start) * scale) or "▏")
        taken = duration(end - stretch.start) + ("…" if stretch.end is None else " ")
        yield f"  {bar[:BAR_WIDTH]:<{BAR_WIDTH}} {taken:>9} {stretch.kind:<9} {stretch.label}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
