"""Sends a process's spans and metrics where the standard `OTEL_*` variables say, if anywhere."""

import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics, trace

from tenure import v1 as pb
from tenure.core.errors import TenureError

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

# How long a process that is ending waits for a collector.
FLUSH_S = 1
DEFAULTS = {
    "OTEL_BSP_SCHEDULE_DELAY": "1000",  # What has not been exported is lost with a killed process.
    "OTEL_BSP_MAX_QUEUE_SIZE": "16384",
    "OTEL_METRICS_EXEMPLAR_FILTER": "always_off",  # They double the cost of a measurement.
}

_next_span_id: ContextVar[int] = ContextVar("next_span_id", default=0)


@contextmanager
def exporting(role: str, *, with_metrics: bool = True) -> Iterator[None]:
    starts = {"TRACES": _start_traces} | ({"METRICS": _start_metrics} if with_metrics else {})
    if wanted := [start for signal, start in starts.items() if _is_wanted(signal)]:
        _prepare_settings()
    try:
        stops = [start(_resource(role)) for start in wanted]
    except Exception as error:  # The SDK's have no common class.
        message = f"an OTEL_* variable has a bad value: {error}"
        raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message) from None
    try:
        yield
    finally:
        flushes = [threading.Thread(target=stop, daemon=True) for stop in stops]
        deadline = time.monotonic() + FLUSH_S
        for flush in flushes:
            flush.start()
        for flush in flushes:
            flush.join(deadline - time.monotonic())


@contextmanager
def span_id_from(name: str) -> Iterator[None]:
    """Gives the span that begins in the block an id that another process can work out."""
    restore = _next_span_id.set(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]))
    try:
        yield
    finally:
        _next_span_id.reset(restore)


def _prepare_settings() -> None:
    # The standard has these two stand for the default, and the SDK refuses them.
    for name, value in list(os.environ.items()):
        is_default = not value or (name.endswith("_COMPRESSION") and value == "none")
        if name.startswith("OTEL_") and is_default:
            del os.environ[name]
    os.environ.update({name: os.environ.get(name, value) for name, value in DEFAULTS.items()})
    logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)


def _without_the_header(record: logging.LogRecord) -> bool:
    """The SDK would quote a malformed one, with the collector's key."""
    record.msg, record.args = "OTEL_EXPORTER_OTLP_HEADERS must be like name=value,name=value", ()
    return True


# The SDK is imported below, as it would slow every start that exports nothing.


def _start_traces(resource: "Resource") -> Callable[[], object]:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

    class Ids(RandomIdGenerator):
        def generate_span_id(self) -> int:
            return _next_span_id.get() or super().generate_span_id()

    provider = TracerProvider(resource=resource, id_generator=Ids(), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_otlp("TRACES", "trace").OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    return provider.shutdown


def _start_metrics(resource: "Resource") -> Callable[[], object]:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    reader = PeriodicExportingMetricReader(_otlp("METRICS", "metric").OTLPMetricExporter())
    provider = MeterProvider([reader], resource, shutdown_on_exit=False)
    metrics.set_meter_provider(provider)
    return provider.shutdown


def _resource(role: str) -> "Resource":
    from opentelemetry.sdk.resources import Resource

    name = os.environ.get("OTEL_SERVICE_NAME") or f"tenure-{role}"
    return Resource.create({"service.name": name})


def _otlp(signal: str, module: str) -> Any:
    transport = "http" if _setting(signal, "PROTOCOL").startswith("http") else "grpc"
    return import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}_exporter")


def _is_wanted(signal: str) -> bool:
    return (
        bool(_setting(signal, "ENDPOINT")) and os.environ.get(f"OTEL_{signal}_EXPORTER") != "none"
    )


def _setting(signal: str, name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}", general)
