"""One model request: how it is set up, and the event that it ends in."""

import hashlib
import time
from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.core.ids import new_id
from tenure.core.plan import Ask
from tenure.core.text import one_line, well_formed
from tenure.hosting.models import Model
from tenure.llm.draft import Draft
from tenure.llm.errors import ModelError, retry_delay_s
from tenure.llm.providers import Providers
from tenure.llm.request import RequestBuilder
from tenure.runner import spans
from tenure.runner.hub import Hub, LiveAnswer, birth_of

ERROR_WIDTH = 400


class Setup:
    """What the requests of an execution share until the model or the tools change."""

    def __init__(
        self, model: Model, system_prompt: str, tools: Sequence[pb.ToolDefinition]
    ) -> None:
        setup = pb.RequestSetup(
            protocol=model.provider.protocol,
            model_id=model.id,
            system_prompt=system_prompt,
            tools=tools,
            max_output_tokens=model.limits.output or 0,
            max_output_field=model.provider.max_output_field,
        )
        self.model = model
        self.content = setup.SerializeToString()
        self.hash = hashlib.sha256(self.content).digest()
        self.requests = RequestBuilder(model.name, setup)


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
        cause = str(error).replace(model.key, "[key]") if model.key else str(error)
        message = f"{model.name}: {one_line(well_formed(cause), ERROR_WIDTH)}"
        retry = None
        if error.transient and attempt < model.provider.max_attempts:
            retry = pb.Retry(attempt=attempt + 1)
            due = time.time() + retry_delay_s(error, attempt)
            retry.next_time.FromMilliseconds(int(due * 1000))
        failure = pb.Failure(reason=pb.ERROR_REASON_MODEL_ERROR, message=message)
        return self._ended(pb.FINISH_ERROR, self._draft.prose_parts(), failure, retry)

    def stopped(self, *, interrupted: bool) -> pb.Event:
        if interrupted:
            return self._ended(pb.FINISH_INTERRUPTED, self._draft.prose_parts())
        return self._ended(pb.FINISH_ABANDONED, [])

    def close(self) -> None:
        self._hub.end_answer(self._session_id, self._live)

    def _ended(
        self,
        finish: pb.Finish.ValueType,
        parts: list[pb.Part],
        error: pb.Failure | None = None,
        retry: pb.Retry | None = None,
    ) -> pb.Event:
        ended = pb.AnswerEnded(
            message_id=self.id,
            parts=parts,
            finish=finish,
            usage=self._draft.usage,
            error=error,
            retry=retry,
        )
        spans.end_chat(self._span, ended)
        return pb.Event(answer_ended=ended)
