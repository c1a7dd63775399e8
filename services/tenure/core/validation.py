"""The one check of a log that comes from elsewhere: could Tenure have written these events?

The folds assume a well-formed log. On one that is not, they raise, or worse, they disagree: a fold
from the last checkpoint then sees other work than a fold from the start. So a copy takes only
events that pass this check, and only a log that passes it is adopted or forked.

The check says nothing about who allowed what, since a forger can write a well-formed log too.
`History` sees to that, by forgetting all consent when a session arrives or is forked.

It is no stricter than the folds need, because every log that an earlier release wrote must pass.
Events and fields of a later release are passed over. Sizes are checked as in any commit.
"""

import json
import math
import re
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from typing import Self

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.core.files import MEDIA, TEXT
from tenure.core.ids import ABSOLUTE_PATH, NAME, SHA256, TOOL_NAME
from tenure.core.summary import STOPPED
from tenure.core.usage import COUNTED

# Requests fall back on a call's own id, so it must be one that providers take.
CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
TRACEPARENT = re.compile(r"(00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2})?")
# Counts are added to, and must stay far from the end of their 32 or 64 bits.
MAX_COUNT = 2**30
MAX_AMOUNT = 2**48
# More calls than any context holds. Without a bound, a log with no checkpoints would fill memory.
REMEMBERED_CALLS = 10_000
LAST_SECOND = 2**33


class _Invalid(Exception):
    """Its text completes the sentence "event 7 ..."."""


@dataclass(frozen=True, slots=True)
class _Waiting:
    """An input in the inbox."""

    pinned_bytes: int
    call: "_Call | None"  # If it is the user's own call.
    files: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _Call:
    tool: str
    arguments: str


@dataclass
class LogValidator:
    """Takes a log's events in order. It keeps what is open, and none of the conversation."""

    last_seq: int = -1
    last_id: str = ""
    _inbox: dict[str, _Waiting] = field(default_factory=dict)
    _open_answer: str = ""
    _open_calls: dict[str, _Call] = field(default_factory=dict)
    _begun_calls: set[str] = field(default_factory=set)  # Open, and started or handed on.
    _children: set[str] = field(default_factory=set)
    # These two are of the context, which starts anew at each checkpoint.
    _call_ids: set[str] = field(default_factory=set)
    _user_files: set[str] = field(default_factory=set)

    def take(self, events: Iterable[pb.Event]) -> None:
        """Raises at the first event that does not fit, and must then not be used again."""
        for event in events:
            try:
                self._take(event)
            except _Invalid as problem:
                message = f"event {event.seq} of session {event.session_id} {problem}"
                raise TenureError(pb.ERROR_REASON_UNDECODABLE, message) from None
            self.last_seq, self.last_id = event.seq, event.id

    def clone(self) -> Self:
        return type(self)(**{name: copy(value) for name, value in vars(self).items()})

    def size(self) -> int:
        """Roughly, in bytes."""
        calls = [*self._open_calls.values(), *(each.call for each in self._inbox.values())]
        items = len(calls) + len(self._call_ids) + len(self._user_files)
        return 2 * limits.KIB + 200 * items + sum(len(call.arguments) for call in calls if call)

    def _take(self, event: pb.Event) -> None:
        kind = event.WhichOneof("body")
        if kind in COUNTED:
            _check_usage(getattr(event, kind).usage)
        match kind:
            case "session_created":
                _check_creation(event.session_created)
            case "session_updated":
                _check_settings(event.session_updated)
            case "session_forked":
                _check_names(event.session_forked.source_id, event.session_forked.workspace)
                self._children.clear()
            case "move_requested":
                _check_names_if_set(event.move_requested.workspace)
            case "session_moved":
                _check_names(event.session_moved.workspace)
            case "session_arrived":
                _check_place(event.session_arrived)
                self._children.clear()
            case "status_changed":
                _check_status(event.status_changed)
            case "input_admitted":
                self._admit(event.input_admitted.input)
            case "input_promoted":
                self._promote(event.input_promoted.input_id)
            case "input_cancelled":
                cancelled = event.input_cancelled
                pinned_bytes = self._leave_inbox(cancelled.input_id).pinned_bytes
                _require(cancelled.pinned_bytes == pinned_bytes, "misstates what was pinned")
            case "turn_started":
                self._start_turn(event.turn_started)
            case "answer_ended":
                self._end_answer(event.answer_ended)
            case "approval_requested":
                approval = event.approval_requested.approval
                own = approval.tool == self._unbegun(approval.id).tool and not approval.child_id
                _require(own, "asks for approval of something other than its call")
            case "approval_answered":  # It may be a subagent's, which this log does not hold.
                _check_names(event.approval_answered.approval_id)
            case "tool_started":
                self._unbegun(event.tool_started.call_id)
                self._begun_calls.add(event.tool_started.call_id)
            case "tool_delegated":
                self._delegate(event.tool_delegated)
            case "tool_ended":
                self._end_call(event.tool_ended)
            case "child_changed":
                self._hear_of_child(event.child_changed)
            case "compaction_ended":
                self._check_point(event.compaction_ended)
            case "model_switched":
                _check_names(event.model_switched.message_id)
                _check_model(event.model_switched.model)
            case "agent_switched":
                _check_names(event.agent_switched.message_id)
                _check_names_if_set(event.agent_switched.agent)
            case "synthetic_added" | "context_updated":
                _check_names_if_set(getattr(event, kind).message_id)
                _check_said(getattr(event, kind).text)
            case "compaction_started":
                _check_names(event.compaction_started.message_id)
            case (
                "interrupt_requested"
                | "resume_requested"
                | "compaction_requested"
                | "compaction_failed"
                | "summary_prepared"
                | "context_started"
                | "context_reset"
            ):
                pass  # These fit anywhere.

    def _admit(self, admitted: pb.Input) -> None:
        _check_names(admitted.id, *admitted.agents)
        _check_said(admitted.text)
        _check_traceparent(admitted.traceparent)
        _check_files(admitted.files)
        # A recovery's `continue` passes through an inbox that may be full.
        _require(len(self._inbox) <= limits.INBOX_INPUTS, "adds to a full inbox")
        _require(admitted.id not in self._inbox, "admits an input that is already in the inbox")
        call = None
        if admitted.HasField("call"):
            _require(admitted.call.id == admitted.id, "has a call that lacks its input's id")
            call = _new_call(admitted.call)
        pinned_bytes = len(admitted.text.encode()) if admitted.pinned else 0
        files = tuple(file.content.hash for file in admitted.files)
        self._inbox[admitted.id] = _Waiting(pinned_bytes, call, files)

    def _promote(self, input_id: str) -> None:
        promoted = self._leave_inbox(input_id)
        _require(not self._open_answer, "promotes an input during an answer")
        self._user_files.update(promoted.files)
        if promoted.call:
            self._require_no_turn()
            self._open_calls[input_id] = promoted.call

    def _leave_inbox(self, input_id: str) -> _Waiting:
        _require(input_id in self._inbox, "names an input that is not in the inbox")
        return self._inbox.pop(input_id)

    def _start_turn(self, turn: pb.TurnStarted) -> None:
        self._require_no_turn()
        _check_names(turn.message_id)
        _check_model(turn.model)
        _check_counts(turn.step, turn.attempt)
        self._open_answer = turn.message_id

    def _end_answer(self, ended: pb.AnswerEnded) -> None:
        _require(ended.message_id == self._open_answer != "", "ends an answer that is not open")
        self._open_answer = ""
        _check_retry(ended.retry)
        _check_amounts(ended.learnt_context)
        if len(self._call_ids) > REMEMBERED_CALLS:
            self._call_ids.clear()
        for part in ended.parts:
            if part.provider_metadata:
                _require(_is_object(part.provider_metadata), "has metadata that is no JSON object")
            if part.HasField("tool"):
                call_id = part.tool.id
                _require(CALL_ID.fullmatch(call_id), "has a call with no valid id")
                _require(call_id not in self._call_ids, "has a call whose id is taken")
                self._call_ids.add(call_id)
                self._open_calls[call_id] = _new_call(part.tool)
        _require(len(self._open_calls) <= limits.ANSWER_CALLS, "has too many calls")

    def _delegate(self, delegated: pb.ToolDelegated) -> None:
        handed, child = delegated.call, delegated.child
        call = self._unbegun(handed.id)
        same = (handed.tool, handed.arguments) == (call.tool, call.arguments or "{}")
        _require(same, "hands on something other than its call")
        self._begun_calls.add(handed.id)
        if handed.child_id or delegated.HasField("child"):
            _check_names(child.session_id)
            its_own = (child.session_id, child.call_id) == (handed.child_id, handed.id)
            _require(its_own, "starts a subagent that is not its call's")
            self._children.add(child.session_id)

    def _end_call(self, ended: pb.ToolEnded) -> None:
        _require(self._open_calls.pop(ended.call_id, None), "ends a call that is not open")
        self._begun_calls.discard(ended.call_id)
        _check_files(ended.result.files)

    def _unbegun(self, call_id: str) -> _Call:
        _require(call_id in self._open_calls, "names a call that is not open")
        _require(call_id not in self._begun_calls, "names a call that has already begun")
        return self._open_calls[call_id]

    def _hear_of_child(self, news: pb.ChildChanged) -> None:
        _require(news.session_id in self._children, "has news of a subagent that is not at work")
        theirs = all(approval.child_id == news.session_id for approval in news.approvals)
        _require(theirs, "shows an approval that is not its subagent's")
        if news.ended:
            self._children.remove(news.session_id)

    def _check_point(self, ended: pb.CompactionEnded) -> None:
        """A fold that begins here must see what one from the start sees."""
        carry, files = ended.carry, ended.checkpoint.files
        self._require_no_turn()
        _check_names(ended.message_id)
        same_inbox = sorted(carry.inbox_ids) == sorted(self._inbox)
        _require(same_inbox, "carries an inbox other than the log's")
        only_updates = all(update.system.text.strip() for update in carry.updates)
        _require(only_updates, "carries messages that are no updates of the context")
        _check_traceparent(carry.last_input.traceparent)
        _check_counts(carry.step, carry.overflows)
        _check_amounts(*carry.learnt_contexts.values())
        _check_retry(carry.failed_answer.retry)
        _check_files(files)
        kept = {file.content.hash for file in files}
        _require(kept <= self._user_files, "keeps a file that no prompt had")
        self._call_ids, self._user_files = set(), kept

    def _require_no_turn(self) -> None:
        _require(not (self._open_answer or self._open_calls), "comes in the middle of a turn")


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise _Invalid(problem)


def _new_call(call: pb.ToolCall) -> _Call:
    _require(not call.HasField("result"), "has a call that brings its own result")
    return _Call(call.name, call.arguments)


def _check_creation(created: pb.SessionCreated) -> None:
    _check_names_if_set(created.workspace, created.parent.session_id, *created.parent.agents)
    _check_place(created)
    _check_settings(created)
    tokens = created.compaction.buffer, created.compaction.keep_tokens
    _require(min(tokens) >= 0, "has a negative compaction setting")


def _check_place(settings: pb.SessionCreated | pb.SessionArrived) -> None:
    _check_names_if_set(settings.agent)
    _check_model(settings.model)
    _require(ABSOLUTE_PATH.fullmatch(settings.directory or "/"), "has no valid directory")


def _check_settings(settings: pb.SessionCreated | pb.SessionUpdated) -> None:
    budget, declared = settings.budget, settings.client_tools
    _require(budget.tokens >= 0 and 0 <= budget.cost_usd < math.inf, "has no valid budget")
    names = {tool.name for tool in declared.tools if TOOL_NAME.fullmatch(tool.name)}
    valid = len(names) == len(declared.tools) <= limits.CLIENT_TOOLS and all(
        _is_object(tool.parameters) for tool in declared.tools
    )
    _require(valid, "declares client tools that are not valid")


def _check_status(change: pb.StatusChanged) -> None:
    """An answer wakes only a session that is parked, so one that waits unparked waits for good."""
    if change.status == pb.STATUS_WAITING:
        _require(change.parked, "has a session wait that is not parked")
    elif change.status in STOPPED:
        _require(not change.parked, "parks a session that has stopped")
    _require(change.status > pb.STATUS_UNSPECIFIED, "has no status")
    _check_retry(change.retry)


def _check_retry(retry: pb.Retry) -> None:
    _check_counts(retry.attempt)
    due = retry.next_time
    _require(0 <= due.seconds < LAST_SECOND and 0 <= due.nanos < 10**9, "has no valid retry time")


def _check_files(files: Iterable[pb.File]) -> None:
    for file in files:
        known = file.mime_type == TEXT or file.mime_type in MEDIA
        fits = 0 <= file.content.size_bytes <= limits.CONTENT_BYTES
        _require(known and fits and SHA256.fullmatch(file.content.hash), "has an invalid file")


def _check_usage(usage: pb.Usage) -> None:
    _check_amounts(*(amount for _, amount in usage.ListFields()))


def _check_amounts(*amounts: float) -> None:
    _require(all(0 <= each <= MAX_AMOUNT for each in amounts), "has an amount that is out of range")


def _check_counts(*counts: int) -> None:
    _require(0 <= min(counts) <= max(counts) <= MAX_COUNT, "has a count that is out of range")


def _check_names(*names: str) -> None:
    _require(all(map(NAME.fullmatch, names)), "has an id or a name that is not valid")


def _check_names_if_set(*names: str) -> None:
    _check_names(*filter(None, names))


def _check_said(text: str) -> None:
    _require(text.strip(), "has a blank message, which providers refuse")


def _check_model(model: str) -> None:
    _require(len(model) <= limits.MODEL_NAME_LENGTH, "has a model's name that is too long")


def _check_traceparent(traceparent: str) -> None:
    _require(TRACEPARENT.fullmatch(traceparent), "has no valid trace context")


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
