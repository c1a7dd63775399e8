"""Puts a runner together, and runs it until it is told to stop."""

import os
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from pathlib import Path

from tenure import v1 as pb
from tenure.concurrency import Background
from tenure.core.formats import new_runner_id
from tenure.home import home
from tenure.hosting.auth import service_credentials
from tenure.hosting.handlers import Served
from tenure.hosting.host import Host, announce_ready
from tenure.hosting.network import reachable
from tenure.hosting.workspace import workspace_name
from tenure.llm.catalogue import preload_listings
from tenure.llm.providers import Providers
from tenure.llm.tokens import load_vocabulary
from tenure.runner.compactor import CompactionClient
from tenure.runner.control import Control
from tenure.runner.dispatch import Dispatcher
from tenure.runner.execution import Runtime
from tenure.runner.executions import Executions
from tenure.runner.families import Families
from tenure.runner.file_cache import FileCache
from tenure.runner.folds import Folds
from tenure.runner.hub import Hub
from tenure.runner.link import OwnershipLink
from tenure.runner.peers import Peers
from tenure.runner.premises import Premises
from tenure.runner.readings import Readings
from tenure.runner.relays import Relays
from tenure.runner.runner_service import RunnerService
from tenure.runner.session_service import SessionService
from tenure.runner.tools.mcp_pool import McpPool
from tenure.runner.watch import Sources
from tenure.store.log import Log
from tenure.store.tokens import Role, Tokens
from tenure.v1 import runner_service_pb2, session_service_pb2

SESSION_SERVICE = session_service_pb2.DESCRIPTOR.services_by_name["SessionService"]
RUNNER_SERVICE = runner_service_pb2.DESCRIPTOR.services_by_name["RunnerService"]


async def serve_runner(
    host: Host,
    address: str,
    advertised_host: str,
    ownership_address: str,
    compaction_address: str,
    default_roots: Sequence[str],
    local: bool,
) -> None:
    config = host.config.current()
    owner_id, workspace = new_runner_id(), workspace_name(config)
    roots = [os.path.realpath(Path(r).expanduser()) for r in config.runner.roots or default_roots]
    if preload_listings(config):  # Tokens are counted only where a window is known.
        load_vocabulary()

    async with AsyncExitStack() as stack:
        credentials = await stack.enter_async_context(
            service_credentials(Tokens(host.database), host.stopping)
        )
        channel = await stack.enter_async_context(host.dial(ownership_address, spread=True))
        to_compaction = await stack.enter_async_context(host.dial(compaction_address, spread=True))
        providers = await stack.enter_async_context(aclosing(Providers()))
        background = Background()
        peers = await stack.enter_async_context(aclosing(Peers(host.dial, credentials, background)))
        await stack.enter_async_context(background)
        listener = await stack.enter_async_context(host.listen(address))

        identity = pb.AttachRequest(
            owner_id=owner_id,
            workspace=workspace,
            address=reachable(listener.address, advertised_host),
            capacity=config.runner.capacity,
        )
        link = OwnershipLink(channel, credentials, identity)
        hub = Hub()

        def committed(session: pb.Session, events: Sequence[pb.Event]) -> None:
            hub.announce(session, events)
            families.hear(session, events)

        log = Log(host.database, committed, lambda: executions.is_busy())
        relays = Relays(owner_id, hub, log.sessions, peers)
        mcp = McpPool(background, config, per_directory=local)
        premises = Premises(host.config, workspace, roots, str(home()), log, mcp, FileCache())
        compaction = CompactionClient(to_compaction, credentials, background)
        folds = Folds(log, workspace, background)
        runtime = Runtime(log, providers, link, hub, folds, premises, compaction)
        executions: Executions = Executions(
            runtime, link, background, lambda each: dispatcher.wake(each)
        )
        dispatcher: Dispatcher = Dispatcher(link, peers, relays, folds, background, executions)
        control = Control(log, dispatcher)
        families: Families = Families(log, control, premises, background)

        sources = Sources(hub, log.sessions, log.events, relays.track)
        for_clients = SessionService(log, control, premises), Readings(log, sources, premises)
        for_runners = RunnerService(
            owner_id, executions, control, premises, replace(sources, on_follow=lambda _: None)
        )
        await listener.start(
            Served(SESSION_SERVICE, for_clients, [Role.CLIENT]),
            Served(RUNNER_SERVICE, [for_runners], [Role.SERVICE]),
        )

        async def announce() -> None:
            await link.attached.wait()
            announce_ready("runner", owner_id, listener.address)

        background.spawn(link.attach_forever(executions))
        background.spawn(link.renew_forever(executions))
        background.spawn(link.doubt_forever(executions))
        background.spawn(relays.poll_forever(executions.session_ids))
        background.spawn(families.scan_forever())
        background.spawn(announce())

        await host.stopping.wait()
        link.drain()
        await executions.drain(config.runner.drain_s, host.hurrying)
