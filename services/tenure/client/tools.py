"""Python functions as a session's tools."""

import asyncio
import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, get_type_hints

from tenure import v1 as pb
from tenure.concurrency import Background
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.core.text import well_formed
from tenure.rpc import is_transient

P = ParamSpec("P")
R = TypeVar("R")

CALL_ID = "call_id"
REMEMBERED_S = 300
RETRY_S = 0.1


class Tool(Generic[P, R]):
    """Made by `@tool`. Calling it calls the function."""

    def __init__(self, function: Callable[P, R]) -> None:
        import pydantic  # Slow to import, and most clients have no tools.

        parameters = inspect.signature(function).parameters
        hints = get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {
            name: (hints.get(name, Any), ... if given.default is given.empty else given.default)
            for name, given in parameters.items()
            if name != CALL_ID
        }
        self._function, self._takes_call_id = function, CALL_ID in parameters
        self._arguments = pydantic.create_model(function.__name__, **fields)
        self._results: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(Any)
        self.definition = pb.ToolDefinition(
            name=function.__name__,
            description=inspect.getdoc(function) or "",
            parameters=json.dumps(self._arguments.model_json_schema()),
        )

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        return self._function(*arguments, **keywords)

    async def answer(self, call: pb.PendingCall) -> pb.SubmitToolResultRequest:
        answer = pb.SubmitToolResultRequest(call_id=call.id)
        function: Callable[..., Any] = self._function
        try:
            given = dict(self._arguments.model_validate_json(call.arguments))
            given |= {CALL_ID: call.id} if self._takes_call_id else {}
            if inspect.iscoroutinefunction(function):
                value = await function(**given)
            else:
                value = await asyncio.to_thread(function, **given)
            if isinstance(value, bytes):
                limits.check_attachments([len(value)])
                answer.attachments.add(data=value)
            else:
                text = value if isinstance(value, str) else self._results.dump_json(value).decode()
                limits.check_result(text := well_formed(text))
                answer.output = text
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            answer.error = well_formed(f"{type(error).__name__}: {error}")[: limits.KIB]
        return answer


def tool(function: Callable[P, R]) -> Tool[P, R]:
    """Offer a function, plain or async, under its name, docstring and annotations.

    A parameter named `call_id` is hidden from the model, and gets an id that is the same if a call
    is seen again. The result is text, the bytes of an image or a PDF, or anything that has a JSON
    form. An exception becomes the call's error.
    """
    return Tool(function)


class Answerer:
    """Carries out the calls that a client sees, each once however many of its follows see it."""

    def __init__(
        self,
        tools: Iterable[Tool[..., Any]],
        submit: Callable[[pb.SubmitToolResultRequest], Any],
        background: Background,
    ) -> None:
        self._tools = {each.definition.name: each for each in tools}
        self._submit, self._background = submit, background
        self._under_way: dict[str, asyncio.Task[None]] = {}
        # Results that came after their session had moved away. It may come back with the call open.
        self._undelivered: dict[str, pb.SubmitToolResultRequest] = {}

    @property
    def declared(self) -> pb.ClientTools:
        return pb.ClientTools(tools=[each.definition for each in self._tools.values()])

    def can_answer(self, call: pb.PendingCall) -> bool:
        return call.tool in self._tools and not call.child_id

    def begin(self, session_id: str, call: pb.PendingCall) -> None:
        if call.id not in self._under_way or self._may_deliver_again(call.id):
            self._under_way[call.id] = self._background.spawn(self._answer(session_id, call))

    def end(self, call_id: str) -> None:
        """The call has its result, or the session has given it up."""
        if task := self._under_way.get(call_id):
            task.cancel()

    def _may_deliver_again(self, call_id: str) -> bool:
        return call_id in self._undelivered and self._under_way[call_id].done()

    def _forget(self, call_id: str) -> None:
        self._under_way.pop(call_id, None)
        self._undelivered.pop(call_id, None)

    async def _answer(self, session_id: str, call: pb.PendingCall) -> None:
        try:
            kept = self._undelivered.pop(call.id, None)
            answer = kept or await self._tools[call.tool].answer(call)
            answer.session_id = session_id
            await self._deliver(answer)
        finally:
            # A follow that lags may still come to the call's start.
            loop = asyncio.get_running_loop()
            loop.call_later(REMEMBERED_S, self._forget, call.id)

    async def _deliver(self, answer: pb.SubmitToolResultRequest) -> None:
        while True:
            try:
                await self._submit(answer)
                return
            except TenureError as error:
                if error.reason == pb.ERROR_REASON_ATTACHMENT_REFUSED:
                    answer.error = str(error)
                    answer.ClearField("attachments")
                elif error.reason == pb.ERROR_REASON_CALL_NOT_PENDING:
                    return
                elif error.reason == pb.ERROR_REASON_SESSION_MOVED:
                    self._undelivered[answer.call_id] = answer
                    return
                elif not is_transient(error):
                    raise
                await asyncio.sleep(RETRY_S)
