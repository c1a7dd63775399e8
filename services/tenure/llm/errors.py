"""What kind of failure a provider's error is, and when to try again."""

import asyncio
import json
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import TypeVar

from yarl import URL

from tenure import v1 as pb
from tenure.core.text import one_line, well_formed
from tenure.hosting.models import Model

T = TypeVar("T")

MAX_DELAY_S = 120
ERROR_WIDTH = 400
SHORTEST_SECRET = 8
SHORTEST_KEY = 4  # A shorter one is a dummy for a local server, and hiding it would garble words.
MESSAGE_CHARACTERS = 4000  # Some servers quote the whole request. Only this much is searched.

TRANSIENT_STATUSES = frozenset({408, 409, 429})
# 500 is among them because local servers give it for a request that their template cannot render.
REQUEST_AT_FAULT = frozenset({400, 404, 405, 415, 416, 422, 500, 501})
NO_SUCH_ROUTE = frozenset({404, 405, 501})


def words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.DOTALL)


TRANSIENT = words(r"overloaded|server_error|rate_limit|timeout|unavailable|api_error|internal")
BAD_KEY = words(r"api[ _]key (is )?(not valid|invalid|expired)|(invalid|incorrect)[ _]api[ _]key")
NO_CREDIT = words(
    r"insufficient[ _](quota|balance|credits?|funds)|credit balance|billing_|max budget"
)
NO_SUCH_MODEL = words(
    r"model_not_found|DeploymentNotFound|(invalid|unknown|no such) model|not a valid model"
    r"|\bmodels?[ /](\S{1,120} )?((is|was|has been|does) )?"
    r"(not found|not exist|decommissioned|retired|deprecated|no longer)"
    r"|^model: |^no endpoints found for"
)
POLICY = words(
    r"content[ _](filter|policy|management)|usage polic|_policy\b|exists risk|inspection"
)
# Some servers refuse a request when it is the model's answer to it that they cannot parse.
UNPARSED_ANSWER = words(r"tool_use_failed|output_parse_failed|(parsing|to parse) tool call")
# OpenAI's 429 for a request that is larger than a whole minute's allowance, and so never passes.
OVER_THE_RATE = words(r"request too large for")

# How servers are known to say that a request is too long.
OVERFLOW = words(
    r"context_length_exceeded|exceed_context_size|prompt (is )?too long"
    r"|exceeds? (the )?(available )?context (window|size|limit)|maximum (context|prompt) length is"
    r"|input tokens exceed|context length is only|longer than the context length"
    r"|input token count.{0,40}exceeds|reduce the length of the messages|too large for model with"
    r"|context size has been exceeded"
)
# Other wordings are known by a word of SIZE, one of EXCESS, and none of OTHER_LIMITS.
SIZE = words(r"context|prompt|input|token")
EXCESS = words(r"too (long|large|many)|exceed|longer than")
OTHER_LIMITS = words(
    r"image|pdf|tool|function|call_id|string|max_\w*tokens|output|rate.?limit|quota|deadline"
    r"|throttl|please wait|per (second|minute|hour|day|month)|daily|monthly"
)
STATED_WINDOW = words(
    r"(?:(?:context|maximum \w+) length is(?: only)?|context (?:size|length) \(|configured limit of"
    r"|tokens allowed \(|model with|(?:tokens|\d) >|token limit:|while limit is)"
    r" ?(\d[\d,]{2,10})\b"
)


class ModelError(Exception):
    def __init__(self, message: str, *, transient: bool = False, delay_s: float | None = None):
        super().__init__(message)
        self.transient = transient
        self.delay_s = delay_s

    def failure(self, model: Model, reason: pb.ErrorReason.ValueType) -> pb.Failure:
        cause = str(self)
        for secret in _secrets_of(model):  # Servers quote them when they refuse them.
            cause = cause.replace(secret, "[key]")
        line = one_line(well_formed(cause), ERROR_WIDTH)
        return pb.Failure(reason=reason, message=f"{model.name}: {line}")


def _secrets_of(model: Model) -> list[str]:
    """The key, and whatever in the headers or the address may be one. The longest is first."""
    query = URL(str(model.provider.base_url)).query
    values = " ".join([*model.settings.headers.values(), *query.values()]).split()
    secrets = [value for value in values if len(value) >= SHORTEST_SECRET]
    secrets += [model.key] if len(model.key) >= SHORTEST_KEY else []
    return sorted(secrets, key=len, reverse=True)


class Rejected(ModelError):
    """Something in the request may be at fault, and another form of it may pass."""

    clues = ""  # All that the server said of the cause: its message, code and parameter.


class NoSuchRoute(Rejected):
    """The server may not speak this protocol."""


class Overflow(ModelError):
    """The request was too long."""

    @property
    def stated_window(self) -> int:
        return int(match[1].replace(",", "")) if (match := STATED_WINDOW.search(str(self))) else 0


class TooManyBytes(Overflow):
    """The limit that the request passed may have nothing to do with the model's window."""


class Declined(ModelError):
    """The model, or a filter before it, will not answer what the history says."""


class EmptyAnswer(ModelError):
    """The answer has neither text nor a call, or lacks the call that it announced."""


class CutAnswer(ModelError):
    """The answer stopped at the output limit."""


def refusal(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    text = body.decode(errors="replace")
    try:
        message, kind = _describe(json.loads(text))
    except (ValueError, RecursionError):
        message, kind = text, ""
    transient = _is_transient(status)
    if "x-should-retry" in headers:
        transient = headers["x-should-retry"] == "true"
    error = _classify(status, message, kind, f"HTTP {status}: {message}", transient)
    error.delay_s = _asked_delay(headers)
    return error


def stream_error(event: Mapping[str, object]) -> ModelError:
    """An error that came inside a stream, after status 200. With no code, it is worth a retry."""
    message, kind = _describe(event)
    status = next((int(word) for word in kind.split() if word.isdecimal() and len(word) == 3), 0)
    transient = _is_transient(status) or not kind or bool(TRANSIENT.search(kind))
    return _classify(status or (0 if transient else 400), message, kind, message, transient)


def _classify(status: int, message: str, kind: str, text: str, transient: bool) -> ModelError:
    """`status` is 0 if there is none. `text` is the message as a person is to read it."""
    clues = f"{message[:MESSAGE_CHARACTERS]} {kind}"
    if status == 402 or NO_CREDIT.search(clues):
        return ModelError(f"add credit to the account; {text}")
    if status == 413 or "request_too_large" in kind or OVER_THE_RATE.match(clues):
        return TooManyBytes(text)
    if UNPARSED_ANSWER.search(clues):
        return ModelError(text, transient=True)
    if status != 429 and (OVERFLOW.search(clues) or _sounds_too_long(status, clues)):
        return Overflow(text)
    if not transient:
        if NO_SUCH_MODEL.search(clues):
            advice = "choose another model with `tenure run --model`, or `model` in config.toml"
            return ModelError(f"{advice}; {text}")
        if POLICY.search(clues) and "image" not in kind:
            return Declined(text)
    if status == 401 or BAD_KEY.search(clues):
        return ModelError(f"check the API key; {text}", transient=transient)
    if status not in REQUEST_AT_FAULT:
        if transient or status < 400 or status == HTTPStatus.GONE:
            return ModelError(text, transient=transient)
        # Firewalls and moderation refuse a request for its text, with 403 and rarer statuses.
        return Declined(f"check the API key; {text}" if status == 403 else text)
    if status in NO_SUCH_ROUTE:
        rejected: Rejected = NoSuchRoute(f"check base_url and the model's name; {text}")
    else:
        rejected = Rejected(text, transient=transient)
    rejected.clues = clues
    return rejected


def _sounds_too_long(status: int, clues: str) -> bool:
    if status not in (0, 400, 416, 422):  # The token in a 401 or a 403 is of another kind.
        return False
    return bool(SIZE.search(clues) and EXCESS.search(clues) and not OTHER_LIMITS.search(clues))


def retry_delay_s(error: ModelError, attempt: int) -> float:
    """At least what the provider asks for, and at least a pause that doubles from 0.5 s to 8 s."""
    asked_s = min(error.delay_s, MAX_DELAY_S) if error.delay_s and error.delay_s > 0 else 0
    # Jitter, so that sessions which failed together do not come back together.
    backoff_s = (1 << min(attempt - 1, 4)) / 2 * random.uniform(0.75, 1)
    return max(asked_s * random.uniform(1, 1.2), backoff_s)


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
    """The message of an error body, and its type, code and parameter."""
    if isinstance(body, list) and body:  # Gemini.
        body = body[0]
    error = body.get("error", body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        return str(error or "the provider gave no reason"), ""
    message = str(error.get("message") or error)
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter.
        message += f": {metadata['raw']}"
    # The type of a Responses event is "error", which says nothing of the cause.
    kinds = (str(error[key])[:200] for key in ("type", "code", "param") if error.get(key))
    return message, " ".join(kind for kind in kinds if kind != "error")


def _asked_delay(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError, TypeError, OverflowError):
        return (parsedate_to_datetime(headers["retry-after"]) - datetime.now(UTC)).total_seconds()
    return None
