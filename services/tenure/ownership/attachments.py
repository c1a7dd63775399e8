"""The runners whose streams end at this replica."""

import time
from dataclasses import dataclass, field

from tenure import v1 as pb
from tenure.concurrency import Bell
from tenure.store.runners import Runners, Sighting

# How long a runner has to attach again, to any replica, after its stream broke.
GRACE_S = 1
# How long an open stream counts if its replica dies with the runner, and so reports nothing.
VOUCH_S = 10
RECORD_EVERY_S = 1


@dataclass(eq=False)
class Attachment:
    runner: pb.AttachRequest
    heard_at: float = field(default_factory=time.monotonic)
    closed_at: float | None = None
    recorded: bool = False
    leases: list[pb.Lease] = field(default_factory=list)
    has_news: Bell = field(default_factory=Bell)

    def sighting(self, now: float) -> Sighting:
        runner, is_open = self.runner, self.closed_at is None
        return Sighting(
            id=runner.owner_id,
            workspace=runner.workspace,
            address=runner.address,
            capacity=runner.capacity if is_open else 0,
            attachment=runner.attachment,
            silent_s=now - self.heard_at,
            attached_for_s=VOUCH_S if self.closed_at is None else self.closed_at + GRACE_S - now,
        )


class Attachments:
    def __init__(self, runners: Runners, changed: Bell) -> None:
        self._runners = runners
        self._changed = changed
        self._record_at = 0.0
        self.by_owner: dict[str, Attachment] = {}

    def open(self, runner: pb.AttachRequest) -> Attachment:
        attachment = Attachment(runner)
        known = self.by_owner.get(runner.owner_id)
        if known is None or known.runner.attachment <= runner.attachment:
            self.by_owner[runner.owner_id] = attachment
        self._record_soon()
        return attachment

    def hear(self, attachment: Attachment, heartbeat: pb.AttachRequest) -> None:
        attachment.heard_at = time.monotonic()
        if heartbeat.capacity != attachment.runner.capacity:
            attachment.runner.capacity = heartbeat.capacity
            self._record_soon()
        if attachment.recorded:
            attachment.has_news.ring()

    def close(self, attachment: Attachment) -> None:
        attachment.closed_at = time.monotonic()
        self._record_soon()

    async def record(self) -> None:
        """Tell Postgres, and so the other replicas, who is attached here."""
        now = time.monotonic()
        if now < self._record_at or not self.by_owner:
            return
        self._record_at = now + RECORD_EVERY_S
        attachments = list(self.by_owner.values())
        closed = {attachment for attachment in attachments if attachment.closed_at is not None}
        await self._runners.record([attachment.sighting(now) for attachment in attachments])
        for attachment in attachments:
            owner_id = attachment.runner.owner_id
            if attachment in closed and self.by_owner[owner_id] is attachment:
                del self.by_owner[owner_id]
            elif not attachment.recorded:  # Its first answer tells a runner that it can get work.
                attachment.recorded = True
                attachment.has_news.ring()

    def _record_soon(self) -> None:
        self._record_at = 0.0
        self._changed.ring()
