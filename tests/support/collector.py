"""An OTLP receiver, over gRPC and HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2


def values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


@dataclass
class Span:
    service: str
    name: str
    trace_id: str
    id: bytes
    parent_id: bytes
    start: int
    attributes: dict


class Collector(grpc.GenericRpcHandler):
    def __init__(self):
        self.spans, self.metrics, self.received = [], {}, b""
        take = self._take

        class OverHttp(BaseHTTPRequestHandler):
            def do_POST(self):
                take(self.path, self.rfile.read(int(self.headers["content-length"])))
                self.send_response_only(200)
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), OverHttp)
        self._grpc = grpc.server(ThreadPoolExecutor(1), [self])
        endpoint = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self.over_grpc = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
        }
        self.over_http = self.over_grpc | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._http.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        }

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0)
        self._http.shutdown()
        self._http.server_close()

    def service(self, call):
        return grpc.unary_unary_rpc_method_handler(lambda data, _: self._take(call.method, data))

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def tree(self, root):
        """Each span as its service's role, its name and its children."""
        below = sorted((s for s in self.spans if s.parent_id == root.id), key=lambda s: s.start)
        return root.service.removeprefix("tenure-"), root.name, list(map(self.tree, below))

    def adrift(self, trace_id):
        spans = [span for span in self.spans if span.trace_id == trace_id]
        known = {b"", *(span.id for span in spans)}
        return [span for span in spans if span.parent_id not in known]

    def _take(self, path, data):
        self.received += data
        if "metrics" in path:
            for batch in metrics_service_pb2.ExportMetricsServiceRequest.FromString(
                data
            ).resource_metrics:
                for metric in (each for scope in batch.scope_metrics for each in scope.metrics):
                    self.metrics[metric.name] = getattr(
                        metric, metric.WhichOneof("data")
                    ).data_points
            return b""
        for batch in trace_service_pb2.ExportTraceServiceRequest.FromString(data).resource_spans:
            service = values(batch.resource.attributes)["service.name"]
            for span in (each for scope in batch.scope_spans for each in scope.spans):
                ids = span.trace_id.hex(), span.span_id, span.parent_span_id
                self.spans.append(
                    Span(
                        service, span.name, *ids, span.start_time_unix_nano, values(span.attributes)
                    )
                )
        return b""
