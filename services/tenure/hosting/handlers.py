"""Turns plain classes into gRPC handlers, each behind the same token check, span and errors.

Handlers are made from the service's descriptor, so no call can be left out. `GetSession` is served
by `get_session(request, caller)`; a stream, in either direction, is an async iterator.
"""

import logging
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from opentelemetry import context as otel_context
from opentelemetry import trace

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.hosting.auth import Authenticator
from tenure.hosting.telemetry import context_of, mark_failed, tracer
from tenure.rpc import SERVER_FAULTS, encode_error
from tenure.store.tokens import Caller, Role

Call = grpc.aio.ServicerContext[Any, Any]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    service: ServiceDescriptor
    parts: Sequence[object]  # Each call is a method of one of them.
    roles: Collection[Role]
    other_roles: Mapping[str, Collection[Role]] = field(default_factory=dict)  # By call.


def handlers(served: Served, authenticator: Authenticator) -> grpc.GenericRpcHandler:
    by_name = {each.name: _handler(served, each, authenticator) for each in served.service.methods}
    return grpc.method_handlers_generic_handler(served.service.full_name, by_name)


def _handler(
    served: Served, method: MethodDescriptor, authenticator: Authenticator
) -> "grpc.RpcMethodHandler[Any, Any]":
    own_name = re.sub(r"(?<=.)(?=[A-Z])", "_", method.name).lower()
    [serve] = [getattr(part, own_name) for part in served.parts if hasattr(part, own_name)]
    roles = served.other_roles.get(method.name, served.roles)
    name, request_class = (
        f"{served.service.full_name}/{method.name}",
        GetMessageClass(method.input_type),
    )

    begins_traces = Role.SERVICE not in roles  # Heartbeats and renewals would be only noise.

    def decode(data: bytes) -> object:
        try:
            return request_class.FromString(data)
        except DecodeError:
            message = f"the request is not a valid {method.input_type.name}"
            raise TenureError(pb.ERROR_REASON_UNDECODABLE, message) from None

    async def unary(data: bytes, call: Call) -> object:
        metadata: dict[str, Any] = dict(call.invocation_metadata() or ())
        async with _serving(name, metadata, call, begins_traces):
            caller = await authenticator.check(metadata, roles)
            return await serve(decode(data), caller)

    async def streaming(given: Any, call: Call) -> None:
        metadata: dict[str, Any] = dict(call.invocation_metadata() or ())
        async with _serving(name, metadata, call, begins_traces):
            caller: Caller = await authenticator.check(metadata, roles)
            asked = (
                (decode(data) async for data in given) if method.client_streaming else decode(given)
            )
            async with aclosing(serve(asked, caller)) as responses:
                async for response in responses:
                    authenticator.check_again(metadata)
                    await call.write(response)

    encode = GetMessageClass(method.output_type).SerializeToString
    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(streaming, None, encode)
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(streaming, None, encode)
    return grpc.unary_unary_rpc_method_handler(unary, None, encode)


@asynccontextmanager
async def _serving(
    name: str, metadata: Mapping[str, str], call: Call, begins_traces: bool
) -> AsyncIterator[None]:
    parent = context_of(metadata.get("traceparent", ""))
    span: trace.Span = trace.INVALID_SPAN
    if parent or begins_traces:
        span = tracer.start_span(name, parent, trace.SpanKind.SERVER, {"rpc.system": "grpc"})
    restore = otel_context.attach(trace.set_span_in_context(span, parent))
    try:
        yield
    except grpc.aio.BaseError:
        pass  # A write found that the caller has gone.
    except Exception as error:
        if not isinstance(error, TenureError):
            log.exception("%s failed", name)
            error = TenureError(pb.ERROR_REASON_INTERNAL, f"{name} failed; see the service's log")
        code, message, trailers = encode_error(error)
        span.set_attribute("rpc.grpc.status_code", code.value[0])
        if code in SERVER_FAULTS:
            mark_failed(span, code.name)
        await call.abort(code, message, trailers)
    finally:
        otel_context.detach(restore)
        span.end()
