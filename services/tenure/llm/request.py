"""The body of a turn's request, as a pure function of the log."""

from collections.abc import Sequence

from tenure import v1 as pb
from tenure.llm import chat
from tenure.llm.lowering import Lowering


class RequestBuilder:
    """Encodes each message once, so that a turn's work does not grow with the history."""

    def __init__(self, model: str, setup: pb.RequestSetup) -> None:
        self._lowering = Lowering(model, chat.VALID_CALL_ID)
        self._body = bytearray(chat.opening(setup))
        self._encoded = 0

    def body(self, messages: Sequence[pb.Message], count: int) -> bytes:
        """The request for the first `count` messages, which extend those of the last call."""
        for message in messages[self._encoded : count]:
            for entry in self._lowering.lower(message):
                self._body += chat.encode(entry)
        self._encoded = count
        return b"".join((self._body, chat.CLOSING))
