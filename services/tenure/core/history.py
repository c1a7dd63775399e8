"""The large fold of a log: its messages, its inbox, and whatever is open in the current turn."""

import hashlib
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate

from tenure import v1 as pb
from tenure.core import media
from tenure.core.remedies import Remedies
from tenure.core.repeats import Repeats
from tenure.core.summary import STOPPED

INSTRUCTION_FOLDERS = 16  # How many a history remembers.

CARRIED_UPDATE_BYTES = 512 * 1024


@dataclass
class Consent:
    """What a person was asked about a call, and what they answered, if they have."""

    asked: pb.Approval
    answer: pb.ApprovalAnswered | None = None


@dataclass(frozen=True)
class Reported:
    """The provider's count of a request and its answer, which is the message at `index`."""

    index: int
    model: str
    tokens: int


class History:
    """A fold may begin at a checkpoint, given the admissions of the inputs that it names.

    `messages` is the context: it starts anew at each checkpoint, unless the fold is `whole`.

    Answers and tool results only fill in messages that exist, and touch nothing that a client's
    events touch. So an execution may apply them before it knows their place in the log.
    """

    def __init__(self, *, whole: bool = False) -> None:
        self._whole = whole
        self.last_event = pb.Event()  # Its id stands for the whole log up to it.
        self.messages: list[pb.Message] = []
        self.inbox: dict[str, pb.Input] = {}
        self.last_input = pb.Input()
        self.traceparent = ""  # Of what is being worked on: that input, or a user's own call.
        self.auto_approve = False
        self.step = 0
        self.setup_hash = b""
        # Reasoning is signed together with all before it. This is the first turn whose request
        # began as the next one will.
        self.signed_from_seq = 0
        self.turn_owed = False
        self.open_answer: pb.Message | None = None
        self._answer_index = 0
        self._start_changed = False
        self.open_calls: dict[str, pb.ToolCall] = {}
        self.delegated: set[str] = set()  # Open calls that a client or a subagent has.
        self.errand: str | None = None  # The latest call that was the user's own.
        self._inherited_inputs: set[str] = set()  # From before an arrival or a fork.
        self.stranded = False  # The session stopped with calls open, as a quarantine leaves them.
        self.consents: dict[str, Consent] = {}
        self.grants: set[bytes] = set()
        self.last_answer = pb.Message()
        self.media_from_seq: dict[str, int] = {}  # By model: it has refused what came before.
        self.failed_answer: pb.AnswerEnded | None = None
        self.reported: Reported | None = None
        self.epoch: pb.Epoch | None = None
        # Folders with instructions of their own that the model has worked in, the latest last.
        self.instruction_folders: list[str] = []
        self.checkpoint_seq = 0
        self.request_seq = 0  # Of the latest request for a compaction.
        self.open_compaction = ""
        self.overflows = 0
        self.refused_by = ""  # The model that found the context, as it stands, too long.
        self.learnt_contexts: dict[str, int] = {}
        self.maybe_refused = False  # The last answer failed, perhaps for what the context says.
        self.remedies = Remedies()
        self.repeats = Repeats()
        self.media_bytes = 0  # Of the context's images and PDFs, as they count towards a request.

    @property
    def in_turn(self) -> bool:
        return self.open_answer is not None or bool(self.open_calls)

    def waiting(self, delivery: pb.Delivery.ValueType) -> list[pb.Input]:
        """An input that is not queued is a steer."""
        queued = delivery == pb.DELIVERY_QUEUE
        inputs = self.inbox.values()
        return [each for each in inputs if (each.delivery == pb.DELIVERY_QUEUE) == queued]

    def restore_inbox(self, admissions: Sequence[pb.Event], arrival_seq: int) -> None:
        """For a fold that begins at a checkpoint, and so does not see the last arrival."""
        for admission in admissions:
            self.apply(admission)
        self._inherited_inputs = {
            each.input_admitted.input.id for each in admissions if each.seq < arrival_seq
        }

    def apply(self, event: pb.Event) -> None:
        self.last_event = event
        match event.WhichOneof("body"):
            case "turn_started":
                turn = event.turn_started
                self._answer_index = len(self.messages)
                self.open_answer = self.last_answer = self._add(turn.message_id, event)
                self.open_answer.assistant.model = turn.model
                if turn.setup_hash != self.setup_hash or self._start_changed:
                    self.signed_from_seq, self._start_changed = event.seq, False
                self.traceparent = self.last_input.traceparent
                self.step, self.setup_hash = turn.step, turn.setup_hash
                self.turn_owed, self.failed_answer, self.stranded = True, None, False
                self.repeats.turn_started()
            case "answer_ended":
                self._end_answer(event.answer_ended)
            case "tool_started":
                self.open_calls[event.tool_started.call_id].state = pb.TOOL_STATE_RUNNING
            case "tool_ended":
                self._end_call(event.tool_ended)
            case "input_admitted":
                self.inbox[event.input_admitted.input.id] = copy(event.input_admitted.input)
            case "input_promoted":
                self._promote(self.inbox.pop(event.input_promoted.input_id), event)
            case "input_cancelled":
                self.inbox.pop(event.input_cancelled.input_id, None)
            case "approval_requested":
                approval = event.approval_requested.approval
                self.consents[approval.id] = Consent(approval)
            case "approval_answered":
                answer = event.approval_answered
                if consent := self.consents.get(answer.approval_id):  # Or it is a subagent's.
                    consent.answer = answer
                    if answer.always:
                        self.grants.add(grant_of(consent.asked))
            case "tool_delegated":
                self.delegated.add(event.tool_delegated.call.id)
                self.open_calls[event.tool_delegated.call.id].state = pb.TOOL_STATE_RUNNING
            case "agent_switched":
                change = event.agent_switched
                self._add(change.message_id, event).agent_switched.agent = change.agent
            case "synthetic_added":
                added = event.synthetic_added
                self._add(added.message_id, event).synthetic.text = added.text
            case "model_switched":
                switch = event.model_switched
                self._add(switch.message_id, event).model_switched.model = switch.model
            case "status_changed" if event.status_changed.status in STOPPED:
                self._stop(failed=event.status_changed.status == pb.STATUS_FAILED)
            case "compaction_requested":
                self.request_seq = event.seq
            case "compaction_started":
                self.open_compaction = event.compaction_started.message_id
            case "compaction_failed":
                self.open_compaction = ""
            case "compaction_ended":
                self._check_point(event)
            case "context_started":
                self._start_changed = True
                self.epoch, self.reported = copy(event.context_started.epoch), None
                self.messages = [
                    m for m in self.messages if self._whole or not m.HasField("system")
                ]
            case "context_updated":
                update = event.context_updated
                self._add(update.message_id, event).system.text = update.text
                if self.epoch:
                    self.epoch.snapshot = update.snapshot
            case "session_arrived":
                self._forget_consent()
                self._forget_surroundings()
            case "session_forked":
                self._forget_consent()
            case "context_reset":
                self.epoch = None

    def carry(self) -> pb.Carry:
        """What `_check_point` needs to stand in for every event so far."""
        carry = pb.Carry(
            inbox_ids=self.inbox,
            last_input=self.last_input,
            auto_approve=self.auto_approve,
            step=self.step,
            turn_owed=self.turn_owed,
            failed_answer=self.failed_answer,
            overflows=self.overflows,
            learnt_contexts=self.learnt_contexts,
            epoch=self.epoch,
            updates=self._latest_updates(),
            grants=sorted(self.grants),
            instruction_folders=self.instruction_folders,
            proven_remedies=self.remedies.outlasting_a_checkpoint(),
            tried_remedies=self.remedies.tried,
        )
        carry.last_input.ClearField("text")
        carry.last_input.ClearField("files")
        if self.failed_answer:
            carry.failed_answer.ClearField("parts")
        return carry

    def _latest_updates(self) -> list[pb.Message]:
        """As many as one event has room for. The next turn mostly replaces them by a new epoch."""
        newest_first = [m for m in reversed(self.messages) if m.HasField("system")]
        sizes = accumulate(message.ByteSize() for message in newest_first)
        return newest_first[: sum(size <= CARRIED_UPDATE_BYTES for size in sizes)][::-1]

    def _promote(self, promoted: pb.Input, event: pb.Event) -> None:
        message, self.traceparent = self._add(promoted.id, event), promoted.traceparent
        speaks_for_user = promoted.id not in self._inherited_inputs
        if promoted.HasField("call"):
            message.shell.command = promoted.text
            message.shell.call.CopyFrom(promoted.call)
            message.shell.call.state = pb.TOOL_STATE_PENDING
            self.open_calls[promoted.id] = message.shell.call
            self.errand, self.stranded = promoted.id if speaks_for_user else None, False
            return
        user = message.user
        user.text, user.pinned = promoted.text, promoted.pinned
        user.files.extend(promoted.files)
        user.agents.extend(promoted.agents)
        self.media_bytes += sum(media.weights(promoted.files))
        self.repeats.forget()
        self.auto_approve |= promoted.auto_approve and speaks_for_user
        self.last_input, self.step, self.turn_owed = promoted, 0, True

    def _forget_consent(self) -> None:
        """After an arrival or a fork, nothing from before it is consent.

        That covers `--yes`, `--always`, approvals, and the user's own calls, also those still in
        the inbox. Open questions go too, and are asked anew from the call itself, since the log's
        wording of them may be false. Only denials stand.
        """
        self.auto_approve, self.errand, self.grants = False, None, set()
        self._inherited_inputs = set(self.inbox)
        self.consents = {
            call_id: consent
            for call_id, consent in self.consents.items()
            if consent.answer and not consent.answer.approved
        }

    def _forget_surroundings(self) -> None:
        """What was learnt about another deployment's providers and files does not hold here."""
        self.failed_answer, self.refused_by, self.overflows = None, "", 0
        self.learnt_contexts, self.remedies, self.instruction_folders = {}, Remedies(), []

    def _stop(self, *, failed: bool) -> None:
        self.step, self.turn_owed, self.failed_answer = 0, False, None
        self.auto_approve, self.overflows, self.refused_by = False, 0, ""
        self.stranded = bool(self.open_calls)
        self.remedies = Remedies(() if failed else self.remedies.proven)
        self.repeats.forget()
        if failed:  # A wrong guess about a refusal must not last for good.
            self.learnt_contexts.clear()
            self._start_changed |= bool(self.media_from_seq)
            self.media_from_seq.clear()

    def _check_point(self, event: pb.Event) -> None:
        ended, carry = event.compaction_ended, event.compaction_ended.carry
        self._add(ended.message_id, event).compaction.CopyFrom(ended.checkpoint)
        if not self._whole:
            self.messages = [self.messages[-1], *carry.updates]
        self.checkpoint_seq, self._start_changed = event.seq, True
        self.open_compaction, self.reported, self.refused_by = "", None, ""
        self.last_input, self.auto_approve = carry.last_input, carry.auto_approve
        self.traceparent = carry.last_input.traceparent
        self.step, self.turn_owed, self.overflows = carry.step, carry.turn_owed, carry.overflows
        self.failed_answer = carry.failed_answer if carry.HasField("failed_answer") else None
        self.learnt_contexts, self.grants = dict(carry.learnt_contexts), set(carry.grants)
        self.media_from_seq.clear()
        self.media_bytes = sum(media.weights(ended.checkpoint.files))
        self.maybe_refused = False
        self.remedies = Remedies(carry.proven_remedies, carry.tried_remedies)
        self.repeats.forget()
        self.epoch = copy(carry.epoch) if carry.HasField("epoch") else None
        self.instruction_folders = list(carry.instruction_folders)

    def _add(self, message_id: str, event: pb.Event) -> pb.Message:
        self.messages.append(pb.Message(id=message_id, seq=event.seq, create_time=event.time))
        return self.messages[-1]

    def _end_answer(self, ended: pb.AnswerEnded) -> None:
        assert self.open_answer is not None
        answer = self.open_answer.assistant
        # With the provider's own tools, usage is a sum over its inner requests.
        hosted = any(part.HasField("hosted_tool") for part in ended.parts)
        if ended.usage.input_tokens and not (hosted or ended.HasField("error")):
            tokens = ended.usage.input_tokens + ended.usage.output_tokens
            if not any(part.reasoning for part in ended.parts):  # It was hidden, and is not resent.
                tokens -= ended.usage.reasoning_tokens
            self.reported = Reported(self._answer_index, answer.model, tokens)
        if ended.media_refused:
            self.media_from_seq[answer.model] = self.open_answer.seq
        self.open_answer = None
        self._start_changed |= ended.reasoning_refused or ended.media_refused
        self.refused_by = answer.model if ended.learnt_context or ended.remedy.compact else ""
        self.maybe_refused = ended.HasField("error") and not ended.history_not_at_fault
        if ended.HasField("remedy"):
            self.remedies.tried.append(ended.remedy)
        if ended.learnt_context:
            self.learnt_contexts[answer.model] = ended.learnt_context
            self.overflows += 1
        answer.parts.extend(ended.parts)
        answer.finish = ended.finish
        answer.usage.CopyFrom(ended.usage)
        for part in answer.parts:
            if part.HasField("tool"):
                part.tool.state = pb.TOOL_STATE_PENDING
                self.open_calls[part.tool.id] = part.tool
        if ended.HasField("error"):
            answer.error.CopyFrom(ended.error)
            self.failed_answer = ended
        elif ended.finish != pb.FINISH_ABANDONED:
            # Calls decide this, not the finish reason: providers say `stop` after calls too.
            self.turn_owed = bool(self.open_calls) or ended.finish == pb.FINISH_PAUSED
            self.overflows = 0
            if self.remedies.tried and ended.finish != pb.FINISH_INTERRUPTED:
                self.remedies.prove(answer.model)

    def _end_call(self, ended: pb.ToolEnded) -> None:
        call = self.open_calls.pop(ended.call_id)
        self.consents.pop(ended.call_id, None)
        self.delegated.discard(ended.call_id)
        had_effects = call.state == pb.TOOL_STATE_RUNNING
        call.state = pb.TOOL_STATE_ERROR if ended.result.error else pb.TOOL_STATE_COMPLETED
        call.result.CopyFrom(ended.result)
        if ended.result.error:
            cut = self.last_answer.assistant.finish == pb.FINISH_LENGTH
            self.repeats.failed(call, answer_was_cut=cut)
        elif had_effects:
            self.repeats.forget()
        if ended.result.files:
            self.media_bytes += sum(media.weights(ended.result.files))
        if latest := ended.instruction_folders:
            earlier = [folder for folder in self.instruction_folders if folder not in latest]
            self.instruction_folders = [*earlier, *latest][-INSTRUCTION_FOLDERS:]


def grant_of(approval: pb.Approval) -> bytes:
    subject = "" if approval.whole_tool else approval.subject
    if approval.tool == "task":  # It reads `AGENT: PROMPT`, and `always` covers any prompt.
        subject = subject.partition(": ")[0]
    return hashlib.sha256(f"{approval.tool}\0{subject}".encode()).digest()[:16]


def is_marker(message: pb.Message) -> bool:
    return message.HasField("model_switched") or message.HasField("agent_switched")


def is_spoken(message: pb.Message) -> bool:
    """Whether some model would see the message. Reasoning that was cut short is not enough."""
    if not message.HasField("assistant"):
        return not is_marker(message)
    parts, whole = message.assistant.parts, not message.assistant.HasField("error")
    return any(
        p.HasField("tool") or p.text.strip() or (whole and (p.hosted_tool or p.reasoning.strip()))
        for p in parts
    )
