"""The spans of an execution, under OpenTelemetry's GenAI names.

invoke_agent AGENT        one for each trace that the execution works for
  turn                    a model request and its calls
    chat MODEL
    execute_tool TOOL

A runner that is killed never exports its open spans, which would leave their children adrift. So
their ids follow from what is in the database, and its successor exports them in its place.
"""

from opentelemetry import trace
from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.core.family import DEFAULT_AGENT
from tenure.core.history import History
from tenure.core.notes import CONTINUATION_PREFIX
from tenure.exporting import span_id_from
from tenure.hosting.telemetry import (
    OPERATION,
    about_lease,
    context_of,
    mark_failed,
    set_content,
    tracer,
)


class ExecutionSpans:
    def __init__(self, lease: pb.Lease) -> None:
        self._lease = lease
        self._working_for: tuple[str, str] | None = None
        self._agent: trace.Span = trace.INVALID_SPAN
        self._agent_context = Context()
        self._turn: trace.Span | None = None
        self._turn_context = Context()

    def between_turns(
        self, session: pb.Session, traceparent: str, since: int | None = None
    ) -> Context:
        self.end_turn()
        if (traceparent, session.agent) != self._working_for:
            self._agent.end()
            lease, agent = self._lease, session.agent or DEFAULT_AGENT
            attributes = about_lease(lease) | {
                OPERATION: "invoke_agent",
                "gen_ai.agent.name": agent,
            }
            with span_id_from(f"{lease.execution_id} {traceparent} {agent}"):
                self._agent = tracer.start_span(
                    f"invoke_agent {agent}",
                    context_of(traceparent),
                    attributes=attributes,
                    start_time=since,
                )
            self._working_for = traceparent, session.agent
            self._agent_context = trace.set_span_in_context(self._agent)
        return self._agent_context

    def begin_turn(
        self, session: pb.Session, history: History, since: int | None = None
    ) -> Context:
        parent = self.between_turns(session, history.traceparent)
        if not self._agent.is_recording():
            return parent
        with span_id_from(f"{self._lease.execution_id} {history.last_answer.id}"):
            self._turn = tracer.start_span(
                "turn", parent, attributes={"tenure.step": history.step}, start_time=since
            )
        self._turn_context = trace.set_span_in_context(self._turn)
        return self._turn_context

    def current_turn(self, session: pb.Session, history: History) -> Context:
        """An execution may begin in the middle of a turn, as it does after an approval."""
        goes_on = self._turn and self._working_for and self._working_for[0] == history.traceparent
        return self._turn_context if goes_on else self.begin_turn(session, history)

    def end_turn(self) -> None:
        if self._turn:
            self._turn.end()
            self._turn = None

    def end(self, session: pb.Session) -> None:
        self.end_turn()
        if session.status == pb.STATUS_FAILED:
            mark_failed(self._agent, pb.ErrorReason.Name(session.error.reason))
        self._agent.end()

    def end_predecessors(self, session: pb.Session, history: History) -> None:
        if not (history.traceparent and history.messages):
            return
        lost_id = self._lease.recovery_input_id.removeprefix(CONTINUATION_PREFIX)
        lost = ExecutionSpans(pb.Lease(session_id=session.id, execution_id=lost_id))
        prompts = (message for message in reversed(history.messages) if message.HasField("user"))
        began = next(prompts, history.messages[0]).create_time
        lost.between_turns(session, history.traceparent, began.ToNanoseconds())
        if history.in_turn:
            lost.begin_turn(session, history, history.last_answer.create_time.ToNanoseconds())
        for span in filter(None, (lost._turn, lost._agent)):
            mark_failed(span, "runner_lost")
            span.end()


def start_tool(parent: Context, call: pb.ToolCall) -> trace.Span:
    attributes = {
        OPERATION: "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call.id,
    }
    span = tracer.start_span(f"execute_tool {call.name}", parent, attributes=attributes)
    set_content(span, "gen_ai.tool.call.arguments", lambda: call.arguments)
    return span


def end_tool(span: trace.Span, result: pb.ToolResult) -> None:
    set_content(span, "gen_ai.tool.call.result", lambda: result.error or result.output)
    if result.error:
        mark_failed(span, "tool_error")
    span.end()
