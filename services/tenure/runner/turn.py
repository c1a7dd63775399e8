"""One model request, and how it ends."""

import asyncio
import time

from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.core.compaction.budget import MAX_OVERFLOWS, learn_context
from tenure.core.compaction.meter import Meter
from tenure.core.files import TEXT, files_in
from tenure.core.history import History
from tenure.core.ids import new_id
from tenure.core.plan import Ask
from tenure.core.summary import birth_of
from tenure.llm.draft import Draft
from tenure.llm.errors import ModelError, Overflow, ReasoningRefused, Rejected, retry_delay_s
from tenure.llm.providers import Providers
from tenure.llm.spans import ChatSpan
from tenure.llm.tokens import count_tokens
from tenure.runner.agent import Setup
from tenure.runner.hub import Hub, LiveAnswer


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
        self._span: ChatSpan | None = None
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
        self._span = ChatSpan(parent, self._session_id, self._setup.model, self._ask.texts)
        self._live.seq = self.started.seq
        self._hub.begin_answer(self._session_id, self._live)
        await providers.stream(self._setup.model, self._session_id, body, self._draft)

    def ending(self, stream: asyncio.Task[None], *, interrupted: bool) -> pb.AnswerEnded:
        draft = self._draft
        ended = pb.AnswerEnded(message_id=self.id, usage=draft.usage)
        try:
            stream.result()
            self._finish(ended)
        except ModelError as error:
            self._fail(ended, error)
        except asyncio.CancelledError:
            ended.finish = pb.FINISH_INTERRUPTED if interrupted else pb.FINISH_ABANDONED
            ended.parts.extend(draft.parts(with_calls=False) if interrupted else ())
        if self._span:
            self._span.end(ended.finish, ended.usage, ended.parts)
        return ended

    def close(self) -> None:
        self._hub.end_answer(self._session_id, self._live)

    def _finish(self, ended: pb.AnswerEnded) -> None:
        # Some servers call tools that they were not offered.
        ended.parts.extend(self._draft.parts(with_calls=not self._ask.wrap_up))
        ended.finish = self._draft.finish
        if ended.finish == pb.FINISH_STOP and any(part.HasField("tool") for part in ended.parts):
            ended.finish = pb.FINISH_TOOL_CALLS
        elif ended.finish == pb.FINISH_PAUSED and self._ask.wrap_up:
            ended.finish = pb.FINISH_STOP

    def _fail(self, ended: pb.AnswerEnded, error: ModelError) -> None:
        model, attempt = self._setup.model, self._ask.attempt
        ended.finish = pb.FINISH_ERROR
        ended.parts.extend(self._draft.parts(with_calls=False))
        ended.error.CopyFrom(error.failure(model, pb.ERROR_REASON_MODEL_ERROR))
        if isinstance(error, Overflow) and self._history.overflows < MAX_OVERFLOWS:
            budget = self._setup.counted_budget()
            refused_tokens = Meter(count_tokens).estimate(self._history, model.name, budget)
            ended.learnt_context = learn_context(budget, error.stated_window, refused_tokens)
            delay_s = 0.0  # A compaction comes first.
        elif isinstance(error, ReasoningRefused) and self._sent_signatures():
            ended.reasoning_refused, delay_s = True, 0.0
        elif isinstance(error, Rejected) and self._sent_media():
            ended.media_refused, delay_s = True, 0.0
        elif error.transient and attempt < model.provider.max_attempts:
            delay_s = retry_delay_s(error, attempt)
        else:
            return
        ended.retry.attempt = attempt + 1
        ended.retry.next_time.FromMilliseconds(int((time.time() + delay_s) * 1000))

    def _sent_signatures(self) -> bool:
        history = self._history
        signed = (m.assistant for m in history.messages if m.seq >= history.signed_from_seq)
        return any(part.provider_metadata for answer in signed for part in answer.parts)

    def _sent_media(self) -> bool:
        first_seq = self._history.media_from_seq.get(self._setup.model.name, 0)
        shown = (message for message in self._history.messages if message.seq >= first_seq)
        return any(file.mime_type != TEXT for message in shown for file in files_in(message))
