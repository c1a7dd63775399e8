"""One busy period of a session. `core.plan` decides each step; this commits it, then acts."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tenure import v1 as pb
from tenure.concurrency import Bell
from tenure.core import notes, plan
from tenure.core.calls import Situation, approved_diff
from tenure.core.epochs import prepare_context
from tenure.core.errors import TenureError
from tenure.core.phases import Phase
from tenure.core.summary import status_event
from tenure.core.text import output_budget
from tenure.hosting import metrics
from tenure.hosting.telemetry import stamp
from tenure.llm.catalogue import require_price
from tenure.llm.providers import Providers
from tenure.llm.request import TurnRequests
from tenure.runner.agent import Setup
from tenure.runner.compactor import CompactionClient, Compactor, Need
from tenure.runner.folds import Fold, Folds
from tenure.runner.hub import Hub
from tenure.runner.offloading import request_body
from tenure.runner.premises import Kit, Premises, basis_of
from tenure.runner.spans import ExecutionSpans
from tenure.runner.turn import Turn
from tenure.runner.workers import COMPACTION, Standing, Workers
from tenure.store.commit import Claim
from tenure.store.journal import Journal, patiently
from tenure.store.log import Log

COMPACTION_POLL_S = 0.25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    log: Log
    providers: Providers
    standing: Standing
    hub: Hub
    folds: Folds
    premises: Premises
    compaction: CompactionClient


class Execution:
    def __init__(self, runtime: Runtime, lease: pb.Lease) -> None:
        self.lease = lease
        # Nothing runs, and the lease may be gone by the execution's own doing.
        self.leaving = False
        self._runtime = runtime
        self._bell, self._reread = Bell(), False
        claim = Claim(lease.execution_id, lease.owner_id)
        self._journal = Journal(runtime.log, lease.session_id, claim)
        self._requests = TurnRequests(lease.session_id)
        self._workers = Workers(self._journal, runtime.standing, self._bell)
        self._compactor = Compactor(runtime.compaction, lease)
        self._spans = ExecutionSpans(lease)
        self._turn: Turn | None = None
        self._omissions: list[pb.Omission] = []  # Of the latest turn.

    @property
    def about(self) -> dict[str, str]:
        """For the log."""
        traceparent = self._journal.history.traceparent
        return {"session_id": self.lease.session_id, "traceparent": traceparent}

    def nudge(self, *, reread: bool) -> None:
        """Plan again; with `reread`, after a look at the log and the lease."""
        self._reread |= reread
        self._bell.ring()

    def shut_down(self) -> None:
        self._workers.stop(notes.SHUT_DOWN)

    async def run(self) -> pb.Session:
        """Return the session as the last commit, which released the lease, left it."""
        try:
            await self._work()
        except TenureError as error:
            await self._fail(error.failure)
        except Exception:
            log.exception("the execution failed", extra=self.about)
            message = "the runner failed; its log has the details"
            await self._fail(pb.Failure(reason=pb.ERROR_REASON_INTERNAL, message=message))
        finally:
            try:
                await self._workers.stop_and_wait()
            finally:
                self._runtime.premises.mcp.release(self)
            if self._turn:
                self._turn.close()
            self._spans.end(self._journal.session)
        session = self._journal.session
        if session.status == pb.STATUS_FAILED:  # Its message may quote content.
            reason = pb.ErrorReason.Name(session.error.reason)
            log.warning("the session failed: %s", reason, extra=self.about)
        elif session.status == pb.STATUS_IDLE:  # One that waits is to cost no memory.
            self._runtime.folds.keep(Fold(session, self._journal.history, self._requests))
        return session

    async def _work(self) -> None:
        journal, standing = self._journal, self._runtime.standing
        await self._load()
        kit = await self._equip()
        recovery_input_id = self.lease.recovery_input_id
        if recovery_input_id and not plan.needs_recovery(journal.history, recovery_input_id):
            recovery_input_id = ""
        if recovery_input_id:
            log.info("taking the session over", extra=self.about)
            self._spans.end_predecessors(journal.session, journal.history)
        while not self.leaving:
            if COMPACTION in self._workers.collect() or self._reread:
                self._reread = False
                await journal.catch_up()
            if kit.basis != basis_of(journal.session):
                kit = await self._equip()
            situation = Situation(
                running=self._workers.running,
                intent_of=kit.tools.intent_of,
                max_steps=kit.agent.max_steps,
                now_ms=int(time.time() * 1000),
                uncommitted=journal.uncommitted,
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
                    await self._leave(leave)

    async def _load(self) -> None:
        journal, folds = self._journal, self._runtime.folds
        if (fold := await folds.take(self.lease)) is None:
            journal.session = await journal.read_session()
            fold = await patiently(lambda: folds.read(journal.session))
        journal.session, journal.history, self._requests = fold

    async def _equip(self) -> Kit:
        """Wait for MCP servers that are starting, unless the execution is about to end."""
        premises, journal = self._runtime.premises, self._journal
        config, directory = premises.config.current(), premises.directory_of(journal.session)
        mcp = premises.mcp.acquire(self, config, directory)
        for server in mcp.servers:
            if not server.tried.done():
                server.tried.add_done_callback(self._bell.ring)
            while not (
                server.tried.done()
                or journal.session.interrupt_requested
                or self._runtime.standing.draining
            ):
                await self._bell.wait()
                await journal.catch_up()
        return await patiently(lambda: premises.equip(journal.session, config, directory, mcp))

    async def _ask(self, ask: plan.Ask, kit: Kit) -> None:
        """Bring the system context up to date, then compact if need be, or else begin the turn."""
        session, history = self._journal.session, self._journal.history
        events, texts, epoch = ask.events, ask.texts, None
        latest_seq = session.last_seq + len(self._journal.uncommitted)
        nested = history.instruction_folders
        window = kit.agent.setup(session, history).budget.context if nested else 0
        observed = await kit.surroundings.observe(kit.missing_tools, nested, window)
        if change := prepare_context(history, observed.sources, latest_seq):
            events, texts = [change, *events], [change.context_updated.text, *texts]
            epoch = change.context_started.epoch if change.HasField("context_started") else None
        setup = kit.agent.setup(session, history, wrap_up=ask.wrap_up, epoch=epoch, files=ask.files)
        if session.budget.cost_usd:
            require_price(setup.model)
        if need := await self._compactor.need(history, setup, events, texts, ask.files):
            # A note is for the turn itself, which is planned again after the compaction.
            events = [event for event in events if not event.HasField("synthetic_added")]
            if await self._commit(events, pb.PHASE_CONTINUE, ask.traceparent):
                self._compact(need, setup)
            return

        turn = Turn(self._runtime.hub, session, history, setup, ask)
        if ask.step == 1 or observed.omissions != self._omissions:
            turn.started.turn_started.omissions.extend(observed.omissions)
        if session.status != pb.STATUS_BUSY:
            events = [status_event(pb.STATUS_BUSY), *events]
        contents = [] if setup.hash == history.setup_hash else [setup.content]
        if await self._commit([*events, turn.started], pb.PHASE_UNKNOWN, ask.traceparent, contents):
            self._omissions = observed.omissions
            self._turn, parent = turn, self._spans.begin_turn(session, history)
            builder = self._requests.builder(setup.request, history)
            body = await request_body(session.id, builder, history.messages, self._journal.stored)
            streaming = turn.stream(self._runtime.providers, body, builder.hash(), parent)
            self._workers.stream(turn, streaming, kit.tools)
            if ask.attempt == 1:
                metrics.turn_overhead.record(time.monotonic() - self._workers.idle_since)
            self._compactor.turn_started(session, turn.started.seq, history, setup, parent)
            kit.tools.forget_calls()

    async def _compact_on_request(self, kit: Kit) -> None:
        session, history = self._journal.session, self._journal.history
        if unsettled := self._compactor.unsettled(history):
            await self._commit([unsettled], pb.PHASE_CONTINUE)
        elif await self._commit([], pb.PHASE_CONTINUE):
            self._compact(Need.MANUAL, kit.agent.setup(session, history))

    def _compact(self, need: Need, setup: Setup) -> None:
        session, history = self._journal.session, self._journal.history
        parent = self._spans.between_turns(session, history.traceparent)
        self._workers.compact(
            self._compactor.compact(need, session.last_seq, history, setup, parent)
        )

    async def _start_calls(self, work: plan.Work, kit: Kit) -> None:
        session, history = self._journal.session, self._journal.history
        window = 0
        with suppress(TenureError):  # A user's command needs no model.
            window = kit.agent.setup(session, history).budget.context
        diffs = await kit.tools.add_diffs(work.events)
        if work.events and not await self._commit(work.events, work.phase, work.traceparent, diffs):
            return
        for call in work.calls:
            parent = self._spans.current_turn(session, history)
            run = partial(kit.tools.run, call, approved_diff(history, call))
            self._workers.call(call, partial(run, output_budget(window), parent))

    async def _wait(self, wait: plan.Wait) -> None:
        if wait.phase == pb.PHASE_CANCELLING:
            self._workers.stop(notes.INTERRUPTED)
        if self._journal.uncommitted:
            if (left_s := self._workers.commit_by - time.monotonic()) > 0:
                await self._bell.wait(left_s)
            else:
                await self._commit([], wait.phase)
        elif COMPACTION in self._workers.running:
            # The service writes too, and watchers hear of that through us.
            rang = await self._bell.wait(COMPACTION_POLL_S)
            self._reread |= not rang
        else:
            await self._bell.wait(wait.until_ms and wait.until_ms / 1000 - time.time())

    async def _leave(self, leave: plan.Leave) -> None:
        self.leaving = True
        self.leaving = await self._commit(leave.events, leave.phase)

    async def _fail(self, failure: pb.Failure) -> None:
        self.leaving = False
        await self._workers.stop_and_wait()
        self._workers.collect()
        while not self.leaving:
            await self._leave(plan.fail(self._journal.session, self._journal.history, failure))

    async def _commit(
        self,
        events: list[pb.Event],
        phase: Phase,
        traceparent: str | None = None,
        contents: Sequence[bytes] = (),
    ) -> bool:
        history = self._journal.history
        stamp(events, history.traceparent if traceparent is None else traceparent)
        finishes_turn = self._turn is not None and not history.in_turn
        return await self._journal.commit(
            events, phase, contents=contents, finishes_turn=finishes_turn
        )
