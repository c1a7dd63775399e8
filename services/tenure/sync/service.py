"""`SyncService`. The proto documents the calls."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace

from tenure import v1 as pb
from tenure.core.errors import TenureError, bad_request
from tenure.core.formats import FIRST_FORMAT, FORMAT
from tenure.core.ids import check_name
from tenure.hosting.config_files import ConfigFile
from tenure.store.links import Links
from tenure.store.tokens import Caller, Role
from tenure.sync.followers import Followers
from tenure.sync.mover import Move
from tenure.sync.outcomes import logged
from tenure.sync.owners import find_owner
from tenure.sync.sides import Here, Peer, Side

# A call that is not named here needs a client's token.
OTHER_ROLES = {
    **dict.fromkeys(("History", "Replay", "StageContent"), (Role.CLIENT, Role.PEER)),
    **dict.fromkeys(("Locate", "HandOver", "Adopt"), (Role.PEER,)),
}


class SyncService:
    def __init__(self, here: Here, config: ConfigFile, links: Links, followers: Followers) -> None:
        self._here, self._config, self._links, self._followers = here, config, links, followers

    async def start(self, request: pb.StartRequest, caller: Caller) -> pb.StartResponse:
        names = list(request.peers) or self._peers_of(caller)
        if not names:
            message = f"config.toml has no [peers.NAME] for the project {caller.project}"
            raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message)
        for name in names:  # A mistake in the config is told now, and not only in the status.
            await self._peer(name, caller).aclose()
        await self._links.add(caller.project, names)
        self._followers.look_now()
        return pb.StartResponse(links=await self._status(caller))

    async def stop(self, request: pb.StopRequest, caller: Caller) -> pb.StopResponse:
        names = [check_name("peers", name) for name in request.peers]
        if unknown := set(names).difference(link.peer for link in await self._status(caller)):
            raise bad_request(f"there is no peer {min(unknown)}")
        await self._links.remove(caller.project, names)
        self._followers.look_now()
        return pb.StopResponse(links=await self._status(caller))

    async def get_sync_status(
        self, _: pb.GetSyncStatusRequest, caller: Caller
    ) -> pb.GetSyncStatusResponse:
        links = await self._status(caller)
        return pb.GetSyncStatusResponse(workspace=self._here.workspace, links=links, format=FORMAT)

    async def steal(
        self, request: pb.StealRequest, caller: Caller
    ) -> AsyncGenerator[pb.StealResponse]:
        async with AsyncExitStack() as stack:
            outcome = stack.enter_context(logged("steal", request.session_id))
            if request.workspace != self._here.workspace:
                raise bad_request(f"workspace must be this deployment's: {self._here.workspace}")
            if not (request.peer or request.force):
                raise bad_request("a steal needs a peer, unless it is forced")
            move = Move(check_name("session_id", request.session_id), request.directory)
            peer: Side | None
            if request.peer:
                peer = await stack.enter_async_context(aclosing(self._peer(request.peer, caller)))
            else:
                peers = []
                for name in self._peers_of(caller):
                    with suppress(TenureError):  # Its config is of no use, so it cannot be asked.
                        peers.append(self._peer(name, caller))
                        stack.push_async_callback(peers[-1].aclose)
                peer = await find_owner(request.session_id, self._of(caller), peers)
            reports = move.reports(move.steal(peer, self._of(caller), force=request.force))
            async for progress in await stack.enter_async_context(aclosing(reports)):
                outcome.see(progress)
                yield pb.StealResponse(progress=progress)

    async def push(
        self, request: pb.PushRequest, caller: Caller
    ) -> AsyncGenerator[pb.PushResponse]:
        with logged("push", request.session_id) as outcome:
            await self._here.log.sessions.head(request.session_id, caller.project)
            move = Move(request.session_id, request.directory)
            async with (
                aclosing(self._peer(request.peer, caller)) as peer,
                aclosing(move.reports(move.push(self._of(caller), peer))) as reports,
            ):
                async for progress in reports:
                    outcome.see(progress)
                    yield pb.PushResponse(progress=progress)

    def history(
        self, request: pb.HistoryRequest, caller: Caller
    ) -> AsyncGenerator[pb.HistoryResponse]:
        if caller.role is Role.PEER:
            request.format = request.format or FIRST_FORMAT
        return self._of(caller).history(request)

    async def replay(self, request: pb.ReplayRequest, caller: Caller) -> pb.ReplayResponse:
        with logged("replay", request.events[0].session_id if request.events else "") as outcome:
            if request.relayed:
                request.owner = caller.workspace
            elif caller.role is Role.PEER:
                _check_own(request.owner, caller)
            response = await self._of(caller).replay(request)
            outcome.text = f"done, the log ends at event {response.last_seq}"
            if response.fork_id:
                outcome.text += f", and what it had here is kept as {response.fork_id}"
            return response

    async def stage_content(
        self, request: pb.StageContentRequest, caller: Caller
    ) -> pb.StageContentResponse:
        await self._of(caller).stage(request.contents)
        return pb.StageContentResponse()

    async def locate(self, request: pb.LocateRequest, caller: Caller) -> pb.LocateResponse:
        return await self._of(caller).locate(request.session_id)

    async def hand_over(self, request: pb.HandOverRequest, caller: Caller) -> pb.HandOverResponse:
        _check_own(request.workspace, caller)
        return pb.HandOverResponse(session=await self._of(caller).hand_over(request))

    async def adopt(self, request: pb.AdoptRequest, caller: Caller) -> pb.AdoptResponse:
        return pb.AdoptResponse(session=await self._of(caller).adopt(request))

    def _of(self, caller: Caller) -> Here:
        return replace(self._here, project=caller.project)

    def _peer(self, name: str, caller: Caller) -> Peer:
        return Peer(self._config.current(), caller.project, name)

    def _peers_of(self, caller: Caller) -> list[str]:
        peers = self._config.current().peers
        return [name for name, peer in peers.items() if peer.project == caller.project]

    async def _status(self, caller: Caller) -> Sequence[pb.Link]:
        stopped = {n: pb.Link(peer=n, state=pb.LINK_STATE_STOPPED) for n in self._peers_of(caller)}
        return list((stopped | await self._links.reports(caller.project)).values())


def _check_own(workspace: str, caller: Caller) -> None:
    if workspace != caller.workspace:
        message = f"this token is for the workspace {caller.workspace}, not for {workspace[:128]!r}"
        raise TenureError(pb.ERROR_REASON_WRONG_OWNER, message)
