"""One model request, and how it ends."""

import asyncio
import time

from opentelemetry import trace
from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.core.compaction.budget import MAX_OVERFLOWS, learn_context
from tenure.core.compaction.meter import Meter
from tenure.core.history import History
from tenure.core.ids import new_id
from tenure.core.plan import Ask
from tenure.llm import spans
from tenure.llm.draft import Draft
from tenure.llm.errors import ModelError, Overflow, retry_delay_s
from tenure.llm.providers import Providers
from tenure.llm.tokens import count_tokens
from tenure.runner.agent import Setup
from tenure.runner.hub import Hub, LiveAnswer, birth_of


class Turn:
    def __init__(
        self, hub: Hub, session: pb.Session, history: History, setup: Setup, ask: Ask
    ) -> None:
        self.id = new_id("msg")
        self._hub, self._session_id, self._history = hub, session.id, history
        self._setup, self._ask = setup, ask
        draft = self._draft = Draft(lambda: hub.answer_grew(self._session_id, self._live))
        self._live = LiveAnswer(
            birth_of(session), self.id, -1, draft.text.utf8, draft.reasoning.utf8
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
        self._span = spans.start_chat(parent, self._session_id, self._setup.model)
        self._live.seq = self.started.seq
        self._hub.begin_answer(self._session_id, self._live)
        await providers.stream(self._setup.model, self._session_id, body, self._draft)

    def ending(self, stream: asyncio.Task[None], *, interrupted: bool) -> pb.AnswerEnded:
        draft = self._draft
        ended = pb.AnswerEnded(message_id=self.id, usage=draft.usage, parts=draft.prose_parts())
        try:
            stream.result()
            self._finish(ended)
        except ModelError as error:
            self._fail(ended, error)
        except asyncio.CancelledError:
            ended.finish = pb.FINISH_INTERRUPTED if interrupted else pb.FINISH_ABANDONED
            if not interrupted:
                ended.ClearField("parts")
        spans.end_chat(self._span, ended.finish, ended.usage)
        return ended

    def close(self) -> None:
        self._hub.end_answer(self._session_id, self._live)

    def _finish(self, ended: pb.AnswerEnded) -> None:
        # Some servers call tools that they were not offered.
        calls = [] if self._ask.wrap_up else self._draft.call_parts()
        ended.parts.extend(calls)
        ended.finish = self._draft.finish
        if ended.finish in (pb.FINISH_STOP, pb.FINISH_TOOL_CALLS):
            ended.finish = pb.FINISH_TOOL_CALLS if calls else pb.FINISH_STOP

    def _fail(self, ended: pb.AnswerEnded, error: ModelError) -> None:
        model, attempt = self._setup.model, self._ask.attempt
        ended.finish = pb.FINISH_ERROR
        ended.error.CopyFrom(error.failure(model, pb.ERROR_REASON_MODEL_ERROR))
        if isinstance(error, Overflow) and self._history.overflows < MAX_OVERFLOWS:
            budget = self._setup.counted_budget()
            refused_tokens = Meter(count_tokens).estimate(self._history, model.name, budget)
            ended.learnt_context = learn_context(budget, error.stated_window, refused_tokens)
            delay_s = 0.0  # A compaction comes first.
        elif error.transient and attempt < model.provider.max_attempts:
            delay_s = retry_delay_s(error, attempt)
        else:
            return
        ended.retry.attempt = attempt + 1
        ended.retry.next_time.FromMilliseconds(int((time.time() + delay_s) * 1000))
