"""From a refused request, or a bad answer, to what is worth changing in the next one.

First come the remedies that the refusal points to. If it points to none, plainer forms of the
request are guessed, one at a time, those that lose least first. So no wording has to be known: the
patterns here only save requests.
"""

import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.quirks import Quirk
from tenure.llm.errors import (
    MESSAGE_CHARACTERS,
    CutAnswer,
    Declined,
    EmptyAnswer,
    ModelError,
    NoSuchRoute,
    Rejected,
    TooManyBytes,
    words,
)

MAX_REMEDIES = 20  # In a row, with no good answer between them.
SMALLEST_OUTPUT = 4096  # Every server allows this much.


@dataclass(frozen=True)
class Change:
    """A remedy, and what it drops from the history so far. Later messages keep theirs."""

    remedy: pb.Remedy
    drops_media: bool = False
    drops_signatures: bool = False

    def of(self, model: str, refusal_checksum: int) -> "Change":
        remedy = pb.Remedy(model=model, refusal_checksum=refusal_checksum)
        remedy.MergeFrom(self.remedy)
        return replace(self, remedy=remedy)


def _quirks(description: str, *quirks: Quirk, guess: bool = False) -> Change:
    return Change(pb.Remedy(description=description, quirks=quirks, guess=guess))


NO_MEDIA = Change(pb.Remedy(description="without the images and PDFs so far"), drops_media=True)
NO_SIGNATURES = Change(
    pb.Remedy(description="without the signed reasoning so far"), drops_signatures=True
)
UNCHANGED = Change(pb.Remedy(description="unchanged", guess=True))
OTHER_PROTOCOL = _quirks("in OpenAI's other protocol", Quirk.OTHER_PROTOCOL)
OWN_REASONING = _quirks("without other models' reasoning", Quirk.OWN_REASONING_ONLY)

# A path alone is not enough: proxies quote theirs in refusals of any kind.
WRONG_PROTOCOL = words(
    r"\b(use|only|switch)\b.{0,40}(v1/responses|responses api|chat/completions)"
    r"|(v1/responses|responses api) is (not|un)|not a chat model"
    r"|operation (is unsupported|does not work)"
)
# The words of a refusal, and what they point to. Where several match, they are tried in this order.
POINTERS = [
    (words(r"image|pdf|\b(document|vision|media)\b|multimodal|media_type|file_data"), NO_MEDIA),
    (WRONG_PROTOCOL, OTHER_PROTOCOL),
    (
        words(r"missing.{0,20}thought.signature|thought.signature.{0,20}(missing|required)"),
        _quirks("with placeholder signatures", Quirk.THOUGHT_SIGNATURES),
    ),
    (
        words(r"signature|thinking.{0,40}block|encrypted.content|item.{0,80}(reasoning|not found)"),
        NO_SIGNATURES,
    ),
    (
        words(r"reasoning_content.{0,80}(must|missing|required)|missing.{0,20}reasoning_content"),
        _quirks("with reasoning_content on every answer", Quirk.REASONING_CONTENT),
    ),
    (
        words(r"reasoning_content|reasoning_details|extra_content"),
        _quirks("without past reasoning", Quirk.NO_PAST_REASONING),
    ),
    (words(r"stream_options"), _quirks("without stream_options", Quirk.NO_STREAM_OPTIONS)),
    (words(r"cache_control|prompt_cache"), _quirks("without cache hints", Quirk.NO_CACHE_HINTS)),
    (
        words(r"reasoning.summar|thinking.{0,12}display"),
        _quirks("without a summary of the thinking", Quirk.NO_THINKING_SUMMARY),
    ),
    (
        words(r"thinking|reasoning|effort|encrypted.content|output_config"),
        _quirks("without options for reasoning", Quirk.NO_REASONING_OPTIONS),
    ),
    (
        words(
            r"(unsupported|unrecognized|unknown|extra).{0,40}max_(completion_)?tokens"
            r"|max_(completion_)?tokens.{0,40}(unsupported|not (supported|permitted))"
        ),
        _quirks("with the other name for the output limit", Quirk.OTHER_OUTPUT_FIELD),
    ),
    (words(r"call.?ids?\b"), _quirks("with short call ids", Quirk.SHORT_CALL_IDS)),
    (
        words(r"alternate|successive|consecutive|after role|message.order"),
        _quirks("with alternating roles", Quirk.ALTERNATE_ROLES),
    ),
    (
        words(r"system (role|message)|developer instruction|instructions are"),
        _quirks("without a system message", Quirk.NO_SYSTEM_ROLE),
    ),
    (
        words(r"schema|function.declarations|\.parameters"),
        _quirks("with plainer schemas", Quirk.PLAIN_SCHEMAS),
    ),
]

STRICT_HISTORY = (Quirk.ALTERNATE_ROLES, Quirk.SHORT_CALL_IDS, Quirk.STRING_CONTENT)
NO_REASONING = (Quirk.NO_PAST_REASONING, Quirk.OWN_REASONING_ONLY)
FEW_OPTIONS = (Quirk.NO_STREAM_OPTIONS, Quirk.NO_REASONING_OPTIONS, Quirk.NO_CACHE_HINTS)

ABOUT_THE_BODY = words(r"item|image|tool")  # Some servers answer 404 to these too.
OUTPUT_LIMIT = words(r"max_\w*tokens|max.?tokens|(output|completion) tokens")
NUMBER = re.compile(r"\b\d{3,7}\b(?!-\d)")  # Not the year of a date.
REQUEST_ID = re.compile(r"\b(?=[\w-]{0,40}\d)[\w-]{16,}")
TOOL_NUMBER = words(r"(?:tools|function_declarations)[.\[](\d{1,4})\b(?!\]\.function_declarations)")


def diagnose(
    error: ModelError,
    model: str,
    setup: pb.RequestSetup,
    tried: Sequence[pb.Remedy],
    request_with: Callable[[Change], bytes],
    optional_tools: Collection[str] = (),
    *,
    may_compact: bool = False,
) -> Change | None:
    """The next change to try, if any is left.

    `request_with` gives the body that a change leads to, or its hash, so that a change which makes
    no difference is passed over. `optional_tools` are those that may be left out.
    """

    checksum = _checksum(error, setup)

    @cache
    def refused() -> set[bytes]:
        """This request, and those that are left once a new remedy has taken earlier ones back."""
        nothing = Change(pb.Remedy())
        empty = (nothing.of(model, 0), nothing.of(model, checksum), UNCHANGED.of(model, checksum))
        return set(map(request_with, empty))

    def is_new(change: Change) -> bool:
        if any(change.remedy.description == earlier.description for earlier in tried):
            return False
        if change.remedy.description == UNCHANGED.remedy.description:
            return not tried
        if change.remedy.compact:
            return may_compact
        return bool(change.remedy.note) or request_with(change) not in refused()

    if len(tried) >= MAX_REMEDIES:
        return None
    changes = _changes(error, setup, optional_tools, guessing=bool(tried) and tried[-1].guess)
    return next(filter(is_new, (change.of(model, checksum) for change in changes)), None)


def _checksum(error: ModelError, setup: pb.RequestSetup) -> int:
    """The same for refusals that say the same. One tool's number may pass to the next tool."""
    wording = str(error)[:MESSAGE_CHARACTERS]
    said = (REQUEST_ID.sub("", wording), *_tools_by_number(wording, setup))
    return zlib.crc32(" ".join(said).encode(errors="replace"))


def _tools_by_number(clues: str, setup: pb.RequestSetup) -> list[str]:
    numbers = set(map(int, TOOL_NUMBER.findall(clues)))
    return [tool.name for number, tool in enumerate(setup.tools) if number in numbers]


def _changes(
    error: ModelError, setup: pb.RequestSetup, optional_tools: Collection[str], *, guessing: bool
) -> Iterator[Change]:
    match error:
        case EmptyAnswer() | CutAnswer():
            note = notes.NO_ANSWER if isinstance(error, EmptyAnswer) else notes.OUTPUT_LIMIT
            for description in ("with a reminder", "with a last reminder"):
                yield Change(pb.Remedy(description=description, note=note))
        case TooManyBytes():
            yield NO_MEDIA
        case Declined() if "reasoning_extraction" in str(error):
            yield OWN_REASONING
        case NoSuchRoute() if not (guessing or ABOUT_THE_BODY.search(error.clues)):
            if setup.protocol == "responses" or WRONG_PROTOCOL.search(error.clues):
                yield OTHER_PROTOCOL
        case Rejected():
            yield from _pointed_to(error.clues, setup, optional_tools)
            if not error.transient:
                yield from _guesses(setup, optional_tools)


def _pointed_to(
    clues: str, setup: pb.RequestSetup, optional_tools: Collection[str]
) -> Iterator[Change]:
    # A model's name may have words such as "vision" and "thinking" in it.
    clues = re.sub(rf"(?<![\w-]){re.escape(setup.model_id)}(?![\w-])", "", clues)
    named = {*_tools_by_number(clues, setup), *re.findall(r"""['"`]([\w-]+)['"`]""", clues)}
    offered = (tool.name for tool in setup.tools if tool.name in optional_tools)
    if faulty := [name for name in offered if name in named]:
        yield _without_tools(faulty)
    if OUTPUT_LIMIT.search(clues):
        numbers = set(map(int, NUMBER.findall(clues)))
        if allowed := [number for number in numbers if 1000 <= number < setup.max_output_tokens]:
            yield _output_limit(max(allowed))
    yield from (change for pattern, change in POINTERS if pattern.search(clues))


def _guesses(setup: pb.RequestSetup, optional_tools: Collection[str]) -> Iterator[Change]:
    yield UNCHANGED  # Otherwise a stray refusal would make the first guess look right.
    yield _quirks("with the strictest form of the history", *STRICT_HISTORY, guess=True)
    yield NO_MEDIA
    yield _quirks("with no reasoning in the history", *NO_REASONING, guess=True)
    yield _quirks("with fewer options", *FEW_OPTIONS, guess=True)
    if setup.max_output_tokens > 2 * SMALLEST_OUTPUT:
        yield _output_limit(2 * SMALLEST_OUTPUT, guess=True)
    if optional_tools:
        yield _quirks("with the plainest schemas", Quirk.PLAIN_SCHEMAS, guess=True)
        yield _without_tools(sorted(optional_tools), guess=True)
    if setup.protocol == "responses":
        yield _quirks("in Chat Completions", Quirk.OTHER_PROTOCOL, guess=True)
    plainest = pb.Remedy(
        description="in the plainest form",
        guess=True,
        quirks=(*STRICT_HISTORY, *NO_REASONING, *FEW_OPTIONS, Quirk.NO_SYSTEM_ROLE),
        tools=sorted(optional_tools),
        max_output_tokens=SMALLEST_OUTPUT,
    )
    yield Change(plainest)
    # This also covers a request that is too long, in words that are not known.
    yield Change(pb.Remedy(description="after a compaction", guess=True, compact=True))


def _without_tools(names: Sequence[str], *, guess: bool = False) -> Change:
    description = f"without the tool{'s' * (len(names) > 1)} {', '.join(names)}"
    return Change(pb.Remedy(description=description, tools=names, guess=guess))


def _output_limit(tokens: int, *, guess: bool = False) -> Change:
    description = f"with an output limit of {tokens} tokens"
    return Change(pb.Remedy(description=description, max_output_tokens=tokens, guess=guess))
