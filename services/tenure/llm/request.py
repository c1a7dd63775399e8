"""The body of a request, as a pure function of the log."""

import json
from collections.abc import Mapping, Sequence

from tenure import v1 as pb
from tenure.core.history import History
from tenure.hosting.models import Model
from tenure.llm.lowering import REVISION, Lowering
from tenure.llm.protocols import PROTOCOLS


def setup_for(
    model: Model,
    output_tokens: int,
    prompt: str = "",
    tools: Sequence[pb.ToolDefinition] = (),
) -> pb.RequestSetup:
    return pb.RequestSetup(
        revision=REVISION,
        protocol=model.protocol(),
        model_id=model.id,
        system_prompt=prompt,
        tools=tools,
        max_output_tokens=output_tokens,
        max_output_field=model.provider.max_output_field,
        reasoning_effort=model.settings.reasoning_effort,
        show_thinking=model.thinks,
        extra_body=json.dumps(model.settings.body) if model.settings.body else "",
        quirks=sorted(model.quirks),
    )


def with_remedies(
    usual: pb.RequestSetup, model: Model, remedies: Sequence[pb.Remedy]
) -> pb.RequestSetup:
    setup = pb.RequestSetup()
    setup.CopyFrom(usual)
    setup.quirks[:] = sorted(set(usual.quirks).union(*(remedy.quirks for remedy in remedies)))
    setup.protocol = model.protocol(setup.quirks)
    limits = (remedy.max_output_tokens for remedy in remedies if remedy.max_output_tokens)
    setup.max_output_tokens = min([usual.max_output_tokens, *limits])
    if left_out := {name for remedy in remedies for name in remedy.tools}:
        setup.ClearField("tools")
        setup.tools.extend(tool for tool in usual.tools if tool.name not in left_out)
    return setup


class RequestBuilder:
    """Encodes each message once, so that a turn's work does not grow with the history."""

    def __init__(
        self,
        model: str,
        setup: pb.RequestSetup,
        session_id: str,
        baseline: str = "",
        signed_from_seq: int = 0,
        media_from_seq: int = 0,
    ) -> None:
        protocol = PROTOCOLS[setup.protocol]
        system = "\n\n".join(filter(None, (setup.system_prompt, baseline)))
        self._lowering = Lowering(
            model, setup, protocol.valid_call_id(setup), signed_from_seq, media_from_seq
        )
        self._encoder = protocol.encoder(setup, system, session_id)
        self.encoded = self.size = 0  # The messages in the latest body, and its bytes.

    def wanted(self, messages: Sequence[pb.Message]) -> set[str]:
        """The hashes of the content that `body` needs."""
        return self._lowering.wanted(messages[self.encoded :])

    def body(
        self, messages: Sequence[pb.Message], count: int, contents: Mapping[str, bytes] = {}
    ) -> bytes:
        """The request for the first `count` messages, which extend those of the last call."""
        for message in messages[self.encoded : count]:
            for entry in self._lowering.lower(message, contents):
                self._encoder.add(entry)
        body = self._encoder.body()
        self.encoded, self.size = count, len(body)
        return body

    def hash(self) -> bytes:
        """The SHA-256 of the latest body."""
        return self._encoder.hash()


class TurnRequests:
    """The requests of one session's turns. Each extends the one before, if it can."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._start: tuple[int, str] | None = None
        self.latest: RequestBuilder | None = None

    def builder(self, setup: pb.RequestSetup, history: History) -> RequestBuilder:
        """For the turn that has just started."""
        model = history.last_answer.assistant.model
        # Whatever else changes the start of a request also ends its signatures.
        start = history.signed_from_seq, model
        if self.latest is None or self._start != start:
            self.latest = RequestBuilder(
                model,
                setup,
                self._session_id,
                history.epoch.baseline if history.epoch else "",
                history.signed_from_seq,
                history.media_from_seq.get(model, 0),
            )
            self._start = start
        return self.latest
