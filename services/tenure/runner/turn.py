"""One model request, and the event that it ends in."""

import time

from opentelemetry import trace
from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.core.compaction.budget import MAX_OVERFLOWS, learn_context
from tenure.core.ids import new_id
from tenure.core.plan import Ask
from tenure.llm import spans
from tenure.llm.draft import Draft
from tenure.llm.errors import ModelError, Overflow, retry_delay_s
from tenure.llm.providers import Providers
from tenure.runner.agent import Setup
from tenure.runner.hub import Hub, LiveAnswer, birth_of


class Turn:
    def __init__(self, hub: Hub, session: pb.Session, setup: Setup, ask: Ask) -> None:
        self.id = new_id("msg")
        self.setup = setup
        self._hub, self._session_id, self._ask = hub, session.id, ask
        self._draft = Draft(lambda: hub.answer_grew(self._session_id, self._live))
        self._live = LiveAnswer(
            birth_of(session), self.id, -1, self._draft.text.utf8, self._draft.reasoning.utf8
        )
        self._span: trace.Span = trace.INVALID_SPAN
        self.started = pb.Event(
            turn_started=pb.TurnStarted(
                message_id=self.id,
                model=setup.model.name,
                step=ask.step,
                attempt=ask.attempt,
                setup_hash=setup.hash,
            )
        )

    async def stream(self, providers: Providers, body: bytes, parent: Context) -> None:
        self._span = spans.start_chat(parent, self._session_id, self.setup.model)
        self._live.seq = self.started.seq
        self._hub.begin_answer(self._session_id, self._live)
        await providers.stream(self.setup.model, self._session_id, body, self._draft)

    def finished(self) -> pb.Event:
        draft = self._draft
        # Some servers call tools that they were not offered.
        calls = [] if self._ask.wrap_up else draft.call_parts()
        finish = draft.finish
        if finish in (pb.FINISH_STOP, pb.FINISH_TOOL_CALLS):
            finish = pb.FINISH_TOOL_CALLS if calls else pb.FINISH_STOP
        return self._ended(finish, [*draft.prose_parts(), *calls])

    def failed(self, error: ModelError) -> pb.Event:
        model, attempt = self.setup.model, self._ask.attempt
        ended = self._ended(pb.FINISH_ERROR, self._draft.prose_parts())
        ended.answer_ended.error.CopyFrom(error.failure(model, pb.ERROR_REASON_MODEL_ERROR))
        if error.transient and attempt < model.provider.max_attempts:
            self._retry(ended, retry_delay_s(error, attempt))
        return ended

    def overflowed(self, error: Overflow, tokens: int, earlier_overflows: int) -> pb.Event:
        """The request, of about `tokens`, is made again after a compaction."""
        ended = self.failed(error)
        if earlier_overflows < MAX_OVERFLOWS:
            learnt = learn_context(self.setup.budget, error.stated_window, tokens)
            ended.answer_ended.learnt_context = learnt
            self._retry(ended, 0)
        return ended

    def _retry(self, ended: pb.Event, delay_s: float) -> None:
        retry = ended.answer_ended.retry
        retry.attempt = self._ask.attempt + 1
        retry.next_time.FromMilliseconds(int((time.time() + delay_s) * 1000))

    def stopped(self, *, interrupted: bool) -> pb.Event:
        if interrupted:
            return self._ended(pb.FINISH_INTERRUPTED, self._draft.prose_parts())
        return self._ended(pb.FINISH_ABANDONED, [])

    def close(self) -> None:
        self._hub.end_answer(self._session_id, self._live)

    def _ended(self, finish: pb.Finish.ValueType, parts: list[pb.Part]) -> pb.Event:
        usage = self._draft.usage
        spans.end_chat(self._span, finish, usage)
        return pb.Event(
            answer_ended=pb.AnswerEnded(message_id=self.id, parts=parts, finish=finish, usage=usage)
        )
