"""Every stated limit. Together they keep each response below gRPC's default of 4 MiB."""

from collections.abc import Sequence

from tenure import v1 as pb
from tenure.core.errors import TenureError, bad_request

KIB = 1024
MIB = 1024 * KIB

PROMPT_BYTES = MIB
COMMAND_BYTES = 64 * KIB
MENTIONED_AGENTS = 20
INBOX_INPUTS = 1000
PINNED_BYTES = 16 * KIB
INSTRUCTION_BYTES = 256 * KIB
DENIAL_REASON_BYTES = 16 * KIB
MODEL_NAME_LENGTH = 256

# Of any event, and of a `Session`. The other limits keep them smaller; a commit checks these too.
EVENT_BYTES = 2816 * KIB
SESSION_BYTES = 3584 * KIB
# Release 0.1.0 had no limit on an event, and its logs must still be moved and imported.
REPLAYED_EVENT_BYTES = 32 * MIB
APPROVAL_BYTES = MIB
# Of its subagents' approvals, a session shows this much at a time, or one that is larger.
SHOWN_APPROVAL_BYTES = 256 * KIB

ANSWER_BYTES = 2 * MIB
ANSWER_CALLS = 512
PARALLEL_CALLS = 8
PARALLEL_CHILDREN = 8

ATTACHMENTS = 20
ATTACHED_BYTES = 20 * MIB
ATTACHED_TEXT_BYTES = MIB
REQUEST_BYTES = 48 * MIB

SNAPSHOT_FILE_BYTES = 8 * MIB
SNAPSHOT_CALL_BYTES = 64 * MIB

CLIENT_TOOLS = 128
CLIENT_TOOL_BYTES = 256 * KIB
TOOL_ERROR_CHARACTERS = 1000

SHOWN_OUTPUT_BYTES = 50 * KIB
SHOWN_OUTPUT_LINES = 2000
STORED_OUTPUT_BYTES = 32 * MIB
CONTENT_BYTES = 512 * MIB

# A page or a frame ends with the item that takes it past this size.
PAGE_BYTES = MIB
PAGE_ITEMS = 1000
FRAME_S = 0.048  # Between frames of deltas.
DEFAULT_PAGE_ITEMS = 100
FOLLOWS_PER_STREAM = 10_000


def check_prompt(text: str) -> None:
    if not text.strip():
        raise bad_request("the prompt is empty")
    if len(text.encode()) > PROMPT_BYTES:
        raise TenureError(
            pb.ERROR_REASON_PROMPT_TOO_LARGE,
            "the prompt is over the limit of 1 MiB; put the text in a file and name that instead",
        )


def check_result(output: str) -> None:
    if len(output.encode()) > ATTACHED_BYTES:
        raise bad_request("a client tool's output is over the limit of 20 MiB")


def check_attachments(sizes: Sequence[int]) -> None:
    if len(sizes) > ATTACHMENTS or sum(sizes) > ATTACHED_BYTES:
        message = "the attachments are over the limit of 20 files, and 20 MiB in all"
        raise TenureError(pb.ERROR_REASON_ATTACHMENT_REFUSED, message)


def too_large(what: str, size: int, limit: int) -> TenureError:
    return bad_request(f"{what} would have {size} bytes, which is over the limit of {limit}")


def pinned_room(context_tokens: int) -> int:
    """In bytes: about an eighth of the window, at four to a token."""
    return min(PINNED_BYTES, context_tokens // 2 or PINNED_BYTES)


def page_items(requested: int) -> int:
    if requested < 0:
        raise bad_request("page_size must not be negative")
    return min(requested or DEFAULT_PAGE_ITEMS, PAGE_ITEMS)
