"""The body of a request, as a pure function of the log."""

import json
from collections.abc import Sequence

from tenure import v1 as pb
from tenure.hosting.models import Model
from tenure.llm.lowering import Lowering
from tenure.llm.protocols import PROTOCOLS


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
        reasoning_effort=model.settings.reasoning_effort,
        extra_body=json.dumps(model.settings.body) if model.settings.body else "",
    )


class RequestBuilder:
    """Encodes each message once, so that a turn's work does not grow with the history."""

    def __init__(
        self,
        model: str,
        setup: pb.RequestSetup,
        session_id: str,
        baseline: str = "",
        signed_from_seq: int = 0,
    ) -> None:
        protocol = PROTOCOLS[setup.protocol]
        system = "\n\n".join(filter(None, (setup.system_prompt, baseline)))
        self._lowering = Lowering(model, protocol.valid_call_id, signed_from_seq)
        self._encoder = protocol.encoder(setup, system, session_id)
        self._encoded = 0

    def body(self, messages: Sequence[pb.Message], count: int) -> bytes:
        """The request for the first `count` messages, which extend those of the last call."""
        for message in messages[self._encoded : count]:
            for entry in self._lowering.lower(message):
                self._encoder.add(entry)
        self._encoded = count
        return self._encoder.body()
