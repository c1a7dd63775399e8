"""Has a model summarize a conversation, in as many passes as its window needs."""

import asyncio
from collections.abc import Sequence
from functools import partial

from opentelemetry import context as otel_context

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.compaction.prompt import (
    Passes,
    WindowTooSmall,
    is_apology,
    is_shaped,
    summary_prompt,
)
from tenure.core.compaction.serialize import SEPARATOR
from tenure.core.remedies import Remedies
from tenure.core.usage import add_usage
from tenure.hosting.models import Model
from tenure.llm.diagnosis import Change, diagnose
from tenure.llm.draft import Draft
from tenure.llm.errors import Declined, EmptyAnswer, ModelError, Overflow, Rejected, retrying
from tenure.llm.providers import Providers
from tenure.llm.request import RequestBuilder, setup_for, with_remedies
from tenure.llm.spans import ChatSpan
from tenure.llm.tokens import count_tokens

# Our count is not the provider's, so a request keeps this far from the limit.
SAFE_SHARE = 0.9
# A refusal that nothing explains may be of the request's size, or of some text in it. Halving the
# request this often gets past the first, and close to the second.
HALVINGS = 5


class Summarizer:
    def __init__(
        self,
        providers: Providers,
        model: Model,
        job: pb.CompactionJob,
        remedies: Sequence[pb.Remedy] = (),
    ) -> None:
        """`remedies` are those that the session's turns need. It learns any others for itself."""
        self._providers, self.model, self._job = providers, model, job
        self._remedies = Remedies(remedies)
        self._output_tokens = job.budget.summary_output + job.budget.summary_thinking
        self.usage = pb.Usage()

    async def summarize(self, conversation: list[str], prior: str, *, insist: bool = False) -> str:
        """Raises `ModelError`. With `insist`, what the provider refuses to read is left out."""
        passes = Passes(conversation, count_tokens)
        request_tokens = int((self._job.budget.context - self._output_tokens) * SAFE_SHARE)
        first = True
        refusals: list[ModelError] = []
        while passes and len(refusals) <= HALVINGS:
            try:
                part, prior = await asyncio.to_thread(passes.take, prior, request_tokens)
                # A first failure costs nothing. A later one would lose the passes before it.
                prior = await self._fold(
                    part, prior, 1 if first else self.model.provider.max_attempts
                )
                first = False
            except (Overflow, Rejected, Declined, EmptyAnswer) as error:
                if error.transient or isinstance(error, EmptyAnswer):
                    if not insist:
                        raise
                    # Some text makes a server crash or fall silent. Or it does so for any request.
                    await self._probe("")
                refusals += [] if isinstance(error, Overflow) else [error]
                passes.put_back(part + SEPARATOR)
                refused_tokens = min(request_tokens, count_tokens(summary_prompt(part, prior)))
                share = 2 / 3 if isinstance(error, Overflow) else 1 / 2
                request_tokens = int(refused_tokens * share)
                if isinstance(error, Overflow):
                    self._output_tokens = min(self._output_tokens, request_tokens // 4)
            except WindowTooSmall:
                if not refusals:
                    raise ModelError("the window is too small for a summary's request") from None
                break
        if not passes:
            return prior
        if not insist:
            raise ModelError(f"`tenure compact` leaves out what is refused here; {refusals[-1]}")
        return await self._without_the_rest(prior)

    async def refused_among(self, texts: Sequence[str]) -> set[str]:
        """Those that the provider refuses to read, found by halving. Raises `ModelError`."""
        if not (texts and await self._refuses(SEPARATOR.join(texts))):
            return set()
        if len(texts) == 1:  # It is asked again, so that one stray answer loses nothing.
            return set(texts) if await self._refuses(texts[0]) else set()
        half = len(texts) // 2
        return await self.refused_among(texts[:half]) | await self.refused_among(texts[half:])

    async def _without_the_rest(self, prior: str) -> str:
        """The provider must take some request. Otherwise the history is not what it refuses, and
        nothing is to be given up."""
        if prior and not await self._refuses(prior):
            return prior + SEPARATOR + notes.REFUSED_PART
        await self._probe("")
        return notes.REFUSED_PART

    async def _refuses(self, text: str) -> bool:
        try:
            await self._probe(text)
        except (Rejected, Declined, EmptyAnswer) as error:
            if error.transient:  # An outage says nothing about the text.
                raise
            return True
        return False

    async def _probe(self, prior: str) -> None:
        """Raise unless the provider answers a request that has none of the conversation."""
        draft = await self._ask(summary_prompt(notes.REFUSED_PART, prior))
        if not draft.text.whole().strip():
            raise EmptyAnswer("the summary was blank")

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
            raise EmptyAnswer("the summary was blank")
        if is_apology(summary):
            raise Declined(f"the model would not summarize: {summary}")
        return summary

    async def _ask(self, prompt: str) -> Draft:
        """Try other forms of a request that is refused, as a turn would."""
        name, remedies = self.model.name, self._remedies

        def body_with(change: Change) -> bytes:
            return self._request(prompt, remedies.with_tried(change.remedy).in_force(name))[1]

        while True:
            setup, body = self._request(prompt, remedies.in_force(name))
            try:
                draft = await self._send(prompt, setup, body)
            except Rejected as error:
                change = await asyncio.to_thread(
                    diagnose, error, name, setup, remedies.tried, body_with
                )
                if change is None:
                    remedies.tried.clear()
                    raise
                remedies.tried.append(change.remedy)
            else:
                remedies.prove(name)
                return draft

    def _request(self, prompt: str, remedies: Sequence[pb.Remedy]) -> tuple[pb.RequestSetup, bytes]:
        usual = setup_for(self.model, self._output_tokens)
        # A summary needs little thought, and a session may be waiting for it.
        usual.reasoning_effort = "low" if self.model.thinks else usual.reasoning_effort
        setup = with_remedies(usual, self.model, remedies)
        builder = RequestBuilder(self.model.name, setup, self._job.session_id)
        return setup, builder.body([pb.Message(user=pb.UserMessage(text=prompt))], 1)

    async def _send(self, prompt: str, setup: pb.RequestSetup, body: bytes) -> Draft:
        model, session_id = self.model, self._job.session_id
        draft, span = Draft(), ChatSpan(otel_context.get_current(), session_id, model, [prompt])
        finish = pb.FINISH_ERROR
        try:
            await self._providers.stream(model, setup.protocol, session_id, body, draft)
            finish = draft.finish
            draft.check_not_declined()
            return draft
        finally:
            span.end(finish, draft.usage, draft.parts(with_calls=False))
            add_usage(self.usage, draft.usage)
