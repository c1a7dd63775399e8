"""What particular servers refuse, beyond the rules that all share, and in what words.

These come from the vendors' SDKs and documentation, and from public bug reports.
"""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

from tenure.testing.rules import Json, read_messages
from tenure.testing.streams import SIGNED

PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
CHAT_FIELDS = {"model", "stream", "messages", "tools", "tool_choice", "reasoning_effort"}


@dataclass(frozen=True)
class Received:
    protocol: str
    body: Json
    thoughts: Collection[str] = ()  # All the reasoning that any model has given so far.

    @property
    def messages(self) -> list[Json]:
        return read_messages(self.protocol, self.body)

    @property
    def answers(self) -> list[Json]:
        return [message for message in self.messages if message["role"] == "assistant"]

    @property
    def calls(self) -> list[Json]:
        return [call for answer in self.answers for call in answer.get("tool_calls", ())]


Rule = Callable[[Received], Iterator[str]]  # Gives the server's complaints.


def _only_fields(*fields: str) -> Rule:
    def rule(request: Received) -> Iterator[str]:
        if request.protocol == "chat":
            for field in sorted(request.body.keys() - CHAT_FIELDS - set(fields)):
                yield f"Unsupported parameter: '{field}'"

    return rule


def _no_reasoning_fields(request: Received) -> Iterator[str]:
    for answer in request.answers:
        for field in sorted(answer.keys() & {"reasoning_content", "reasoning_details"}):
            yield f"property '{field}' is unsupported for the role assistant"


def _gpt_calls_tools_in_responses(request: Received) -> Iterator[str]:
    reasons = re.match(r"gpt-[6-9]", request.body["model"])
    if request.protocol == "chat" and reasons and request.body.get("tools"):
        yield "Function tools with reasoning are not supported here. Use /v1/responses instead."


def _items_are_paired(request: Received) -> Iterator[str]:
    items = request.body.get("input", [])
    for item, following in pairwise(items):
        if item["type"] == "reasoning" and "id" in item and "id" not in following:
            yield f"Item '{item['id']}' of type 'reasoning' lacks its required following item."
        if item["type"] == "reasoning" and not item.get("encrypted_content"):
            yield f"Item with id '{item.get('id')}' not found. Items are not persisted."


def _thinking_is_as_signed(request: Received) -> Iterator[str]:
    for turn in request.body["messages"] if request.protocol == "anthropic" else ():
        for block in turn["content"]:
            if block["type"] == "thinking" and block["signature"] != SIGNED + block["thinking"]:
                yield "Invalid `signature` in `thinking` block"


def _no_reasoning_as_text(request: Received) -> Iterator[str]:
    said = "\n".join(message["content"] or "" for message in request.messages)
    if any(thought in said for thought in request.thoughts):
        yield "Refused under the usage policy: reasoning_extraction"


def _no_user_after_tool(request: Received) -> Iterator[str]:
    if ("tool", "user") in pairwise(message["role"] for message in request.messages):
        yield "Unexpected role 'user' after role 'tool'"


def _short_call_ids(request: Received) -> Iterator[str]:
    for call in request.calls:
        if not re.fullmatch(r"[A-Za-z0-9]{9}", call["id"]):
            yield f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."


def _roles_alternate(request: Received) -> Iterator[str]:
    """As chat templates count them: calls and their results are passed over."""
    said = [m for m in request.messages if m["role"] != "tool" and not m.get("tool_calls")]
    if any(first["role"] == second["role"] for first, second in pairwise(said)):
        yield "Conversation roles must alternate user/assistant/user/assistant/..."


def _no_system_role(request: Received) -> Iterator[str]:
    if request.messages[0]["role"] == "system":
        yield "System role not supported"


def _calls_have_reasoning(request: Received) -> Iterator[str]:
    if any(each.get("tool_calls") and "reasoning_content" not in each for each in request.answers):
        yield "The `reasoning_content` in the thinking mode must be passed back to the API."


def _calls_are_signed(request: Received) -> Iterator[str]:
    for first in (each["tool_calls"][0] for each in request.answers if each.get("tool_calls")):
        signature = first.get("extra_content", {}).get("google", {}).get("thought_signature", "")
        if not signature.startswith((SIGNED, PLACEHOLDER_SIGNATURE)):
            yield "Function call is missing a thought_signature in functionCall parts."


@dataclass(frozen=True)
class Server:
    protocols: tuple[str, ...]
    rules: tuple[Rule, ...]

    def complaint(self, request: Received) -> str | None:
        return next((words for rule in self.rules for words in rule(request)), None)


_USUAL_FIELDS = _only_fields("stream_options", "max_tokens", "max_completion_tokens")
_OPENAI = Server(
    ("responses", "chat"),
    (
        _only_fields("stream_options", "max_completion_tokens"),
        _gpt_calls_tools_in_responses,
        _items_are_paired,
    ),
)

SERVERS = {
    "openai": _OPENAI,
    "azure": _OPENAI,
    "anthropic": Server(("anthropic",), (_thinking_is_as_signed, _no_reasoning_as_text)),
    "deepseek": Server(("chat",), (_USUAL_FIELDS, _calls_have_reasoning)),
    "gemini": Server(("chat",), (_USUAL_FIELDS, _calls_are_signed)),
    "groq": Server(("chat",), (_USUAL_FIELDS, _no_reasoning_fields)),
    "mistral": Server(
        ("chat",),
        (_only_fields("max_tokens"), _no_reasoning_fields, _no_user_after_tool, _short_call_ids),
    ),
    "ollama": Server(("chat",), ()),
    "openrouter": Server(("chat",), (_no_reasoning_as_text,)),  # With Claude behind it.
    "xai": Server(("chat",), (_USUAL_FIELDS,)),
    # vLLM and llama.cpp, with a model whose chat template is strict, as Gemma's is.
    "template": Server(("chat",), (_no_system_role, _roles_alternate)),
}
