"""`OwnershipService`. The proto documents the calls."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.ids import check_name
from tenure.ownership.attachments import Attachment
from tenure.ownership.scanner import Scanner
from tenure.store.leases import Leases
from tenure.store.tokens import Caller

# More at once could pass gRPC's 4 MiB. The rest come with the next scan.
LEASES_PER_MESSAGE = 5000


class OwnershipService:
    def __init__(self, leases: Leases, scanner: Scanner) -> None:
        self._leases = leases
        self._scanner = scanner

    async def attach(
        self, heartbeats: AsyncIterator[pb.AttachRequest], _: Caller
    ) -> AsyncGenerator[pb.AttachResponse]:
        runner = await anext(heartbeats, None)
        if runner is None:
            return
        check_name("owner_id", runner.owner_id)
        check_name("workspace", runner.workspace)
        attachment = self._scanner.attachments.open(runner)
        listening = asyncio.create_task(self._listen(attachment, heartbeats))
        listening.add_done_callback(attachment.has_news.ring)
        try:
            while await attachment.has_news.wait() and not listening.done():
                leases, attachment.leases = attachment.leases, []
                yield pb.AttachResponse(leases=leases[:LEASES_PER_MESSAGE])
        finally:
            listening.cancel()
            self._scanner.attachments.close(attachment)

    async def _listen(
        self, attachment: Attachment, heartbeats: AsyncIterator[pb.AttachRequest]
    ) -> None:
        async for heartbeat in heartbeats:
            self._scanner.attachments.hear(attachment, heartbeat)

    async def acquire(self, request: pb.AcquireRequest, _: Caller) -> pb.AcquireResponse:
        asked = {check_name("session_ids", session_id) for session_id in request.session_ids}
        leases = await self._scanner.place(request.owner_id)
        if rest := asked.difference(lease.session_id for lease in leases):
            leases = leases + await self._leases.of_sessions(list(rest))
        return pb.AcquireResponse(leases=leases)

    async def renew(self, request: pb.RenewRequest, _: Caller) -> pb.RenewResponse:
        held, lease_ms = await self._leases.renew(check_name("owner_id", request.owner_id))
        return pb.RenewResponse(execution_ids=held, lease_ms=lease_ms)

    async def release(self, request: pb.ReleaseRequest, _: Caller) -> pb.ReleaseResponse:
        execution_id = check_name("execution_id", request.execution_id)
        if await self._leases.end(execution_id, check_name("owner_id", request.owner_id)):
            self._scanner.scan_soon()
        return pb.ReleaseResponse()

    async def list_leases(self, request: pb.ListLeasesRequest, _: Caller) -> pb.ListLeasesResponse:
        items = limits.page_items(request.page_size)
        after = request.page_token and check_name("page_token", request.page_token)
        leases = await self._leases.page(after, items + 1)
        next_page_token = leases[items - 1].session_id if len(leases) > items else ""
        return pb.ListLeasesResponse(leases=leases[:items], next_page_token=next_page_token)

    async def recover(self, request: pb.RecoverRequest, _: Caller) -> pb.RecoverResponse:
        return pb.RecoverResponse(session_ids=await self._scanner.recover())
