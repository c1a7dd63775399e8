"""Puts an ownership replica together, and runs it until it is told to stop."""

from tenure.concurrency import Background
from tenure.core.ids import new_id
from tenure.hosting.handlers import Served
from tenure.hosting.host import Host, announce_ready
from tenure.ownership.scanner import Scanner
from tenure.ownership.service import OwnershipService
from tenure.store.leases import Leases
from tenure.store.tokens import Role
from tenure.v1 import ownership_service_pb2

OWNERSHIP_SERVICE = ownership_service_pb2.DESCRIPTOR.services_by_name["OwnershipService"]


async def serve_ownership(host: Host, address: str) -> None:
    leases = Leases(host.database, host.config.current().ownership.lease_ms)
    scanner = Scanner(host.database, leases)
    # The scan ends first, so the streams that this replica's stop breaks are not reported.
    async with host.listen(address) as listener, Background() as background:
        await listener.start(
            Served(OWNERSHIP_SERVICE, [OwnershipService(leases, scanner)], [Role.SERVICE])
        )
        background.spawn(scanner.scan_forever())
        announce_ready("ownership", new_id("ownership"), listener.address)
        await host.stopping.wait()
