"""Has a model summarize a conversation, in as many passes as its window needs."""

import asyncio
from functools import partial

from opentelemetry import context as otel_context

from tenure import v1 as pb
from tenure.core.compaction.prompt import Passes, WindowTooSmall, is_shaped, summary_prompt
from tenure.core.compaction.serialize import SEPARATOR
from tenure.core.usage import add_usage
from tenure.hosting.models import Model
from tenure.llm.draft import Draft
from tenure.llm.errors import ModelError, Overflow, retrying
from tenure.llm.providers import Providers
from tenure.llm.request import RequestBuilder, setup_for
from tenure.llm.spans import ChatSpan
from tenure.llm.tokens import count_tokens

# Our count is not the provider's, so a request keeps this far from the limit.
SAFE_SHARE = 0.9


class Summarizer:
    def __init__(self, providers: Providers, model: Model, job: pb.CompactionJob) -> None:
        self._providers, self.model, self._job = providers, model, job
        self._output_tokens = job.budget.summary_output
        self.usage = pb.Usage()

    async def summarize(self, conversation: list[str], prior: str) -> str:
        """Raises `ModelError`."""
        budget, passes = self._job.budget, Passes(conversation, count_tokens)
        request_tokens = int((budget.context - budget.summary_output) * SAFE_SHARE)
        first = True
        while passes:
            try:
                part, prior = await asyncio.to_thread(passes.take, prior, request_tokens)
                # A first failure costs nothing. A later one would lose the passes before it.
                prior = await self._fold(
                    part, prior, 1 if first else self.model.provider.max_attempts
                )
                first = False
            except Overflow:
                passes.put_back(part + SEPARATOR)
                refused_tokens = count_tokens(summary_prompt(part, prior))
                request_tokens = min(request_tokens, refused_tokens) * 2 // 3
                self._output_tokens = min(self._output_tokens, request_tokens // 4)
            except WindowTooSmall:
                raise ModelError("the window is too small for a summary's request") from None
        return prior

    async def _fold(self, part: str, prior: str, attempts: int) -> str:
        summary = ""
        for again in (False, True):
            draft = await retrying(
                partial(self._ask, summary_prompt(part, prior, again=again)), attempts
            )
            summary = draft.text.whole().strip() or summary
            if draft.finish != pb.FINISH_LENGTH and (is_shaped(summary) or not summary):
                break
        if not summary:
            raise ModelError("the summary was blank")
        return summary

    async def _ask(self, prompt: str) -> Draft:
        model, session_id = self.model, self._job.session_id
        setup = setup_for(model, self._output_tokens)
        setup.ClearField("reasoning_effort")  # The little room that a summary has is for its text.
        builder = RequestBuilder(model.name, setup, session_id)
        body = builder.body([pb.Message(user=pb.UserMessage(text=prompt))], 1)
        draft, span = Draft(), ChatSpan(otel_context.get_current(), session_id, model, [prompt])
        finish = pb.FINISH_ERROR
        try:
            await self._providers.stream(model, session_id, body, draft)
            finish = draft.finish
            return draft
        finally:
            span.end(finish, draft.usage, draft.parts(with_calls=False))
            add_usage(self.usage, draft.usage)
