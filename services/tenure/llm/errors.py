"""What a provider's refusal means, and when to try again."""

import json
import random
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

MAX_DELAY_S = 120
TRANSIENT_STATUSES = frozenset({408, 409, 429})
TRANSIENT_WORDS = ("overloaded", "server_error", "rate_limit", "timeout", "unavailable")


class ModelError(Exception):
    def __init__(self, message: str, *, transient: bool = False, delay_s: float | None = None):
        super().__init__(message)
        self.transient = transient
        self.delay_s = delay_s


def refusal(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    text = body.decode(errors="replace")
    try:
        message, kind = _describe(json.loads(text))
    except ValueError:
        message, kind = text, ""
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
    status = next((int(word) for word in kind.split() if word.isdecimal()), 0)
    transient = _is_transient(status) or not kind or any(word in kind for word in TRANSIENT_WORDS)
    return ModelError(message, transient=transient)


def retry_delay_s(error: ModelError, attempt: int) -> float:
    if error.delay_s is not None and error.delay_s >= 0:
        return min(error.delay_s, MAX_DELAY_S)
    # Jitter, so that sessions which failed together do not come back together.
    return (1 << min(attempt - 1, 4)) / 2 * random.uniform(0.75, 1)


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
