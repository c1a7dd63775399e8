"""A channel whose calls carry a token and the caller's trace, and wait out an absent service."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeVar

import grpc
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tenure.client.channel import MovableChannel
from tenure.client.endpoint import Endpoint
from tenure.client.retries import Patience
from tenure.concurrency import Background
from tenure.rpc import Metadata, bearer, decode_error

Request = TypeVar("Request")
Response = TypeVar("Response")

CALL_TIMEOUT_S = 30
_propagator = TraceContextTextMapPropagator()
_tracer = trace.get_tracer("tenure")


def client_span(
    name: str, kind: trace.SpanKind = trace.SpanKind.CLIENT
) -> AbstractContextManager[object]:
    """If the program exports spans. An error's message, which may quote content, stays out."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return nullcontext()
    return _tracer.start_as_current_span(
        name, kind=kind, record_exception=False, set_status_on_exception=False
    )


class Connection:
    def __init__(self, find_endpoint: Callable[[], Endpoint], patience_s: float) -> None:
        self.patience_s = patience_s
        self._background = Background()
        self._channel = MovableChannel(find_endpoint, self._background)

    @property
    def _address(self) -> str:
        return self._channel.endpoint.address

    @property
    def _credentials(self) -> Metadata:
        return bearer(self._channel.endpoint.token)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._background.aclose()
        await self._channel.close()

    async def _call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]",
        request: Request,
        patience: Patience | None = None,
        timeout_s: float = CALL_TIMEOUT_S,
    ) -> Response:
        patience = patience or Patience(self.patience_s)
        while True:
            generation = self._channel.generation
            try:
                with client_span(type(request).__name__.removesuffix("Request")):
                    return await method(request, metadata=self._metadata(), timeout=timeout_s)
            except grpc.aio.AioRpcError as error:
                await patience.pause_or_raise(decode_error(error, self._address))
                self._channel.try_elsewhere(generation)

    async def _list(self, method: Any, request: Any, field: str) -> AsyncIterator[Any]:
        while True:
            page = await self._call(method, request)
            for item in getattr(page, field):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _metadata(self) -> Metadata:
        trace_context: dict[str, str] = {}
        _propagator.inject(trace_context)
        return (*self._credentials, *trace_context.items())
