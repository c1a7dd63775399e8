"""The wire formats. Each turns lowered history into a body, and a stream into a draft."""

from tenure.llm.protocols import anthropic, chat, responses
from tenure.llm.protocols.base import Protocol

PROTOCOLS: dict[str, Protocol] = {
    "chat": chat.PROTOCOL,
    "responses": responses.PROTOCOL,
    "anthropic": anthropic.PROTOCOL,
}
