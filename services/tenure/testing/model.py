"""The scripted model's server. It has a thread of its own, so blocking tests can use it too."""

import asyncio
import itertools
import json
import math
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Self

from aiohttp import web

from tenure.llm.tokens import count_tokens
from tenure.testing.rules import BrokenRule, Json, check_request, read_messages
from tenure.testing.script import Gate, Refusal, Reply
from tenure.testing.servers import SERVERS, Received
from tenure.testing.streams import STREAMS


@dataclass(frozen=True)
class Request:
    """What the model received."""

    protocol: str
    session_id: str
    headers: Mapping[str, str]
    raw: bytes
    received_at: float = field(default_factory=time.monotonic)

    @cached_property
    def body(self) -> Json:
        return dict(json.loads(self.raw))

    @property
    def messages(self) -> list[Json]:
        """As Chat Completions has them, whatever the protocol."""
        return read_messages(self.protocol, self.body)

    @property
    def is_summary(self) -> bool:
        """Whether it asks for a checkpoint's summary, and not for a turn."""
        first = self.messages[0]
        return bool(first["role"] != "system" and first["content"].startswith("<conversation>"))

    @cached_property
    def tokens(self) -> int:
        pieces = [*self.messages, *self.body.get("tools", ())]
        return sum(_count("\n".join(_strings(piece))) + 4 for piece in pieces)

    @property
    def files(self) -> list[tuple[str, bytes]]:
        """The MIME type and the bytes of each image and PDF."""
        return [file for message in self.messages for file in message.get("files", ())]

    def texts(self, role: str) -> list[str]:
        return [message["content"] or "" for message in self.messages if message["role"] == role]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
    elif isinstance(value, str):
        yield value


_count = lru_cache(4096)(count_tokens)

PATHS = {"/v1/chat/completions": "chat", "/v1/responses": "responses", "/v1/messages": "anthropic"}
SUMMARY = "## Objective\n- As the user asked.\n\n## Next Move\n1. Go on."
PING_S = 0.05
DISTINCT_CHARACTERS = 16  # Shorter reasoning could turn up in a request by chance.

Answer = str | Reply | Refusal
Script = Answer | Callable[[Request], Answer]


class ScriptedModel:
    """Speaks all three protocols on loopback, and refuses a request that a strict provider would.

    A script's entries answer one request each, in order. A function answers all that are left.
    Requests for a summary have scripts of their own, and otherwise get a short, fixed one.
    A model whose id is in `windows` counts tokens, and refuses a request that does not fit.
    One whose id is in `servers` also keeps the rules of the server named there, such as "mistral".
    """

    def __init__(self, *script: Script) -> None:
        self.requests: list[Request] = []
        self.windows: dict[str, int] = {}
        self.servers: dict[str, str] = {}
        self._thoughts: set[str] = set()
        self.broken_rules: list[str] = []
        self._scripts: dict[str | None, deque[Script]] = defaultdict(deque, {None: deque(script)})
        self._summaries: dict[str, deque[Script]] = defaultdict(deque)
        self._call_numbers = itertools.count(1)
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def script(self, session_id: str | None, *script: Script) -> None:
        """Add to one session's own script or, with None, to the shared one, which goes second."""
        self._scripts[session_id].extend(script)

    def forget(self, session_id: str | None) -> None:
        """Drop what is left of a script."""
        self._scripts[session_id].clear()

    def script_summaries(self, session_id: str, *script: Script) -> None:
        self._summaries[session_id].extend(script)

    def requests_of(self, session_id: str) -> list[Request]:
        return [request for request in self.requests if request.session_id == session_id]

    def config(self) -> str:
        """A `config.toml` for this model. Keys that you append belong to its provider."""
        return f'model = "scripted/model"\n\n[providers.scripted]\nbase_url = "{self.url}"\n'

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        app = web.Application(client_max_size=2**30)
        for path in PATHS:
            app.router.add_post(path, self._answer)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, self._socket, backlog=4096).start()
        await self._stopping.wait()
        await runner.cleanup()

    async def _answer(self, http: web.Request) -> web.StreamResponse:
        request = Request(
            PATHS[http.path], http.headers.get("X-Session-Id", ""), http.headers, await http.read()
        )
        self.requests.append(request)
        answer = self._next(request)
        if isinstance(answer, Refusal):
            error = {"error": {"message": answer.message, "code": answer.code}}
            return web.json_response(error, status=answer.status, headers=answer.headers)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(http)
            reply = Reply(answer) if isinstance(answer, str) else answer
            await self._stream(request, reply, response, self._usage(request, http, reply))
            if reply.cut and http.transport:
                http.transport.close()
        return response

    def _next(self, request: Request) -> Answer:
        server = SERVERS.get(self.servers.get(request.body["model"], ""))
        if server and request.protocol not in server.protocols:
            return Refusal(404, "Not Found")
        try:
            check_request(request.protocol, request.body)
            received = Received(request.protocol, request.body, self._thoughts)
            if server and (complaint := server.complaint(received)):
                raise BrokenRule(complaint)
        except BrokenRule as rule:
            self.broken_rules.append(str(rule))
            return Refusal(400, str(rule))
        window = self.windows.get(request.body["model"])
        if window and request.tokens + request.body.get("max_tokens", 0) > window:
            message = f"This model's maximum context length is {window} tokens."
            return Refusal(400, message, "context_length_exceeded")
        script = self._scripts.get(request.session_id) or self._scripts[None]
        if request.is_summary:
            script = self._summaries.get(request.session_id) or deque([SUMMARY])
        if not script:
            return Refusal(
                410, "the script has no answer left"
            )  # No other request would fare better.
        entry = script[0]
        if callable(entry):
            return entry(request)
        script.popleft()
        return entry

    def _usage(self, request: Request, http: web.Request, reply: Reply) -> tuple[int, int]:
        written = "".join(piece for piece in reply.pieces if isinstance(piece, str))
        written += reply.reasoning + "".join(call.arguments for call in reply.calls)
        if request.body["model"] in self.windows:
            return reply.input_tokens or request.tokens, count_tokens(written)
        return reply.input_tokens or (http.content_length or 0) // 4, len(written) // 4

    async def _stream(
        self, request: Request, reply: Reply, response: web.StreamResponse, usage: tuple[int, int]
    ) -> None:
        async def send(events: Iterator[Json]) -> None:
            for event in events:
                # Like real servers: UTF-8 as it is, and an escape only for half a surrogate pair.
                data = json.dumps(event, ensure_ascii=False).encode(errors="backslashreplace")
                await response.write(b"data: " + data + b"\n\n")

        stream = STREAMS[request.protocol](self.servers.get(request.body["model"], ""))
        if reply.reasoning:
            if self.servers and len(reply.reasoning) >= DISTINCT_CHARACTERS:
                self._thoughts.add(reply.reasoning)
            await send(stream.begin_reasoning())
            for _ in range(math.ceil(reply.thinking_s / PING_S)):
                await asyncio.sleep(PING_S)
                await send(iter([{"type": "ping"}]))
            await send(stream.reasoning(reply.reasoning))
        for piece in reply.pieces:
            if isinstance(piece, str):
                await send(stream.text(piece))
            elif isinstance(piece, bytes):
                await response.write(piece)
            elif isinstance(piece, Gate):
                await piece.pass_through()
            else:
                await asyncio.sleep(piece)
        for index, call in enumerate(reply.calls):
            call_id = f"scripted_{next(self._call_numbers)}" if call.id is None else call.id
            await send(stream.call(index, call_id, call))
        if not reply.cut:
            await send(stream.end(reply.finish, *usage))
            await response.write_eof(b"data: [DONE]\n\n" * (request.protocol == "chat"))
