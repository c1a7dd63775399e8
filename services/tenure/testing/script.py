"""What a scripted model can be told to do."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field


class Call:
    """A tool call: `Call("read", path="a.txt")`. `raw` gives the arguments as text instead."""

    def __init__(
        self, name: str, /, *, id: str | None = None, raw: str | None = None, **arguments: object
    ) -> None:
        self.name, self.id = name, id
        self.arguments = json.dumps(arguments) if raw is None else raw


class Gate:
    """Holds a stream at one point until it is opened. Works from any thread and event loop."""

    def __init__(self) -> None:
        self._reached: Future[None] = Future()
        self._opened: Future[None] = Future()

    async def reached(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._reached))

    def open(self) -> None:
        with suppress(InvalidStateError):
            self._opened.set_result(None)

    async def pass_through(self) -> None:
        with suppress(InvalidStateError):
            self._reached.set_result(None)
        await asyncio.shield(asyncio.wrap_future(self._opened))


class Reply:
    """A streamed answer: its reasoning, each piece in turn, then its calls.

    A piece is a text delta, a `Gate`, seconds to pause, or bytes to send as they are.
    The reasoning begins after `thinking_s`, during which only pings are sent.
    `input_tokens` is reported in place of the request's real size.
    With `cut`, the connection closes where the finish reason would come.
    """

    def __init__(
        self,
        *pieces: str | Gate | float | bytes,
        reasoning: str = "",
        thinking_s: float = 0,
        calls: Sequence[Call] = (),
        finish: str | None = None,
        cut: bool = False,
        input_tokens: int = 0,
    ) -> None:
        self.pieces, self.reasoning, self.calls, self.cut = pieces, reasoning, calls, cut
        self.thinking_s, self.input_tokens = thinking_s, input_tokens
        self.finish = finish or ("tool_calls" if calls else "stop")


@dataclass(frozen=True)
class Refusal:
    """An HTTP error in place of a stream."""

    status: int
    message: str = "refused"
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
