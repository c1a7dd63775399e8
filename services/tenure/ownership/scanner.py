"""The scan: finds leases that have ended and sessions that wait, and places them."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from tenure import v1 as pb
from tenure.concurrency import Batcher, Bell
from tenure.core.errors import TenureError
from tenure.core.placement import MAX_WAKE_ATTEMPTS, Candidate, place
from tenure.core.summary import ACTIVE, status_event
from tenure.hosting import metrics
from tenure.hosting.telemetry import about_lease, context_of, tracer
from tenure.ownership.attachments import Attachments
from tenure.store.append import Appender, Refusal
from tenure.store.commit import Commit
from tenure.store.database import Database
from tenure.store.leases import Leases, Survey
from tenure.store.runners import Runners
from tenure.store.sessions import Sessions

SCAN_S = 0.25
# A grant passes over a session whose row is locked. Most locks are gone after this long.
REGRANT_S = 0.02
QUARANTINE_S = 1
# A runner that has missed two heartbeats may be frozen, and gets no new lease.
HEARD_WITHIN_S = 3.5
# A replica that has just started, stalled or found Postgres again revokes nothing for this long:
# runners and other replicas have had no chance to report.
SETTLE = timedelta(seconds=2)

log = logging.getLogger(__name__)


class Scanner:
    def __init__(self, database: Database, leases: Leases) -> None:
        self._database, self._leases = database, leases
        self._runners, self._sessions = Runners(database), Sessions(database)
        self._appender = Appender(database)
        self._due = Bell()
        self._rounds = Batcher(self._place_round, max_items=10_000)
        self._steady_since = self._scanned_at = datetime.fromtimestamp(0, UTC)  # Postgres's time.
        self._failures_seen = 0
        self.attachments = Attachments(self._runners, self._due)

    def scan_soon(self) -> None:
        self._due.ring()

    async def scan_forever(self) -> None:
        while True:
            try:
                await self.attachments.record()
                survey = await self._leases.survey(list(self.attachments.by_owner))
                await self._revoke_gone(survey)
                if placing := survey.runners_gone or survey.sessions_wait:
                    await self.recover()
                if placing or survey.owners_need_news:
                    await self._deliver()
            except TenureError as error:
                log.warning("%s", error)
            except Exception:
                log.exception("the scan failed")
            await self._due.wait(SCAN_S)

    async def recover(self) -> list[str]:
        if ended := await self._leases.reap():
            log.info("recovering %d sessions whose leases ended", len(ended))
            metrics.takeovers.add(len(ended))
        await self.place(preferred="")
        return ended

    async def place(self, preferred: str) -> list[pb.Lease]:
        """Grant what can be granted. Callers at the same time share a round."""
        return await self._rounds(preferred)

    async def _place_round(self, callers: list[str]) -> list[list[pb.Lease]]:
        granted: list[pb.Lease] = []
        asked_at = time.time()
        candidates, runners = await asyncio.gather(
            self._leases.candidates(), self._runners.loads(HEARD_WITHIN_S)
        )
        if hopeless := [each for each in candidates if each.wake_attempts >= MAX_WAKE_ATTEMPTS]:
            await asyncio.gather(*map(self._quarantine_if_possible, hopeless))
        candidates = [each for each in candidates if each.wake_attempts < MAX_WAKE_ATTEMPTS]
        if owners := place(candidates, runners, next(filter(None, callers), "")):
            granted = await self._leases.grant(owners)
            _observe(granted, candidates, asked_at)
            if len(granted) < len(owners) and any(callers):
                asyncio.get_running_loop().call_later(REGRANT_S, self.scan_soon)
        return [granted] * len(callers)

    async def _quarantine_if_possible(self, candidate: Candidate) -> None:
        """Others wait for this, so it leaves a session that is locked, gone or too new."""
        with suppress(TenureError, TimeoutError):
            await asyncio.wait_for(self._quarantine(candidate), QUARANTINE_S)

    async def _quarantine(self, candidate: Candidate) -> None:
        message = (
            f"the session was woken {MAX_WAKE_ATTEMPTS} times without finishing a turn, and may be "
            "what stops its runners; prompt or resume it to try again"
        )
        failure = pb.Failure(reason=pb.ERROR_REASON_QUARANTINED, message=message)
        session = (await self._sessions.head(candidate.session_id)).session
        # Read again, after the head: another replica may have failed it, and a prompt revived it.
        if session.status in ACTIVE and candidate in await self._leases.candidates():
            commit = Commit(session, [status_event(pb.STATUS_FAILED, failure)])
            if not isinstance(await self._appender.append(commit), Refusal):
                about = {"session_id": session.id, "traceparent": session.traceparent}
                log.warning("the session is quarantined", extra=about)
                await self._leases.give_up_recovery(session.id, message)

    async def _deliver(self) -> None:
        """Backs up every `Run` call, and reaches runners whose grant another replica made."""
        attached = self.attachments.by_owner
        leases = await self._leases.needing_attention(list(attached)) if attached else []
        for attachment in attached.values():
            if own := [lease for lease in leases if lease.owner_id == attachment.runner.owner_id]:
                attachment.leases = own
                attachment.has_news.ring()

    async def _revoke_gone(self, survey: Survey) -> None:
        last, steady_since = self._scanned_at, self._steady_since
        undisturbed = self._database.failures == self._failures_seen
        steady = undisturbed and last - steady_since >= SETTLE
        now = survey.now
        if steady and survey.runners_gone:
            now, gone = await self._runners.revoke_gone(last + SETTLE)
            for owner_id in gone:
                log.info("runner %s is gone", owner_id)
        if now - last > SETTLE or self._database.failures != self._failures_seen:
            self._steady_since, self._failures_seen = now, self._database.failures
        self._scanned_at = now


def _observe(granted: list[pb.Lease], candidates: list[Candidate], asked_at: float) -> None:
    """Each grant is a span in its session's trace, as long as the wait for it."""
    by_id = {candidate.session_id: candidate for candidate in candidates}
    for lease in granted:
        candidate = by_id[lease.session_id]
        since = asked_at - candidate.waited_s
        metrics.queue_wait.record(time.time() - since, {"tenure.workspace": candidate.workspace})
        if candidate.traceparent:
            parent = context_of(candidate.traceparent)
            tracer.start_span(
                "lease", parent, attributes=about_lease(lease), start_time=int(since * 1e9)
            ).end()
