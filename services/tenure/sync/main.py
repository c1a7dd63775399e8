"""Puts a sync replica together, and runs it until it is told to stop."""

from functools import partial

import grpc

from tenure import v1 as pb
from tenure.concurrency import Background
from tenure.core.errors import TenureError
from tenure.core.ids import new_id
from tenure.hosting.auth import service_credentials
from tenure.hosting.handlers import Served
from tenure.hosting.host import Host, announce_ready
from tenure.hosting.telemetry import traced
from tenure.hosting.workspace import workspace_name
from tenure.rpc import Metadata, decode_error
from tenure.store.exchange import Exchange
from tenure.store.log import Log
from tenure.store.runners import Runners
from tenure.store.tokens import Role, Tokens
from tenure.store.validating import LogValidators
from tenure.sync.custody import Custody
from tenure.sync.followers import Followers
from tenure.sync.replayer import Replayer
from tenure.sync.service import OTHER_ROLES, SyncService
from tenure.sync.sides import Here
from tenure.v1 import sync_service_pb2
from tenure.v1.runner_service_pb2_grpc import RunnerServiceStub

SYNC_SERVICE = sync_service_pb2.DESCRIPTOR.services_by_name["SyncService"]
WELCOME_S = 10


async def serve_sync(host: Host, address: str) -> None:
    replica_id, workspace = new_id("sync"), workspace_name(host.at_start)
    log, exchange = Log(host.database), Exchange(host.database)
    async with (
        service_credentials(Tokens(host.database), host.stopping) as credentials,
        Background() as background,
        host.listen(address) as listener,
    ):
        welcome = partial(_welcome, host, credentials, workspace)
        validators = LogValidators(log.events)
        custody = Custody(log, validators, workspace, welcome, background)
        replayer = Replayer(log, exchange, validators, workspace)
        here = Here(log, exchange, replayer, custody, workspace)
        followers = Followers(replica_id, log.links, here, host.config, background)
        service = SyncService(here, host.config, log.links, followers)
        await listener.start(Served(SYNC_SERVICE, [service], [Role.CLIENT], OTHER_ROLES))
        background.spawn(followers.keep_forever())
        announce_ready("sync", replica_id, listener.address)
        await host.stopping.wait()


async def _welcome(
    host: Host, credentials: Metadata, workspace: str, request: pb.WelcomeRequest
) -> pb.WelcomeResponse:
    """Only a runner sees the workspace's files and keys."""
    address = await Runners(host.database).any_address(workspace)
    if address is None:
        message = f"no runner of the workspace {workspace} is up"
        raise TenureError(pb.ERROR_REASON_SERVICE_UNAVAILABLE, message)
    async with host.dial(address) as channel:
        try:
            return await RunnerServiceStub(channel).Welcome(
                request, metadata=traced(credentials), timeout=WELCOME_S
            )
        except grpc.aio.AioRpcError as error:
            raise decode_error(error, address) from None
