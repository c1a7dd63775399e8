"""Puts a compaction replica together, and runs it until it is told to stop."""

from contextlib import aclosing

from tenure.compaction.preparer import Preparer
from tenure.compaction.service import CompactionService
from tenure.concurrency import Background
from tenure.core.ids import new_id
from tenure.hosting.handlers import Served
from tenure.hosting.host import Host, announce_ready
from tenure.llm.providers import Providers
from tenure.llm.tokens import load_vocabulary
from tenure.store.log import Log
from tenure.store.prepared import PreparedSummaries
from tenure.store.tokens import Role
from tenure.v1 import compaction_service_pb2

COMPACTION_SERVICE = compaction_service_pb2.DESCRIPTOR.services_by_name["CompactionService"]


async def serve_compaction(host: Host, address: str) -> None:
    load_vocabulary()
    async with (
        aclosing(Providers()) as providers,
        Background() as background,
        host.listen(address) as listener,
    ):
        log = Log(host.database)
        preparer = Preparer(PreparedSummaries(host.database), log, background)
        service = CompactionService(log, host.config, providers, preparer)
        await listener.start(Served(COMPACTION_SERVICE, [service], [Role.SERVICE]))
        announce_ready("compaction", new_id("compaction"), listener.address)
        await host.stopping.wait()
