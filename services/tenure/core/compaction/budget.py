"""How a window is shared out, and what its fullness calls for."""

from dataclasses import dataclass
from enum import Enum, auto

from tenure import v1 as pb

DEFAULT_BUFFER = 20_000
DEFAULT_KEEP = 8_000
SUMMARY_OUTPUT = 4_096
SUMMARY_THINKING = 28_000
PREPARE_SHARE = 0.75
MAX_OVERFLOWS = 3
SMALL_WINDOW = 8_192
LARGE_WINDOW = 64_000


@dataclass(frozen=True)
class Settings:
    """Sizes that are not set take defaults, which shrink with the window."""

    auto: bool = True
    background: bool = True
    buffer: int | None = None
    keep_tokens: int | None = None


def share_out(
    context: int, output: int, settings: Settings, overhead: int = 0, dearer_from: int = 0
) -> pb.Budget:
    """`context` and `output` are the model's limits, and `dearer_from` is the size at which its
    price goes up. Each is 0 where it is unknown."""
    if context <= 0:
        return pb.Budget(overhead=overhead)
    reserve = min(output, context // 4)
    buffer = min(DEFAULT_BUFFER, context // 4) if settings.buffer is None else settings.buffer
    keep = min(DEFAULT_KEEP, context // 8) if settings.keep_tokens is None else settings.keep_tokens
    summary_output = min(output or SUMMARY_OUTPUT, SUMMARY_OUTPUT, context // 8)
    threshold = context - max(reserve, buffer)
    # Models with large windows all think, and within the output limit.
    thinking = min(SUMMARY_THINKING, context // 8) if context >= LARGE_WINDOW else 0
    return pb.Budget(
        context=context,
        threshold=min(threshold, dearer_from - min(buffer, dearer_from // 4) or threshold),
        ceiling=max(threshold, context - (reserve or summary_output)),
        keep=keep,
        summary_output=summary_output,
        summary_thinking=min(thinking, output - summary_output) if output else thinking,
        overhead=overhead,
        auto=settings.auto,
        background=settings.background,
    )


def answer_tokens(budget: pb.Budget, output: int) -> int:
    """The output limit to send. Servers refuse one that does not fit beside the request."""
    return min(output, budget.context - budget.ceiling) if budget.context else output


class Pressure(Enum):
    LOW = auto()
    RISING = auto()  # Time to prepare a summary.
    DUE = auto()  # Past the threshold, though a turn still fits.
    FULL = auto()


def pressure(budget: pb.Budget, tokens: int) -> Pressure:
    if not budget.auto or tokens <= budget.threshold * PREPARE_SHARE:
        return Pressure.LOW
    if tokens <= budget.threshold:
        return Pressure.RISING if budget.background else Pressure.LOW
    return Pressure.DUE if tokens <= budget.ceiling else Pressure.FULL


def learn_context(budget: pb.Budget, stated: int, refused_tokens: int) -> int:
    """The window to work with after a refusal, which may have `stated` one."""
    if stated:
        return min(stated, budget.context or stated)
    # A limit in bytes, or a silent one: all that is known is that this much was too much. One
    # refusal may be a stray, so it at most halves the window.
    window = budget.context or max(refused_tokens, 2 * SMALL_WINDOW)
    return max(min(refused_tokens, window), window // 2, 1)


def guess_context(tokens: int) -> int:
    """A window to compact by where none is known: one that the request just fits."""
    return max(tokens * 5 // 4, 2 * SMALL_WINDOW)


def stuck(budget: pb.Budget, tokens: int) -> pb.Failure:
    message = (
        f"compaction cannot free enough: the system prompt and tools take {budget.overhead} "
        f"tokens and the whole request {tokens}, where a window of {budget.context} leaves "
        f"{budget.threshold}; the rest is the summary, recent messages and pinned inputs; "
        "use a larger model, shorten AGENTS.md or lower compaction.buffer"
    )
    return pb.Failure(reason=pb.ERROR_REASON_COMPACTION_FAILED, message=message)
