"""What an execution has under way: a stream, tool calls or a compaction."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Protocol

from tenure import v1 as pb
from tenure.concurrency import Bell, first_of
from tenure.core import notes
from tenure.core.calls import call_failed
from tenure.hosting.telemetry import stamp
from tenure.llm.draft import CUT_CALL, cut_call
from tenure.runner.tools.base import Stop
from tenure.runner.tools.toolbox import Outcome, Toolbox
from tenure.runner.turn import Turn
from tenure.store.journal import Journal, LeaseLost

# Read-only calls may run again, so they need no commit of their own: if they end within this time,
# an answer, its results and the next turn's start are one commit.
COMMIT_WITHIN_S = 0.05
COMPACTION = "compaction"  # Its id among what runs.


class Standing(Protocol):
    """How the runner stands with the ownership service."""

    @property
    def attached(self) -> asyncio.Event: ...
    @property
    def trusted(self) -> bool: ...
    @property
    def draining(self) -> bool: ...


class Workers:
    """They never write. `collect` records what they gave, so that one loop makes every commit."""

    def __init__(self, journal: Journal, standing: Standing, bell: Bell) -> None:
        self._journal, self._standing, self._bell = journal, standing, bell
        self._stop = Stop(lambda: standing.trusted)
        self._recorders: dict[str, Callable[[asyncio.Task[Any]], None]] = {}
        self.running: dict[str, asyncio.Task[Any]] = {}
        self.commit_by = 0.0  # When what is recorded must be durable.
        self.idle_since = time.monotonic()

    def stream(self, turn: Turn, work: Coroutine[None, None, None], tools: Toolbox) -> None:
        self._start(turn.id, work, partial(self._record_answer, turn, tools))

    def call(
        self, call: pb.ToolCall, run: Callable[[Stop], Coroutine[None, None, Outcome]]
    ) -> None:
        async def when_attached() -> Outcome:
            # The stream may have broken while the commit that allowed this call was under way.
            if not self._standing.attached.is_set():
                await first_of(self._standing.attached.wait(), self._stop.wait())
            return await run(self._stop)

        self._start(call.id, when_attached(), partial(self._record_result, call))

    def compact(self, work: Coroutine[None, None, None]) -> None:
        self._start(COMPACTION, work, lambda task: None if task.cancelled() else task.result())

    def stop(self, reason: str) -> None:
        """End everything now. Calls are not cancelled: they give a result that says `reason`."""
        self._stop.set(reason)
        for work_id, task in self.running.items():
            if work_id not in self._journal.history.open_calls:
                task.cancel()

    async def stop_and_wait(self) -> None:
        self.stop(notes.SHUT_DOWN)
        await asyncio.gather(*self.running.values(), return_exceptions=True)

    def collect(self) -> list[str]:
        """Record what has finished, and return its ids."""
        finished = [work_id for work_id, task in self.running.items() if task.done()]
        for work_id in finished:
            self._recorders.pop(work_id)(self.running.pop(work_id))
        return finished

    def _start(
        self,
        work_id: str,
        work: Coroutine[None, None, object],
        record: Callable[[asyncio.Task[Any]], None],
    ) -> None:
        # The process may have been frozen since the commit that allowed this.
        if not self._standing.trusted:
            work.close()
            raise LeaseLost
        self.running[work_id], self._recorders[work_id] = asyncio.create_task(work), record
        self.running[work_id].add_done_callback(self._finished)
        if self._stop.reason:
            self.stop(self._stop.reason)

    def _finished(self, _: object) -> None:
        self.idle_since = time.monotonic()
        self._bell.ring()

    def _record_answer(self, turn: Turn, tools: Toolbox, stream: asyncio.Task[None]) -> None:
        ended = turn.ending(stream, interrupted=self._stop.reason == notes.INTERRUPTED)
        for part in ended.parts:
            if part.HasField("tool"):
                tools.repair(part.tool)
        self._record(pb.Event(answer_ended=ended))
        if call := cut_call(ended):
            self._record(call_failed(call, CUT_CALL))

    def _record_result(self, call: pb.ToolCall, task: asyncio.Task[Outcome]) -> None:
        ended, contents = task.result()
        if call.state == pb.TOOL_STATE_RUNNING:
            self._record(pb.Event(tool_ended=ended), contents)
            self.commit_by = 0
        elif ended.result.error != notes.SHUT_DOWN:  # The next runner runs a read-only call again.
            self._record(pb.Event(tool_ended=ended), contents)

    def _record(self, event: pb.Event, contents: Sequence[bytes] = ()) -> None:
        if not self._journal.uncommitted:
            self.commit_by = time.monotonic() + COMMIT_WITHIN_S
        stamp([event], self._journal.history.traceparent)
        self._journal.record(event, contents)
