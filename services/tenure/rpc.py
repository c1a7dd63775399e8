"""gRPC conventions that both ends of a call share: channels, tokens and errors."""

import codecs
import re
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.core.formats import TOO_NEW

Metadata = tuple[tuple[str, str], ...]
Code = grpc.StatusCode

DOMAIN = "tenure"
DETAILS_KEY = "grpc-status-details-bin"
REASON_PREFIX = "ERROR_REASON_"

CODES = {
    pb.ERROR_REASON_INTERNAL: Code.INTERNAL,
    pb.ERROR_REASON_TOKEN_INVALID: Code.UNAUTHENTICATED,
    pb.ERROR_REASON_ROLE_NOT_ALLOWED: Code.PERMISSION_DENIED,
    pb.ERROR_REASON_BAD_REQUEST: Code.INVALID_ARGUMENT,
    pb.ERROR_REASON_BAD_CONFIG: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_DATABASE_UNAVAILABLE: Code.UNAVAILABLE,
    pb.ERROR_REASON_SERVICE_UNAVAILABLE: Code.UNAVAILABLE,
    pb.ERROR_REASON_SESSION_NOT_FOUND: Code.NOT_FOUND,
    pb.ERROR_REASON_SESSION_EXISTS: Code.ALREADY_EXISTS,
    pb.ERROR_REASON_INPUT_EXISTS: Code.ALREADY_EXISTS,
    pb.ERROR_REASON_PROMPT_TOO_LARGE: Code.INVALID_ARGUMENT,
    pb.ERROR_REASON_INBOX_FULL: Code.RESOURCE_EXHAUSTED,
    pb.ERROR_REASON_APPROVAL_NOT_OPEN: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_CONTENT_NOT_FOUND: Code.NOT_FOUND,
    pb.ERROR_REASON_DIRECTORY_NOT_ALLOWED: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_LEASE_LOST: Code.ABORTED,
    pb.ERROR_REASON_MODEL_ERROR: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_MODEL_NOT_RESOLVED: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_MESSAGE_UNDECODABLE: Code.DATA_LOSS,
    pb.ERROR_REASON_TOOL_OUTPUT_NOT_STORED: Code.INTERNAL,
    pb.ERROR_REASON_QUARANTINED: Code.ABORTED,
    pb.ERROR_REASON_COMPACTION_FAILED: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_CONTEXT_INITIALIZATION_BLOCKED: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_CONTEXT_SNAPSHOT_UNDECODABLE: Code.DATA_LOSS,
    pb.ERROR_REASON_TOO_MUCH_PINNED: Code.RESOURCE_EXHAUSTED,
    pb.ERROR_REASON_ATTACHMENT_REFUSED: Code.INVALID_ARGUMENT,
    pb.ERROR_REASON_INPUT_NOT_WAITING: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_CALL_NOT_PENDING: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_AGENT_NOT_RESOLVED: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_BUDGET_EXHAUSTED: Code.RESOURCE_EXHAUSTED,
    pb.ERROR_REASON_MESSAGE_NOT_FOUND: Code.NOT_FOUND,
    pb.ERROR_REASON_SESSION_BUSY: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_UNDECODABLE: Code.INVALID_ARGUMENT,
    pb.ERROR_REASON_SESSION_MOVED: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_WRONG_OWNER: Code.PERMISSION_DENIED,
    pb.ERROR_REASON_SEQUENCE_GAP: Code.OUT_OF_RANGE,
    pb.ERROR_REASON_LOG_DIVERGED: Code.FAILED_PRECONDITION,
    pb.ERROR_REASON_ID_REUSED: Code.ALREADY_EXISTS,
    pb.ERROR_REASON_MIXED_BATCH: Code.INVALID_ARGUMENT,
    pb.ERROR_REASON_EMPTY_BATCH: Code.INVALID_ARGUMENT,
}

SERVER_FAULTS = {Code.UNAVAILABLE, Code.INTERNAL, Code.DATA_LOSS}

# Without our details, these come from the connection. A write to a broken one gives INTERNAL, and
# a stream that a balancer ends for a dead server UNKNOWN.
BROKEN_CALL = {
    Code.UNAVAILABLE,
    Code.CANCELLED,
    Code.DEADLINE_EXCEEDED,
    Code.INTERNAL,
    Code.UNKNOWN,
}

# For calls that nobody waits on, and that may begin just after their channel has closed.
UNDELIVERED = (grpc.aio.AioRpcError, grpc.aio.UsageError)

# Only an event that release 0.1.0 wrote can take a response past gRPC's default of 4 MiB.
LARGE_RESPONSES = ("grpc.max_receive_message_length", limits.REQUEST_BYTES)

CHANNEL_OPTIONS = [
    LARGE_RESPONSES,
    # A runner has one second to find another ownership replica.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    # Pings find a peer that froze or was cut off with its connection open.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    # Tokens must not follow `http_proxy` out of the machine.
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Tls:
    """How a caller trusts a server and, if that asks, proves who it is. Files are in PEM."""

    server_name: str = ""  # Empty: the host that is dialled.
    ca_file: str = ""  # Empty: the public authorities.
    cert_file: str = ""
    key_file: str = ""


def open_channel(
    address: str, tls: Tls | None = None, *, spread: bool = False, shared: bool = True
) -> grpc.aio.Channel:
    """`address` is `host:port`, or several `ip:port` with commas, of which any may answer.

    Unless it is `shared`, the channel uses no connection that another channel has made.
    """
    options = [*CHANNEL_OPTIONS, ("grpc.lb_policy_name", "round_robin" if spread else "pick_first")]
    if not shared:
        options.append(("grpc.use_local_subchannel_pool", 1))
    target = address
    if "," in address:
        if not re.fullmatch(r"([\d.]+:\d+(,|$))+", address):
            message = f"{address}: several addresses must each be like 10.0.0.1:7441, with no name"
            raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message)
        target = f"ipv4:{address}"
    if tls is None:
        return grpc.aio.insecure_channel(target, options)
    if tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    if bool(tls.key_file) != bool(tls.cert_file):
        raise TenureError(pb.ERROR_REASON_BAD_CONFIG, "a TLS certificate and its key go together")
    files = [
        read_pem(name) if name else None for name in (tls.ca_file, tls.key_file, tls.cert_file)
    ]
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(*files), options)


def read_pem(path: str) -> bytes:
    try:
        if b"-----BEGIN" in (data := Path(path).read_bytes()):
            return data.removeprefix(codecs.BOM_UTF8)
        problem = "is not in PEM format"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    raise TenureError(pb.ERROR_REASON_BAD_CONFIG, f"{path} {problem}")


def check_token(token: str, complaint: str) -> str:
    if not ((token := token.strip()) and token.isascii() and token.isprintable()):
        raise TenureError(pb.ERROR_REASON_TOKEN_INVALID, complaint)
    return token


def bearer(token: str) -> Metadata:
    return (("authorization", f"Bearer {token}"),)


def encode_error(error: TenureError) -> tuple[Code, str, tuple[tuple[str, bytes]]]:
    """The code, the message and the trailing metadata of a failed call."""
    code = CODES[error.reason]
    message = str(error)[:600]  # It travels twice in the trailers, which clients cap at 8 KiB.
    reason = pb.ErrorReason.Name(error.reason).removeprefix(REASON_PREFIX)
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason, domain=DOMAIN))
    return code, message, ((DETAILS_KEY, status.SerializeToString()),)


def decode_error(error: grpc.aio.AioRpcError, address: str) -> TenureError:
    details = error.trailing_metadata().get(DETAILS_KEY)
    for detail in status_pb2.Status.FromString(details).details if details else ():
        info = error_details_pb2.ErrorInfo()
        if detail.Unpack(info) and info.domain == DOMAIN:
            reasons = dict(pb.ErrorReason.items())
            reason = reasons.get(REASON_PREFIX + info.reason, pb.ERROR_REASON_UNSPECIFIED)
            message = error.details() or ""
            if reason == pb.ERROR_REASON_DATABASE_UNAVAILABLE and message.endswith(TOO_NEW):
                # Release 0.1.0 takes Postgres's refusal of a newer session for an outage.
                reason = pb.ERROR_REASON_SERVICE_UNAVAILABLE
                message = f"a server at {address} says: {message.partition(': ')[2]}"
            return TenureError(reason, message)
    if error.code() in BROKEN_CALL:
        hint = ": the TLS handshake failed" if "andshake failed" in (error.details() or "") else ""
        return TenureError(pb.ERROR_REASON_SERVICE_UNAVAILABLE, f"no answer from {address}{hint}")
    return TenureError(pb.ERROR_REASON_INTERNAL, f"{error.code().name}: {error.details()}")


async def streamed(
    start: Callable[[], Any], decode: Callable[[grpc.aio.AioRpcError], TenureError]
) -> AsyncGenerator[Any]:
    """The responses of a call, which ends when they are no longer read."""
    call = start()
    try:
        async for response in call:
            yield response
    except grpc.aio.AioRpcError as error:
        raise decode(error) from None
    finally:
        call.cancel()


def is_transient(error: TenureError) -> bool:
    return CODES.get(error.reason) is Code.UNAVAILABLE
