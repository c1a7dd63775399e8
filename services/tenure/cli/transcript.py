"""A session as it happens: the answer's text on standard output, all else on standard error."""

import sys
from collections.abc import Iterable

from tenure import v1 as pb
from tenure.cli.describe import WIDTH, describe_call, describe_status
from tenure.cli.terminal import out, out_json, say
from tenure.core import notes
from tenure.core.text import one_line
from tenure.core.usage import count_events

OUTPUT_LINES = 10  # Of the end of a command's output,
OUTPUT_WIDTH = 200  # and of each of them.


class Transcript:
    def __init__(self, *, as_json: bool = False, whole: bool = False) -> None:
        """With `whole`, also the prompts and the statuses, for someone who did not cause them."""
        self._as_json, self._whole = as_json, whole
        self.usage = pb.Usage()  # Of the events that it has shown.
        self._commands: dict[str, str] = {}  # By the ids of the turn's `bash` calls.
        self._omissions_shown: set[str] = set()
        self._request_changes = False  # The next attempt differs from the last.
        self._text_open = self._reasoning_open = False  # A line is not yet ended.

    def show(self, update: pb.Update) -> None:
        if update.HasField("event"):
            self._show_event(update.event)
        elif not self._as_json:
            self._show_delta(update.delta)

    def note(self, text: str, colour: str | None = None) -> None:
        self.end_line()
        say(text, colour)

    def end_line(self) -> None:
        """Have what is said next begin on a line of its own."""
        self._end_reasoning()
        if self._text_open and sys.stdout.isatty():
            self._end_text()

    def know_approval(self, approval: pb.Approval) -> None:
        """Its call may be from before this transcript began."""
        if approval.tool == "bash" and not approval.child_id:
            self._commands.setdefault(approval.id, one_line(f"bash {approval.subject}", WIDTH))

    def _show_delta(self, delta: pb.Delta) -> None:
        if delta.reasoning and sys.stderr.isatty():
            say(delta.reasoning, end="")
            self._reasoning_open = True
        if delta.text:
            self._end_reasoning()
            out(delta.text, end="")
            self._text_open = not delta.text.endswith("\n")

    def _show_event(self, event: pb.Event) -> None:
        count_events(self.usage, [event])
        if self._as_json:
            out_json(event)
            return
        match event.WhichOneof("body"):
            case "turn_started":
                self._show_omissions(event.turn_started.omissions)
            case "answer_ended":
                self._end_reasoning()
                self._end_text()
                self._request_changes = event.answer_ended.HasField("remedy")
                if event.answer_ended.finish == pb.FINISH_ABANDONED:
                    self.note("that answer was abandoned: its runner went away", "yellow")
                self._show_calls(event.answer_ended.parts)
            case "tool_ended":
                self._show_result(event.tool_ended)
            case "tool_delegated" if event.tool_delegated.call.child_id:
                self.note(f"  subagent {event.tool_delegated.call.child_id}")
            case "session_moved":
                where = event.session_moved.workspace
                self.note(f"moved to {where}; `tenure sync start` keeps a copy here up to date")
            case "synthetic_added" if event.synthetic_added.text == notes.STEP_LIMIT:
                self.note("the step limit is reached, so the work may be unfinished", "yellow")
            case "compaction_ended":
                self.note("the history was compacted")
            case "compaction_failed":
                self.note(f"compaction failed: {event.compaction_failed.error.message}")
            case "input_admitted" if self._whole:
                self.note(f"> {event.input_admitted.input.text}", "green")
            case "status_changed" if self._is_news(event.status_changed):
                self.note(describe_status(event.status_changed))

    def _show_calls(self, parts: Iterable[pb.Part]) -> None:
        calls = [part.tool for part in parts if part.HasField("tool")]
        self._commands = {call.id: describe_call(call) for call in calls if call.name == "bash"}
        for call in calls:
            self.note(f"→ {describe_call(call)}", "cyan")

    def _show_result(self, ended: pb.ToolEnded) -> None:
        if ended.call_id in self._commands and (output := ended.result.output.rstrip()):
            if len(self._commands) > 1:  # They end in any order.
                self.note(f"← {self._commands[ended.call_id]}", "cyan")
            lines = output.rsplit("\n", OUTPUT_LINES)
            if len(lines) > OUTPUT_LINES:
                lines[0] = "…"
            for line in lines:
                self.note(f"  │ {line[:OUTPUT_WIDTH]}{'…' * (len(line) > OUTPUT_WIDTH)}")
        if ended.result.error:
            self.note(f"  {one_line(ended.result.error, WIDTH)}")

    def _show_omissions(self, omissions: Iterable[pb.Omission]) -> None:
        for text in (f"left out {each.subject}: {each.reason}" for each in omissions):
            if text not in self._omissions_shown:
                self._omissions_shown.add(text)
                self.note(text, "yellow")

    def _is_news(self, change: pb.StatusChanged) -> bool:
        if change.status == pb.STATUS_RETRYING:  # A log hears of the same request only once.
            return change.retry.attempt == 2 or self._request_changes or sys.stderr.isatty()
        return self._whole and change.status != pb.STATUS_BUSY

    def _end_text(self) -> None:
        if self._text_open:
            self._text_open = False
            out("")

    def _end_reasoning(self) -> None:
        if self._reasoning_open:
            self._reasoning_open = False
            say("")
