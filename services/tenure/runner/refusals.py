"""What a session does after a request has failed: which change to try, and after how long."""

from collections import defaultdict
from copy import copy

from tenure import v1 as pb
from tenure.core.compaction.budget import MAX_OVERFLOWS, learn_context
from tenure.core.compaction.meter import Meter
from tenure.core.history import History
from tenure.llm.diagnosis import Change, diagnose
from tenure.llm.errors import Declined, EmptyAnswer, ModelError, Overflow, Rejected, retry_delay_s
from tenure.llm.request import RequestBuilder, with_remedies
from tenure.llm.tokens import count_tokens
from tenure.runner.agent import Setup
from tenure.runner.tools.offer import BUILT_IN

# With less than this since the last checkpoint, a compaction is not worth a guess.
WORTH_COMPACTING_BYTES = 4096
# A 500 may name a cause and still pass by itself. A change made for it would then last for nothing.
ATTEMPTS_BEFORE_A_CHANGE = 3
WAY_OUT = "if it is the history that is refused, `tenure compact` takes that out"


class FailedRequest:
    """Holds the history as the request had it, so that `ending` can run in a thread."""

    def __init__(self, error: ModelError, setup: Setup, history: History, attempt: int) -> None:
        self._error, self._setup, self._attempt = error, setup, attempt
        self._history = copy(history)
        self._history.messages = list(history.messages)
        self._model = setup.model

    def ending(self) -> tuple[pb.AnswerEnded, float | None]:
        """What to record of the failure, and the seconds until the next attempt, if any."""
        error, history, name = self._error, self._history, self._model.name
        ended = pb.AnswerEnded(error=error.failure(self._model, pb.ERROR_REASON_MODEL_ERROR))
        ended.history_not_at_fault = not (
            isinstance(error, Declined | EmptyAnswer | Overflow) or type(error) is Rejected
        )
        tried = history.remedies.tried_on(name)
        # Attempts that changed the request do not use up the patience for an outage.
        attempt = max(self._attempt - len(tried) - history.overflows, 1)
        max_attempts = self._model.provider.max_attempts
        may_pass = error.transient and attempt < min(ATTEMPTS_BEFORE_A_CHANGE, max_attempts)
        if not may_pass and (change := self._diagnose(tried)):
            ended.remedy.CopyFrom(change.remedy)
            ended.media_refused = change.drops_media
            ended.reasoning_refused = change.drops_signatures
            ended.error.message += f"; trying again {change.remedy.description}"
            return ended, 0
        if isinstance(error, Overflow) and history.overflows < MAX_OVERFLOWS:
            budget = self._setup.counted_budget()
            refused_tokens = Meter(count_tokens).estimate(history, name, budget)
            ended.learnt_context = learn_context(budget, error.stated_window, refused_tokens)
            return ended, 0  # A compaction comes first.
        if error.transient and attempt < max_attempts:
            return ended, retry_delay_s(error, attempt)
        if not ended.history_not_at_fault:
            ended.error.message += f"; {WAY_OUT}"
        return ended, None

    def _diagnose(self, tried: list[pb.Remedy]) -> Change | None:
        messages = self._history.messages
        said = (m for m in messages if not (m.HasField("compaction") or m.assistant.error.message))
        return diagnose(
            self._error,
            self._model.name,
            self._setup.request,
            tried,
            self._hash_with,
            optional_tools={tool.name for tool in self._setup.usual.tools} - BUILT_IN.keys(),
            may_compact=sum(message.ByteSize() for message in said) > WORTH_COMPACTING_BYTES,
        )

    def _hash_with(self, change: Change) -> bytes:
        """Of the request with that change. Files are left empty: only whether they go matters."""
        history, name, now = self._history, self._model.name, self._history.last_answer.seq
        remedies = history.remedies.with_tried(change.remedy).in_force(name)
        builder = RequestBuilder(
            name,
            with_remedies(self._setup.usual, self._model, remedies),
            session_id="",
            signed_from_seq=now if change.drops_signatures else history.signed_from_seq,
            media_from_seq=now if change.drops_media else history.media_from_seq.get(name, 0),
        )
        builder.body(history.messages, len(history.messages), defaultdict(bytes))
        return builder.hash()
