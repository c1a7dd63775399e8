"""What an execution does next: the whole turn loop, as one function of the state.

A step's events are committed first, and only then does it act. If the log has grown meanwhile,
the commit is refused and the step is planned again. So each step is chosen with the whole log in
view: no steer, interrupt or late prompt can slip past one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tenure import v1 as pb
from tenure.core import notes, repeats
from tenure.core.calls import Situation, call_failed, schedule
from tenure.core.history import History, is_spoken
from tenure.core.moves import moved, note
from tenure.core.phases import Phase
from tenure.core.summary import owes_work, park_event, status_event
from tenure.core.usage import exhaustion


@dataclass(slots=True)
class Ask:
    """Begin a turn, once its context fits."""

    events: list[pb.Event]
    texts: list[str]  # What those events add to the context,
    files: list[pb.File]  # and these.
    step: int
    attempt: int
    wrap_up: bool
    traceparent: str


@dataclass(slots=True)
class Compact:
    """Make the checkpoint that a user has asked for."""


@dataclass(slots=True)
class Work:
    """Commit, start calls, and plan again."""

    events: list[pb.Event]
    phase: Phase
    calls: Sequence[pb.ToolCall] = ()
    traceparent: str | None = None  # If it takes up another input.


@dataclass(slots=True)
class Wait:
    """Wait for what runs, for news, or until a time."""

    phase: Phase
    until_ms: int | None = None


@dataclass(slots=True)
class Leave:
    """Commit and release. If the session is still active, another execution follows."""

    events: list[pb.Event]
    phase: Phase = pb.PHASE_SAFE


Step = Ask | Compact | Work | Wait | Leave


def next_step(session: pb.Session, history: History, situation: Situation) -> Step:
    if session.interrupt_requested:
        return Wait(pb.PHASE_CANCELLING) if situation.running else clean_up(session, history)
    step = _going_on(session, history, situation)
    if session.move_to and not (situation.running or isinstance(step, Work)):
        handed_over = moved(session.move_to, session.move_to_copy_id)
        return Leave([*(step.events if isinstance(step, Leave) else ()), handed_over])
    return step


def _going_on(session: pb.Session, history: History, situation: Situation) -> Step:
    if not owes_work(session):
        return Leave([])
    if not situation.running and (settling := _take_over(history, situation.recovery_input_id)):
        return settling
    if history.in_turn:
        return _within_turn(session, history, situation)
    if situation.running:
        return Wait(pb.PHASE_UNKNOWN)
    if history.failed_answer and (pause := _after_failure(session, history, situation)):
        return pause
    return _between_turns(session, history, situation)


def needs_recovery(history: History, recovery_input_id: str) -> bool:
    return history.turn_owed and all(m.id != recovery_input_id for m in history.messages)


def clean_up(session: pb.Session, history: History) -> Leave:
    """End an interrupt. A prompt that came after it starts the session again."""
    events = [*close(history, unstarted=True), status_event(pb.STATUS_INTERRUPTED)]
    if session.wake_pending:
        events.append(status_event(pb.STATUS_BUSY))
    return Leave(events, pb.PHASE_CANCELLED)


def fail(session: pb.Session, history: History, error: pb.Failure) -> Leave:
    if session.interrupt_requested:
        return clean_up(session, history)
    events = close(history, unstarted=True)
    if error.reason == pb.ERROR_REASON_CONTEXT_SNAPSHOT_UNDECODABLE:
        events.append(pb.Event(context_reset=pb.ContextReset()))
    return Leave([*events, status_event(pb.STATUS_FAILED, error)])


def abandon_compaction(history: History) -> list[pb.Event]:
    if not history.open_compaction:
        return []
    error = pb.Failure(reason=pb.ERROR_REASON_COMPACTION_FAILED, message="it was cut short")
    failed = pb.CompactionFailed(message_id=history.open_compaction, error=error, abandoned=True)
    return [pb.Event(compaction_failed=failed)]


def abandon_answer(history: History) -> list[pb.Event]:
    if not history.open_answer:
        return []
    ended = pb.AnswerEnded(message_id=history.open_answer.id, finish=pb.FINISH_ABANDONED)
    return [pb.Event(answer_ended=ended)]


def close(history: History, *, unstarted: bool) -> list[pb.Event]:
    """End what is open while nothing runs. Calls that never started may be left to run."""
    events = abandon_compaction(history) + abandon_answer(history)
    for call in history.open_calls.values():
        if call.id in history.delegated:  # No runner's end affects it.
            events += [call_failed(call, notes.GIVEN_UP)] * unstarted
        elif call.state == pb.TOOL_STATE_RUNNING:
            events.append(call_failed(call, notes.OUTCOME_UNKNOWN))
        elif unstarted:
            events.append(call_failed(call, notes.NOT_RUN))
    return events


def _take_over(history: History, recovery_input_id: str) -> Work | None:
    """Settle what an earlier execution left open and, in recovery, tell the model to continue."""
    events = close(history, unstarted=history.stranded)
    calls_left = len(history.open_calls) > sum(event.HasField("tool_ended") for event in events)
    if recovery_input_id not in ("", history.last_input.id):
        if history.in_turn:
            events.append(note(notes.CALLS_CUT if history.open_calls else notes.ANSWER_CUT))
        elif history.open_compaction:
            events.append(note(notes.COMPACTION_CUT))
        continuation = pb.Input(
            id=recovery_input_id,
            text=notes.CONTINUE,
            delivery=pb.DELIVERY_STEER,
            traceparent=history.last_input.traceparent,
        )
        events.append(pb.Event(input_admitted=pb.InputAdmitted(input=continuation)))
        events.append(_promoted(continuation))
    return Work(events, pb.PHASE_UNKNOWN if calls_left else pb.PHASE_CONTINUE) if events else None


def _within_turn(session: pb.Session, history: History, situation: Situation) -> Step:
    if situation.draining and not situation.running:
        return Leave([])  # Calls that have not started can run anywhere.
    if history.open_answer or situation.draining or not situation.attached:
        return Wait(pb.PHASE_UNKNOWN)
    events, calls = schedule(session, history, situation)
    if events or calls:
        return Work(events, pb.PHASE_UNKNOWN, calls)
    return Wait(pb.PHASE_UNKNOWN) if situation.running else Leave([park_event(session)])


def _after_failure(session: pb.Session, history: History, situation: Situation) -> Step | None:
    failed = history.failed_answer
    assert failed is not None
    if not failed.HasField("retry"):
        return fail(session, history, failed.error)
    if session.retry != failed.retry:
        retrying = status_event(pb.STATUS_RETRYING, failed.error, failed.retry)
        return Work([retrying], pb.PHASE_CONTINUE)
    due_ms = failed.retry.next_time.ToMilliseconds()
    if situation.now_ms < due_ms and not situation.draining:
        return Wait(pb.PHASE_CONTINUE, due_ms)
    return None


def _between_turns(session: pb.Session, history: History, situation: Situation) -> Step:
    if errand := next((each for each in history.inbox.values() if each.HasField("call")), None):
        taken_up = Work([_promoted(errand)], pb.PHASE_CONTINUE, traceparent=errand.traceparent)
        return Leave([]) if situation.draining else taken_up
    spent = exhaustion(session, situation.uncommitted)
    if session.compaction_requested:
        if spent:
            return fail(session, history, spent)
        return Leave([]) if situation.draining else Compact()
    if session.only_errands:
        return Leave([status_event(pb.STATUS_INTERRUPTED if history.inbox else pb.STATUS_IDLE)])
    inputs = history.waiting(pb.DELIVERY_STEER)
    if not inputs and not history.turn_owed:
        inputs = history.waiting(pb.DELIVERY_QUEUE)[:1]
    if not (inputs or history.turn_owed or session.wake_pending):
        return Leave([status_event(pb.STATUS_IDLE)])
    if spent:
        return fail(session, history, spent)
    if history.repeats.most >= repeats.STOP_AT and not inputs:
        return fail(session, history, history.repeats.failure())
    if situation.draining:
        return Leave([])
    if inputs and situation.recovery_input_id:
        if history.step:
            return Leave([])  # The inbox gets an ordinary execution.
        inputs = []
    return _ask(history, inputs, situation.max_steps)


def _ask(history: History, inputs: list[pb.Input], max_steps: int) -> Ask:
    events = list(map(_promoted, inputs))
    retry = history.failed_answer
    step = 1 if inputs else max(1, history.step + (retry is None))
    wrap_up = step >= max_steps
    if wrap_up and (inputs or step > history.step):
        events.append(note(notes.STEP_LIMIT))
    elif retry and retry.remedy.note and not inputs:
        events.append(note(retry.remedy.note))
    elif history.repeats.most == repeats.NUDGE_AT and not inputs:
        events.append(note(notes.REPEATING))
    elif not inputs and _model_spoke_last(history):
        events.append(note(notes.GO_ON))
    traceparent = (inputs[-1] if inputs else history.last_input).traceparent
    texts = [each.text for each in inputs] + [event.synthetic_added.text for event in events]
    files = [file for each in inputs for file in each.files]
    attempt = retry.retry.attempt if retry else 1
    return Ask(events, texts, files, step, attempt, wrap_up, traceparent)


def _model_spoke_last(history: History) -> bool:
    """Whether a request would give the model nothing to answer, which providers refuse."""
    last = next(filter(is_spoken, reversed(history.messages)), None)
    if last is None:
        return True
    return last.HasField("assistant") and not any(p.HasField("tool") for p in last.assistant.parts)


def _promoted(promoted: pb.Input) -> pb.Event:
    return pb.Event(input_promoted=pb.InputPromoted(input_id=promoted.id))
