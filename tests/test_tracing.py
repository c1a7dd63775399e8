"""Spans, as an OTLP collector receives them."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider

from tenure.testing import Call, Reply
from tests.support.chat import Chat

tracer = TracerProvider().get_tracer("caller")


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.batches = []

    def Export(self, request, context):
        self.batches += request.resource_spans
        return trace_service_pb2.ExportTraceServiceResponse()

    @property
    def spans(self):
        return [span for b in self.batches for scope in b.scope_spans for span in scope.spans]


@pytest.fixture
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


async def test_one_trace_runs_from_the_prompt_to_the_tools(
    new_cluster, collector, model, directory
):
    cluster = new_cluster(environment={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url})
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply("private", calls=[Call("bash", command="echo private; false")]), "ok")
        with tracer.start_as_current_span("caller") as caller:
            await chat.run("private")
    await cluster.runners[0].terminate()

    root = caller.get_span_context()
    spans = [span for span in collector.spans if span.trace_id == root.trace_id.to_bytes(16)]

    def below(span_id):
        children = [span for span in spans if span.parent_span_id == span_id]
        children.sort(key=lambda span: span.start_time_unix_nano)
        return [(span.name, below(span.span_id)) for span in children]

    turns = [
        ("turn", [("chat model", []), ("execute_tool bash", [])]),
        ("turn", [("chat model", [])]),
    ]
    assert below(root.span_id.to_bytes(8)) == [
        ("tenure.v1.SessionService/Prompt", [("invoke_agent default", turns)])
    ]
    attributes = {a.key: a.value for span in spans for a in span.attributes}
    assert attributes["gen_ai.conversation.id"].string_value == chat.id
    assert attributes["gen_ai.usage.input_tokens"].int_value > 0
    assert attributes["error.type"].string_value == "tool_error"
    assert "tenure-runner" in str(collector.batches)
    assert "private" not in str(collector.batches)


async def test_events_carry_the_callers_trace_id_even_with_no_collector(chat):
    with tracer.start_as_current_span("caller") as caller:
        await chat.call(Call("bash", command="true"))
    trace_ids = {event.trace_id for event in (await chat.events())[1:]}
    assert trace_ids == {f"{caller.get_span_context().trace_id:032x}"}
