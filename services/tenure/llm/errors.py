"""What a provider's refusal means, and when to try again."""

import asyncio
import json
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TypeVar

from tenure import v1 as pb
from tenure.core.text import one_line, well_formed
from tenure.hosting.models import Model

T = TypeVar("T")

MAX_DELAY_S = 120
TRANSIENT_STATUSES = frozenset({408, 409, 429})
TRANSIENT_WORDS = (
    "overloaded",
    "server_error",
    "rate_limit",
    "timeout",
    "unavailable",
    "api_error",
)
ERROR_WIDTH = 400

# How servers say that a request is too long, and how some of them name their window.
OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|prompt (is )?too long"
    r"|exceeds? (the )?(available )?context (window|size|limit)|maximum (context|prompt) length is"
    r"|input tokens exceed|context length is only|longer than the context length"
    r"|input token count.{0,40}exceeds|reduce the length of the messages|too large for model with",
    re.IGNORECASE,
)
REFUSED_REASONING = re.compile(
    r"signature|thinking.{0,40}block|encrypted.content|item.{0,80}of type .reasoning", re.IGNORECASE
)
STATED_WINDOW = re.compile(
    r"(?:length is(?: only)?|context size \(|configured limit of|tokens allowed \(|model with"
    r"|tokens >) ?(\d{3,9})\b"
)


class ModelError(Exception):
    def __init__(self, message: str, *, transient: bool = False, delay_s: float | None = None):
        super().__init__(message)
        self.transient = transient
        self.delay_s = delay_s

    def failure(self, model: Model, reason: pb.ErrorReason.ValueType) -> pb.Failure:
        cause = str(self).replace(model.key, "[key]") if model.key else str(self)
        line = one_line(well_formed(cause), ERROR_WIDTH)
        return pb.Failure(reason=reason, message=f"{model.name}: {line}")


class Overflow(ModelError):
    """The request was too long, in tokens or in bytes."""

    @property
    def stated_window(self) -> int:
        return int(match[1]) if (match := STATED_WINDOW.search(str(self))) else 0


class ReasoningRefused(ModelError):
    """The request would do without the signed reasoning in its history."""


class Rejected(ModelError):
    """Something in the request is at fault. If it has images or PDFs, they are the first guess."""


def refusal(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    text = body.decode(errors="replace")
    try:
        message, kind = _describe(json.loads(text))
    except ValueError:
        message, kind = text, ""
    if status == 413 or (status != 429 and OVERFLOW.search(f"{kind} {message}")):
        return Overflow(f"HTTP {status}: {message}")
    if status == 400 and REFUSED_REASONING.search(message):
        return ReasoningRefused(f"HTTP {status}: {message}")
    # llama.cpp answers 500 to an image that its model cannot take.
    at_fault = status in (400, 415, 422) or (status == 500 and "image input" in message)
    if at_fault and headers.get("x-should-retry") != "true":
        return Rejected(f"HTTP {status}: {message}")
    transient = _is_transient(status)
    if "x-should-retry" in headers:
        transient = headers["x-should-retry"] == "true"
    advice = ""
    if "insufficient_quota" in kind:
        transient, advice = False, "add credit to the account; "
    elif status in (401, 403):
        advice = "check the API key; "
    return ModelError(
        f"{advice}HTTP {status}: {message}", transient=transient, delay_s=_asked_delay(headers)
    )


def stream_error(event: Mapping[str, object]) -> ModelError:
    """An error that came inside a stream, after status 200."""
    message, kind = _describe(event)
    if OVERFLOW.search(f"{kind} {message}"):
        return Overflow(message)
    status = next((int(word) for word in kind.split() if word.isdecimal()), 0)
    transient = _is_transient(status) or not kind or any(word in kind for word in TRANSIENT_WORDS)
    return ModelError(message, transient=transient)


def retry_delay_s(error: ModelError, attempt: int) -> float:
    if error.delay_s is not None and error.delay_s >= 0:
        return min(error.delay_s, MAX_DELAY_S)
    # Jitter, so that sessions which failed together do not come back together.
    return (1 << min(attempt - 1, 4)) / 2 * random.uniform(0.75, 1)


async def retrying(attempt: Callable[[], Awaitable[T]], attempts: int) -> T:
    """For a request that is no turn: a turn's retries are in the log."""
    for number in range(1, attempts):
        try:
            return await attempt()
        except ModelError as error:
            if not error.transient:
                raise
            await asyncio.sleep(retry_delay_s(error, number))
    return await attempt()


def _is_transient(status: int) -> bool:
    return status in TRANSIENT_STATUSES or status >= 500


def _describe(body: object) -> tuple[str, str]:
    """The message of an error body, and its type and code."""
    if isinstance(body, list) and body:  # Gemini.
        body = body[0]
    error = body.get("error", body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        return str(error), ""
    message = str(error.get("message") or error)
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter.
        message += f": {metadata['raw']}"
    return message, " ".join(str(error[key]) for key in ("type", "code") if error.get(key))


def _asked_delay(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError, TypeError):
        return (parsedate_to_datetime(headers["retry-after"]) - datetime.now(UTC)).total_seconds()
    return None
