"""A deployment as one side of a transfer. This one and a peer answer to the same calls."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import grpc

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError, bad_request
from tenure.core.formats import FORMAT
from tenure.core.ids import SHA256, check_name
from tenure.core.summary import birth_of
from tenure.home import home
from tenure.hosting.config import Config
from tenure.hosting.network import dialling, is_loopback
from tenure.hosting.telemetry import traced
from tenure.rpc import bearer, check_token, decode_error, is_transient, open_channel, streamed
from tenure.store.exchange import Exchange
from tenure.store.log import Log
from tenure.sync.custody import Custody
from tenure.sync.feed import Feed, forced_moves
from tenure.sync.replayer import Replayer
from tenure.v1.sync_service_pb2_grpc import SyncServiceStub

LOCATE_S = 10
CALL_S = 300
# The receiver no longer holds what the sender took it to, as when a crash of its database has
# emptied the staged content. Sending again from where it now stands mends that.
OUT_OF_STEP = (pb.ERROR_REASON_SEQUENCE_GAP, pb.ERROR_REASON_CONTENT_NOT_FOUND)

Request = TypeVar("Request")
Response = TypeVar("Response")


class Side(Protocol):
    def history(self, request: pb.HistoryRequest) -> AsyncGenerator[pb.HistoryResponse]: ...
    async def stage(self, pieces: Sequence[pb.ContentPiece]) -> None: ...
    async def replay(self, request: pb.ReplayRequest) -> pb.ReplayResponse: ...
    async def locate(self, session_id: str) -> pb.LocateResponse: ...
    async def hand_over(self, request: pb.HandOverRequest) -> pb.Session: ...
    async def adopt(self, request: pb.AdoptRequest) -> pb.Session: ...


async def absorb(side: Side, frame: pb.HistoryResponse) -> list[pb.ReplayResponse | TenureError]:
    """What became of each of a frame's batches. A side that is away raises instead."""

    async def replay(batch: pb.Batch) -> pb.ReplayResponse | TenureError:
        request = pb.ReplayRequest(events=batch.events, previous_id=batch.previous_id, relayed=True)
        try:
            return await side.replay(request)
        except TenureError as error:
            return error

    if frame.contents:
        await side.stage(frame.contents)
    outcomes = await asyncio.gather(*map(replay, frame.batches))
    for outcome in outcomes:
        if isinstance(outcome, TenureError) and is_transient(outcome):
            raise outcome
    return outcomes


@dataclass(frozen=True)
class Here:
    """One project of this deployment."""

    log: Log
    exchange: Exchange
    replayer: Replayer
    custody: Custody
    workspace: str
    project: str = ""

    def history(self, request: pb.HistoryRequest) -> AsyncGenerator[pb.HistoryResponse]:
        for session_id in request.session_ids:
            check_name("session_ids", session_id)
        if not all(-1 <= seq < 2**62 for seq in request.known.values()):
            raise bad_request("a known seq must be from -1 on")
        return Feed(self.log, self.exchange, self.project, request).frames()

    async def stage(self, pieces: Sequence[pb.ContentPiece]) -> None:
        for piece in pieces:
            aligned = 0 <= piece.offset < limits.CONTENT_BYTES and piece.offset % limits.MIB == 0
            if not (SHA256.fullmatch(piece.hash) and aligned and len(piece.data) <= limits.MIB):
                raise bad_request("content has a SHA-256, at most 512 MiB, and pieces of 1 MiB")
        await self.exchange.stage(self.project, pieces)

    async def replay(self, request: pb.ReplayRequest) -> pb.ReplayResponse:
        if request.contents:
            await self.stage(request.contents)
        return await self.replayer.replay(self.project, request)

    async def locate(self, session_id: str) -> pb.LocateResponse:
        head = await self.log.sessions.find(session_id)
        found = pb.LocateResponse(
            workspace=self.workspace,
            runner_workspaces=await self.exchange.runner_workspaces(),
            format=FORMAT,
        )
        if head and head.session.project == self.project:
            found.session.CopyFrom(head.session)
            found.copy_id = birth_of(head.session)
        return found

    async def hand_over(self, request: pb.HandOverRequest) -> pb.Session:
        return await self.custody.hand_over(self.project, request)

    async def adopt(self, request: pb.AdoptRequest) -> pb.Session:
        return await self.custody.adopt(self.project, request)

    async def tell_of_splits(self, session: pb.Session, other: Side) -> bool:
        """The old owner of a session that was taken by force may not know. True if it did not."""
        frames = await forced_moves(self.log, self.exchange, session)
        outcomes = [each for frame in frames for each in await absorb(other, frame)]
        return any(isinstance(each, pb.ReplayResponse) and each.fork_id for each in outcomes)


class Peer:
    def __init__(self, config: Config, project: str, name: str) -> None:
        peer = config.peers.get(name)
        if peer is None or peer.project != project:
            message = f"config.toml has no [peers.{name[:128]}] for the project {project}"
            raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message)
        if not (peer.tls or config.mesh or is_loopback(peer.address)):
            message = f"peers.{name} is off loopback, so it needs `tls`, or `mesh = true`"
            raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message)
        path = home() / peer.token_file
        try:
            token = check_token(path.read_text("utf-8-sig", "replace"), f"{path} holds no token")
        except OSError as error:
            message = f"peers.{name}.token_file: {path} cannot be read: {error.strerror}"
            raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message) from None
        self._name, self._address, self._credentials = name, peer.address, bearer(token)
        self._channel = open_channel(peer.address, dialling(peer.tls))
        self._stub = SyncServiceStub(self._channel)

    async def aclose(self) -> None:
        await self._channel.close()

    def history(self, request: pb.HistoryRequest) -> AsyncGenerator[pb.HistoryResponse]:
        call = partial(self._stub.History, request, metadata=traced(self._credentials))
        return streamed(call, self._theirs)

    async def stage(self, pieces: Sequence[pb.ContentPiece]) -> None:
        await self._call(self._stub.StageContent, pb.StageContentRequest(contents=pieces))

    async def replay(self, request: pb.ReplayRequest) -> pb.ReplayResponse:
        return await self._call(self._stub.Replay, request)

    async def locate(self, session_id: str) -> pb.LocateResponse:
        return await self._call(
            self._stub.Locate, pb.LocateRequest(session_id=session_id), LOCATE_S
        )

    async def hand_over(self, request: pb.HandOverRequest) -> pb.Session:
        return (await self._call(self._stub.HandOver, request, None)).session

    async def adopt(self, request: pb.AdoptRequest) -> pb.Session:
        return (await self._call(self._stub.Adopt, request)).session

    async def _call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]",
        request: Request,
        timeout_s: float | None = CALL_S,
    ) -> Response:
        try:
            return await method(request, metadata=traced(self._credentials), timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            raise self._theirs(error) from None

    def _theirs(self, error: grpc.aio.AioRpcError) -> TenureError:
        decoded = decode_error(error, self._address)
        return TenureError(decoded.reason, f"peer {self._name}: {decoded}")
