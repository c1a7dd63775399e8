"""The large fold of a log: its messages, its inbox, and whatever is open in the current turn."""

from collections.abc import Iterable
from dataclasses import dataclass

from tenure import v1 as pb
from tenure.core.summary import STOPPED


@dataclass
class Consent:
    """What a person was asked about a call, and what they answered, if they have."""

    subject: str
    answer: pb.ApprovalAnswered | None = None


class History:
    """A fold may begin at any event that begins a message, given the inbox at that point.

    Answers and tool results only fill in messages that exist, and touch nothing that a client's
    events touch. So an execution may apply them before it knows their place in the log.
    """

    def __init__(self, inbox: Iterable[pb.Input] = ()) -> None:
        self.messages: list[pb.Message] = []
        self.inbox = {waiting.id: waiting for waiting in inbox}
        self.last_input = pb.Input()
        self.auto_approve = False
        self.step = 0
        self.setup_hash = b""
        self.turn_owed = False
        self.open_answer: pb.Message | None = None
        self.open_calls: dict[str, pb.ToolCall] = {}
        self.consents: dict[str, Consent] = {}
        self.failed_answer: pb.AnswerEnded | None = None

    @property
    def in_turn(self) -> bool:
        return self.open_answer is not None or bool(self.open_calls)

    def waiting(self, delivery: pb.Delivery.ValueType) -> list[pb.Input]:
        return [waiting for waiting in self.inbox.values() if waiting.delivery == delivery]

    def apply(self, event: pb.Event) -> None:
        match event.WhichOneof("body"):
            case "turn_started":
                turn = event.turn_started
                self.open_answer = self._add(turn.message_id, event)
                self.open_answer.assistant.model = turn.model
                self.step, self.setup_hash = turn.step, turn.setup_hash
                self.turn_owed, self.failed_answer = True, None
            case "answer_ended":
                self._end_answer(event.answer_ended)
            case "tool_started":
                self.open_calls[event.tool_started.call_id].state = pb.TOOL_STATE_RUNNING
            case "tool_ended":
                self._end_call(event.tool_ended)
            case "input_admitted":
                self.inbox[event.input_admitted.input.id] = event.input_admitted.input
            case "input_promoted":
                self.last_input = self.inbox.pop(event.input_promoted.input_id)
                self._add(self.last_input.id, event).user.text = self.last_input.text
                self.auto_approve |= self.last_input.auto_approve
                self.step, self.turn_owed = 0, True
            case "approval_requested":
                approval = event.approval_requested.approval
                self.consents[approval.id] = Consent(approval.subject)
            case "approval_answered":
                self.consents[event.approval_answered.approval_id].answer = event.approval_answered
            case "synthetic_added":
                added = event.synthetic_added
                self._add(added.message_id, event).synthetic.text = added.text
            case "model_switched":
                switch = event.model_switched
                self._add(switch.message_id, event).model_switched.model = switch.model
            case "status_changed" if event.status_changed.status in STOPPED:
                self.step, self.turn_owed, self.failed_answer = 0, False, None
                self.auto_approve = False

    def _add(self, message_id: str, event: pb.Event) -> pb.Message:
        self.messages.append(pb.Message(id=message_id, seq=event.seq, create_time=event.time))
        return self.messages[-1]

    def _end_answer(self, ended: pb.AnswerEnded) -> None:
        assert self.open_answer is not None
        answer, self.open_answer = self.open_answer.assistant, None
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
            self.turn_owed = bool(self.open_calls)

    def _end_call(self, ended: pb.ToolEnded) -> None:
        call = self.open_calls.pop(ended.call_id)
        self.consents.pop(ended.call_id, None)
        call.state = pb.TOOL_STATE_ERROR if ended.result.error else pb.TOOL_STATE_COMPLETED
        call.result.CopyFrom(ended.result)


def is_spoken(message: pb.Message) -> bool:
    """Whether a model sees the message. Reasoning alone is not an answer that it could be shown."""
    if message.HasField("assistant"):
        return any(part.text.strip() or part.HasField("tool") for part in message.assistant.parts)
    return not message.HasField("model_switched")
