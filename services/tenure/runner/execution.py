"""One busy period of a session. `core.plan` decides each step; this carries it out."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from opentelemetry.context import Context

from tenure import v1 as pb
from tenure.concurrency import Bell, first_of
from tenure.core import notes, plan
from tenure.core.calls import call_failed
from tenure.core.epochs import prepare_context
from tenure.core.errors import TenureError
from tenure.core.summary import status_event
from tenure.core.text import output_budget
from tenure.hosting.telemetry import stamp
from tenure.llm.draft import CUT_CALL, cut_call
from tenure.llm.errors import ModelError, Overflow
from tenure.llm.providers import Providers
from tenure.runner import spans
from tenure.runner.agent import Setup
from tenure.runner.compactor import CompactionClient, Compactor, Need
from tenure.runner.hub import Hub
from tenure.runner.premises import Kit, Premises
from tenure.runner.tools.base import Stop
from tenure.runner.tools.toolbox import Toolbox
from tenure.runner.turn import Turn
from tenure.store.append import Claim
from tenure.store.journal import Journal, LeaseLost, Log

# Read-only calls may run again, so they need no commit of their own: if they end within this time,
# an answer, its results and the next turn's start are one commit.
COMMIT_WITHIN_S = 0.05
COMPACTION = "compaction"  # Its id among what runs.
COMPACTION_POLL_S = 0.25

log = logging.getLogger(__name__)


class Standing(Protocol):
    """How the runner stands with the ownership service."""

    @property
    def attached(self) -> asyncio.Event: ...
    @property
    def trusted(self) -> bool: ...
    @property
    def draining(self) -> bool: ...


@dataclass(frozen=True)
class Runtime:
    log: Log
    providers: Providers
    standing: Standing
    hub: Hub
    premises: Premises
    compaction: CompactionClient


class Execution:
    def __init__(self, runtime: Runtime, lease: pb.Lease) -> None:
        self.lease = lease
        # Nothing runs, and the lease may be gone by the execution's own doing.
        self.leaving = False
        self._runtime = runtime
        claim = Claim(lease.execution_id, lease.owner_id)
        self._journal = Journal(runtime.log, lease.session_id, claim)
        self._spans = spans.ExecutionSpans(lease)
        self._compactor = Compactor(runtime.compaction, lease)
        self._compacted_for = -1
        self._running: dict[str, asyncio.Task[Any]] = {}
        self._turn: Turn | None = None
        self._stop = Stop()
        self._bell = Bell()
        self._reread = False
        self._commit_by = float("inf")

    def nudge(self, *, reread: bool) -> None:
        """Plan again; with `reread`, after a look at the log and the lease."""
        self._reread |= reread
        self._bell.ring()

    def stop(self, reason: str) -> None:
        """End the stream and the tools now. `reason` is what the model will be told."""
        self._stop.set(reason)
        for work_id in (COMPACTION, self._turn.id if self._turn else ""):
            if work_id in self._running:
                self._running[work_id].cancel()

    async def run(self) -> pb.Session:
        """Return the session as the last commit, which released the lease, left it."""
        try:
            try:
                await self._work()
            except TenureError as error:
                await self._fail(error.failure)
            except Exception:
                log.exception("session %s failed", self.lease.session_id)
                message = "the runner failed; its log has the details"
                await self._fail(pb.Failure(reason=pb.ERROR_REASON_INTERNAL, message=message))
            return self._journal.session
        finally:
            await self._stop_everything()
            if self._turn:
                self._turn.close()
            self._spans.end(self._journal.session)

    async def _work(self) -> None:
        journal, standing = self._journal, self._runtime.standing
        await journal.load()
        kit = self._runtime.premises.equip(journal.session)
        recovery_input_id = self.lease.recovery_input_id
        if recovery_input_id and not plan.needs_recovery(journal.history, recovery_input_id):
            recovery_input_id = ""
        while True:
            self._collect()
            if self._reread:
                self._reread = False
                await journal.catch_up()
                continue
            situation = plan.Situation(
                running=self._running,
                intent_of=kit.tools.intent_of,
                max_steps=kit.agent.max_steps,
                now_ms=int(time.time() * 1000),
                recovery_input_id=recovery_input_id,
                draining=standing.draining,
                attached=standing.attached.is_set(),
            )
            match plan.next_step(journal.session, journal.history, situation):
                case plan.Ask() as ask:
                    await self._ask(ask, kit)
                case plan.Compact():
                    await self._compact_on_request(kit)
                case plan.Work() as work:
                    await self._start_calls(work, kit)
                case plan.Wait() as wait:
                    await self._wait(wait)
                case plan.Leave() as leave:
                    if await self._leave(leave):
                        return

    async def _ask(self, ask: plan.Ask, kit: Kit) -> None:
        journal, history = self._journal, self._journal.history
        events, texts, epoch = ask.events, ask.texts, None
        latest_seq = journal.session.last_seq + len(journal.uncommitted)
        if change := prepare_context(history, kit.surroundings.observe(), latest_seq):
            events, texts = [change, *events], [change.context_updated.text, *texts]
            if change.HasField("context_started"):
                epoch, history.reported = change.context_started.epoch, None
        setup = kit.agent.setup(journal.session, history, wrap_up=ask.wrap_up, epoch=epoch)
        if any(event.HasField("input_promoted") for event in events):
            self._compactor.tried = None
        if need := self._compactor.need(history, setup, texts):
            if await self._commit(events, pb.PHASE_CONTINUE, ask.traceparent):
                self._start_compaction(need, setup)
            return

        turn = Turn(self._runtime.hub, journal.session, setup, ask)
        if journal.session.status != pb.STATUS_BUSY:
            events = [status_event(pb.STATUS_BUSY), *events]
        contents = [] if setup.hash == history.setup_hash else [setup.content]
        if await self._commit([*events, turn.started], pb.PHASE_UNKNOWN, ask.traceparent, contents):
            self._turn = turn
            kit.tools.forget_calls()
            parent = self._spans.begin_turn(ask.traceparent, ask.step)
            self._spawn(turn.id, turn.stream(self._runtime.providers, setup.body(history), parent))
            self._compactor.turn_started(history, setup, parent)

    async def _compact_on_request(self, kit: Kit) -> None:
        session, history = self._journal.session, self._journal.history
        tried = self._compactor.tried
        if tried and self._compacted_for == history.request_seq:
            # The request still stands, so the service declined or never answered.
            failed = pb.CompactionFailed(error=tried.error)
            await self._commit([pb.Event(compaction_failed=failed)], pb.PHASE_CONTINUE)
        elif await self._commit([], pb.PHASE_CONTINUE):
            self._compacted_for = history.request_seq
            self._start_compaction(Need.MANUAL, kit.agent.setup(session, history))

    def _start_compaction(self, need: Need, setup: Setup) -> None:
        parent = self._spans.between_turns(self._journal.history.last_input.traceparent)
        self._spawn(
            COMPACTION, self._compactor.compact(need, self._journal.session.last_seq, setup, parent)
        )

    async def _start_calls(self, work: plan.Work, kit: Kit) -> None:
        session, history = self._journal.session, self._journal.history
        budget = (
            output_budget(kit.agent.setup(session, history).budget.context) if work.calls else 0
        )
        if work.events and not await self._commit(work.events, work.phase):
            return
        for call in work.calls:
            parent = self._spans.current_turn(history.last_input.traceparent, history.step)
            self._spawn(call.id, self._call(kit.tools, call, budget, parent))

    async def _call(
        self, tools: Toolbox, call: pb.ToolCall, budget: int, parent: Context
    ) -> tuple[pb.ToolResult, bytes | None]:
        # The stream may have broken while the commit that allowed this call was under way.
        if not (attached := self._runtime.standing.attached).is_set():
            await first_of(attached.wait(), self._stop.wait())
        return await tools.run(call, self._stop, budget, parent)

    async def _wait(self, wait: plan.Wait) -> None:
        if wait.phase == pb.PHASE_CANCELLING:
            self.stop(notes.INTERRUPTED)
        if self._journal.uncommitted:
            if (left_s := self._commit_by - time.monotonic()) > 0:
                await self._bell.wait(left_s)
            else:
                await self._commit([], wait.phase)
        elif COMPACTION in self._running:  # The service writes too, and watchers hear through us.
            self._reread |= not await self._bell.wait(COMPACTION_POLL_S)
        else:
            await self._bell.wait(wait.until_ms and wait.until_ms / 1000 - time.time())

    async def _leave(self, leave: plan.Leave) -> bool:
        self.leaving = True
        self.leaving = await self._commit(leave.events, leave.phase)
        return self.leaving

    async def _commit(
        self,
        events: list[pb.Event],
        phase: pb.Phase.ValueType,
        traceparent: str | None = None,
        contents: Sequence[bytes] = (),
    ) -> bool:
        history = self._journal.history
        stamp(events, history.last_input.traceparent if traceparent is None else traceparent)
        finishes_turn = self._turn is not None and not history.in_turn
        committed = await self._journal.commit(
            events, phase, contents=contents, finishes_turn=finishes_turn
        )
        if committed:
            self._commit_by = float("inf")
        return committed

    def _spawn(self, work_id: str, work: Coroutine[None, None, object]) -> None:
        # The process may have been frozen since the commit that allowed this.
        if not self._runtime.standing.trusted:
            work.close()
            raise LeaseLost
        task = self._running[work_id] = asyncio.create_task(work)
        task.add_done_callback(self._bell.ring)
        if self._stop.reason:
            self.stop(self._stop.reason)

    def _collect(self) -> None:
        """Record what has finished."""
        for work_id, task in list(self._running.items()):
            if task.done():
                del self._running[work_id]
                if work_id == COMPACTION:
                    self._reread = True
                    if not task.cancelled():
                        task.result()
                elif self._turn and work_id == self._turn.id:
                    self._record_answer(self._turn, task)
                else:
                    self._record_result(self._journal.history.open_calls[work_id], *task.result())

    def _record_answer(self, turn: Turn, stream: asyncio.Task[None]) -> None:
        try:
            stream.result()
            ended = turn.finished()
        except Overflow as error:
            history = self._journal.history
            tokens = self._compactor.estimate(history, turn.setup)
            ended = turn.overflowed(error, tokens, history.overflows)
        except ModelError as error:
            ended = turn.failed(error)
        except asyncio.CancelledError:
            ended = turn.stopped(interrupted=self._stop.reason == notes.INTERRUPTED)
        self._record(ended)
        if call := cut_call(ended.answer_ended):
            self._record(call_failed(call, CUT_CALL))

    def _record_result(
        self, call: pb.ToolCall, result: pb.ToolResult, content: bytes | None
    ) -> None:
        ended = pb.Event(tool_ended=pb.ToolEnded(call_id=call.id, result=result))
        if call.state == pb.TOOL_STATE_RUNNING:
            self._record(ended, content, within_s=0)
        elif result.error != notes.SHUT_DOWN:  # The next runner runs a read-only call again.
            self._record(ended, content)

    def _record(
        self, event: pb.Event, content: bytes | None = None, within_s: float = COMMIT_WITHIN_S
    ) -> None:
        stamp([event], self._journal.history.last_input.traceparent)
        self._journal.record(event, content)
        self._commit_by = min(self._commit_by, time.monotonic() + within_s)

    async def _fail(self, failure: pb.Failure) -> None:
        await self._stop_everything()
        self._collect()
        while not await self._leave(
            plan.fail(self._journal.session, self._journal.history, failure)
        ):
            pass

    async def _stop_everything(self) -> None:
        self.stop(notes.SHUT_DOWN)
        await asyncio.gather(*self._running.values(), return_exceptions=True)
