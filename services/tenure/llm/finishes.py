"""What it means that an answer ended as it did. Servers have many words for each way."""

from functools import lru_cache

from tenure import v1 as pb
from tenure.llm.errors import ModelError, Overflow, words

OUT_OF_WINDOW = words(r"context_window")
BROKEN = words(
    r"error(?!_toxic)|malformed|unexpected|abort|cancel|timeout|deadline|insufficient"
    r"|missing|too_many|repetition|^other$"
)
FINISHES = [
    (words(r"length|max_\w*tokens|max_messages|incomplete|continuation"), pb.FINISH_LENGTH),
    (
        words(
            r"filter|refusal|schema_enforcement|safety|recitation|blocklist|prohibited|sensitive"
            r"|guardrail|toxic|^(spii|language|escalation)$"
        ),
        pb.FINISH_CONTENT_FILTER,
    ),
    (words(r"^pause_turn$"), pb.FINISH_PAUSED),
    (words(r"^(tool_calls|tool_use|function_call)$"), pb.FINISH_TOOL_CALLS),
]
BEST_FIRST = [
    pb.FINISH_UNSPECIFIED,
    pb.FINISH_STOP,
    pb.FINISH_TOOL_CALLS,
    pb.FINISH_PAUSED,
    pb.FINISH_LENGTH,
    pb.FINISH_CONTENT_FILTER,
]


@lru_cache(64)
def finish_of(reason: str) -> pb.Finish.ValueType:
    """Raises `ModelError` for a reason which says that the answer is no good."""
    if OUT_OF_WINDOW.search(reason):
        raise Overflow(f"the answer ended with {reason}")
    if BROKEN.search(reason):
        raise ModelError(f"the answer ended with {reason}", transient=True)
    return next((finish for pattern, finish in FINISHES if pattern.search(reason)), pb.FINISH_STOP)
