"""One model request, and how it ends."""

import asyncio
import time

from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.core.history import History
from tenure.core.ids import new_id
from tenure.core.plan import Ask
from tenure.core.summary import birth_of
from tenure.llm.draft import Draft
from tenure.llm.errors import ModelError
from tenure.llm.providers import Providers
from tenure.llm.spans import ChatSpan
from tenure.runner.agent import Setup
from tenure.runner.hub import Hub, LiveAnswer
from tenure.runner.refusals import FailedRequest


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
        self._ended = pb.AnswerEnded(message_id=self.id)
        self.started = pb.Event(
            turn_started=pb.TurnStarted(
                message_id=self.id,
                model=setup.model.name,
                step=ask.step,
                attempt=ask.attempt,
                setup_hash=setup.hash,
            )
        )

    async def stream(
        self, providers: Providers, body: bytes, body_hash: bytes, parent: Context
    ) -> None:
        setup, draft = self._setup, self._draft
        self._ended.request_hash = body_hash
        self._span = ChatSpan(parent, self._session_id, setup.model, self._ask.texts)
        self._live.seq = self.started.seq
        self._hub.begin_answer(self._session_id, self._live)
        with_calls = not self._ask.wrap_up  # Some servers call tools that they were not offered.
        try:
            await providers.stream(
                setup.model, setup.request.protocol, self._session_id, body, draft
            )
            draft.judge(with_calls=with_calls)
        except ModelError as error:
            await self._fail(error)
        else:
            self._ended.finish = draft.finish
            self._ended.parts.extend(draft.parts(with_calls=with_calls))

    def ending(self, stream: asyncio.Task[None], *, interrupted: bool) -> pb.AnswerEnded:
        ended = self._ended
        ended.usage.CopyFrom(self._draft.usage)
        try:
            stream.result()
        except asyncio.CancelledError:
            ended.finish = pb.FINISH_INTERRUPTED if interrupted else pb.FINISH_ABANDONED
            ended.parts.extend(self._draft.parts(with_calls=False) if interrupted else ())
        if self._span:
            self._span.end(ended.finish, ended.usage, ended.parts)
        return ended

    def close(self) -> None:
        self._hub.end_answer(self._session_id, self._live)

    async def _fail(self, error: ModelError) -> None:
        failed = FailedRequest(error, self._setup, self._history, self._ask.attempt)
        ending, delay_s = await asyncio.to_thread(failed.ending)  # It may go through the history.
        ended, finish = self._ended, self._draft.finish
        ended.MergeFrom(ending)
        explains_itself = finish in (pb.FINISH_LENGTH, pb.FINISH_CONTENT_FILTER)
        ended.finish = finish if explains_itself else pb.FINISH_ERROR
        ended.parts.extend(self._draft.parts(with_calls=False))
        if delay_s is not None:
            ended.retry.attempt = self._ask.attempt + 1
            ended.retry.next_time.FromMilliseconds(int((time.time() + delay_s) * 1000))
