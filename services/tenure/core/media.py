"""Which images and PDFs a request holds. Their bytes are bounded, whatever their tokens."""

from collections.abc import Iterable

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.files import TEXT

# In base64 this is under 32 MB, which is what Anthropic takes.
REQUEST_BYTES = limits.ATTACHED_BYTES
# Providers also limit their number, so a small file counts as a share of the whole.
REQUEST_FILES = 50


def weights(files: Iterable[pb.File]) -> list[int]:
    least = REQUEST_BYTES // REQUEST_FILES
    return [max(file.content.size_bytes, least) for file in files if file.mime_type != TEXT]


def count_left_out(by_message: Iterable[Iterable[pb.File]]) -> int:
    """How many of the oldest must be given only by name.

    Leaving one out changes the start of the request, and so misses the provider's cache. Hence a
    message that does not fit displaces all earlier ones at once, which makes room for a while.
    """
    left_out = 0
    shown: list[int] = []
    for new in filter(None, map(weights, by_message)):
        if sum(shown) + sum(new) > REQUEST_BYTES:
            left_out, shown = left_out + len(shown), []
        shown += new
        excess, dropped = sum(shown) - REQUEST_BYTES, 0
        while excess > 0:
            excess, dropped = excess - shown[dropped], dropped + 1
        left_out, shown = left_out + dropped, shown[dropped:]
    return left_out
