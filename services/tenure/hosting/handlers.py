"""Turns a plain class into gRPC handlers, each behind the same token check, span and errors.

Handlers are made from the service's descriptor, so no call can be left out. `GetSession` is served
by `get_session(request, caller)`; a streaming call takes and gives an async iterator.
"""

import logging
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass
from opentelemetry import context as otel_context
from opentelemetry import trace

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.hosting.auth import Authenticator
from tenure.hosting.telemetry import context_of, mark_failed, tracer
from tenure.rpc import encode_error
from tenure.store.tokens import Caller, Role

Call = grpc.aio.ServicerContext[Any, Any]

log = logging.getLogger(__name__)


def handlers(
    service: ServiceDescriptor, implementation: object, role: Role, authenticator: Authenticator
) -> grpc.GenericRpcHandler:
    parts = implementation if isinstance(implementation, tuple) else (implementation,)

    def handler(method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
        name = _snake_case(method.name)
        [serve] = [getattr(part, name) for part in parts if hasattr(part, name)]

        async def unary(request: object, call: Call) -> object:
            async with _serving(method, call, role, authenticator) as caller:
                return await serve(request, caller)

        async def streaming(requests: AsyncIterator[object], call: Call) -> None:
            async with (
                _serving(method, call, role, authenticator) as caller,
                aclosing(serve(requests, caller)) as responses,
            ):
                async for response in responses:
                    await call.write(response)

        decode = GetMessageClass(method.input_type).FromString
        encode = GetMessageClass(method.output_type).SerializeToString
        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(streaming, decode, encode)
        return grpc.unary_unary_rpc_method_handler(unary, decode, encode)

    by_name = {method.name: handler(method) for method in service.methods}
    return grpc.method_handlers_generic_handler(service.full_name, by_name)


@asynccontextmanager
async def _serving(
    method: MethodDescriptor, call: Call, role: Role, authenticator: Authenticator
) -> AsyncIterator[Caller]:
    metadata: dict[str, Any] = dict(call.invocation_metadata() or ())
    name = f"{method.containing_service.full_name}/{method.name}"
    parent = context_of(metadata.get("traceparent", ""))
    span = tracer.start_span(name, parent, trace.SpanKind.SERVER, {"rpc.system": "grpc"})
    restore = otel_context.attach(trace.set_span_in_context(span, parent))
    try:
        yield await authenticator.check(metadata.get("authorization", ""), role)
    except grpc.aio.BaseError:
        pass  # A write found that the caller has gone.
    except Exception as error:
        if not isinstance(error, TenureError):
            log.exception("%s failed", name)
            error = TenureError(pb.ERROR_REASON_INTERNAL, f"{name} failed; see the service's log")
        code, message, trailers = encode_error(error)
        mark_failed(span, code.name)
        await call.abort(code, message, trailers)
    finally:
        otel_context.detach(restore)
        span.end()


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()
