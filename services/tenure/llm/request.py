"""The body of a turn's request, as a pure function of the log."""

from collections.abc import Sequence

from tenure import v1 as pb
from tenure.hosting.models import Model
from tenure.llm import chat
from tenure.llm.lowering import Lowering


def setup_for(
    model: Model, output_tokens: int, prompt: str = "", tools: Sequence[pb.ToolDefinition] = ()
) -> pb.RequestSetup:
    return pb.RequestSetup(
        protocol=model.provider.protocol,
        model_id=model.id,
        system_prompt=prompt,
        tools=tools,
        max_output_tokens=output_tokens,
        max_output_field=model.provider.max_output_field,
    )


class RequestBuilder:
    """Encodes each message once, so that a turn's work does not grow with the history."""

    def __init__(self, model: str, setup: pb.RequestSetup, baseline: str = "") -> None:
        self._lowering = Lowering(model, chat.VALID_CALL_ID)
        system = "\n\n".join(filter(None, (setup.system_prompt, baseline)))
        self._body = bytearray(chat.opening(setup, system))
        self._encoded = 0

    def body(self, messages: Sequence[pb.Message], count: int) -> bytes:
        """The request for the first `count` messages, which extend those of the last call."""
        for message in messages[self._encoded : count]:
            for entry in self._lowering.lower(message):
                chat.append(self._body, entry)
        self._encoded = count
        return b"".join((self._body, chat.CLOSING))
