"""The spans of an execution, under OpenTelemetry's GenAI names. They hold no content.

invoke_agent default      one for each trace that the execution works for
  turn                    a model request and its calls
    chat MODEL
    execute_tool TOOL
"""

from opentelemetry import trace
from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.hosting.telemetry import context_of, mark_failed, tracer
from tenure.llm.spans import CONVERSATION, OPERATION


class ExecutionSpans:
    def __init__(self, lease: pb.Lease) -> None:
        self._lease = lease
        self._traceparent: str | None = None
        self._agent: trace.Span = trace.INVALID_SPAN
        self._turn: trace.Span | None = None
        self._turn_context = Context()

    def between_turns(self, traceparent: str) -> Context:
        self.end_turn()
        if traceparent != self._traceparent:
            self._agent.end()
            attributes: dict[str, str | bool] = {
                OPERATION: "invoke_agent",
                CONVERSATION: self._lease.session_id,
                "gen_ai.agent.name": "default",
                "tenure.execution.id": self._lease.execution_id,
                "tenure.owner.id": self._lease.owner_id,
                "tenure.recovery": bool(self._lease.recovery_input_id),
            }
            parent = context_of(traceparent)
            self._agent = tracer.start_span("invoke_agent default", parent, attributes=attributes)
            self._traceparent = traceparent
        return trace.set_span_in_context(self._agent)

    def begin_turn(self, traceparent: str, step: int) -> Context:
        parent = self.between_turns(traceparent)
        self._turn = tracer.start_span("turn", parent, attributes={"tenure.step": step})
        self._turn_context = trace.set_span_in_context(self._turn)
        return self._turn_context

    def current_turn(self, traceparent: str, step: int) -> Context:
        """An execution may begin in the middle of a turn, as it does after an approval."""
        return self._turn_context if self._turn else self.begin_turn(traceparent, step)

    def end_turn(self) -> None:
        if self._turn:
            self._turn.end()
            self._turn = None

    def end(self, session: pb.Session) -> None:
        self.end_turn()
        if session.status == pb.STATUS_FAILED:
            mark_failed(self._agent, pb.ErrorReason.Name(session.error.reason))
        self._agent.end()


def start_tool(parent: Context, call: pb.ToolCall) -> trace.Span:
    attributes = {
        OPERATION: "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.type": "function",
    }
    return tracer.start_span(f"execute_tool {call.name}", parent, attributes=attributes)


def end_tool(span: trace.Span, result: pb.ToolResult) -> None:
    if result.error:
        mark_failed(span, "tool_error")
    span.end()
