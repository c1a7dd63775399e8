"""Making text valid, and making it short."""

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.files import content_of


def well_formed(text: str) -> str:
    """Join surrogate pairs and replace lone halves, which JSON allows and UTF-8 does not."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def one_line(text: str, width: int) -> str:
    line = " ".join(text[: width * 8].split())
    return line if len(line) <= width else line[: width - 1] + "…"


def output_budget(context_tokens: int) -> int:
    """The bytes of one tool's output that a model sees: at most about a quarter of its window."""
    # A token is about four bytes, so a quarter of the window is a byte for each token.
    return min(limits.SHOWN_OUTPUT_BYTES, context_tokens or limits.SHOWN_OUTPUT_BYTES)


def shorten(output: str, budget: int) -> tuple[pb.ToolResult, bytes | None]:
    """What the model sees of a tool's output and, if that is not all, the bytes to store."""
    whole = output.encode()
    lines = whole.count(b"\n") + (not whole.endswith(b"\n"))
    if len(whole) <= budget and lines <= limits.SHOWN_OUTPUT_LINES:
        return pb.ToolResult(output=output), None

    content = content_of(whole)
    notice = (
        f"\n[The middle is left out. The whole output, {lines} lines and {len(whole)} bytes, "
        f"is stored: recall it with output={content.hash}]\n"
    )
    half_bytes = (budget - len(notice)) // 2
    half_lines = limits.SHOWN_OUTPUT_LINES // 2 - 1
    start = b"\n".join(whole[:half_bytes].split(b"\n")[:half_lines])
    end = b"\n".join(whole[-half_bytes:].split(b"\n")[-half_lines:])
    # Only a character that a cut went through can be invalid.
    shown = start.decode(errors="ignore") + notice + end.decode(errors="ignore")
    return pb.ToolResult(output=shown, full_output=content), whole
