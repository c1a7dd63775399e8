"""`SyncService` for Python."""

import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from functools import partial
from typing import Any

from tenure import v1 as pb
from tenure.client.connection import Connection
from tenure.client.endpoint import find_endpoint
from tenure.client.retries import Patience
from tenure.core.errors import TenureError
from tenure.core.formats import FORMAT
from tenure.rpc import Tls, decode_error, streamed
from tenure.v1.sync_service_pb2_grpc import SyncServiceStub

REPLAY_S = 300


class SyncClient(Connection):
    """Without an address, uses `TENURE_SYNC_ADDRESS`, `TENURE_ADDRESS` or the local stack."""

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        tls: Tls | None = None,
        patience_s: float = 30,
    ) -> None:
        super().__init__(partial(find_endpoint, address, token, tls, of_sync=True), patience_s)
        self._stub = SyncServiceStub(self._channel.for_stubs())

    async def start(self, *peers: str) -> list[pb.Link]:
        """Follow these peers, or all."""
        return list((await self._call(self._stub.Start, pb.StartRequest(peers=peers))).links)

    async def stop(self, *peers: str) -> list[pb.Link]:
        return list((await self._call(self._stub.Stop, pb.StopRequest(peers=peers))).links)

    async def status(self) -> pb.GetSyncStatusResponse:
        return await self._call(self._stub.GetSyncStatus, pb.GetSyncStatusRequest())

    async def steal(
        self,
        session_id: str,
        peer: str = "",
        *,
        directory: str | os.PathLike[str] = "",
        force: bool = False,
    ) -> AsyncGenerator[pb.MoveProgress]:
        """Move a session here. The last progress has it."""
        request = pb.StealRequest(
            session_id=session_id,
            workspace=(await self.status()).workspace,
            peer=peer,
            directory=os.path.abspath(directory) if directory else "",
            force=force,
        )
        async for progress in self._move(self._stub.Steal, request):
            yield progress

    def push(
        self, session_id: str, peer: str, *, directory: str | os.PathLike[str] = ""
    ) -> AsyncGenerator[pb.MoveProgress]:
        """Move a session to a peer. `directory` is a path there."""
        request = pb.PushRequest(session_id=session_id, peer=peer, directory=os.fspath(directory))
        return self._move(self._stub.Push, request)

    def history(
        self, known: dict[str, int] | None = None, *, session_ids: Iterable[str] = ()
    ) -> AsyncGenerator[pb.HistoryResponse]:
        request = pb.HistoryRequest(known=known, session_ids=session_ids, format=FORMAT)
        return self._stream(self._stub.History, request)

    async def stage(self, pieces: Iterable[pb.ContentPiece]) -> None:
        await self._call(self._stub.StageContent, pb.StageContentRequest(contents=pieces))

    async def replay(
        self, events: Iterable[pb.Event], owner: str = "", contents: Iterable[pb.ContentPiece] = ()
    ) -> pb.ReplayResponse:
        """Without an owner, the events are passed on, whoever wrote them."""
        request = pb.ReplayRequest(events=events, owner=owner, contents=contents, relayed=not owner)
        return await self._call(self._stub.Replay, request, timeout_s=REPLAY_S)

    async def _move(self, method: Any, request: object) -> AsyncGenerator[pb.MoveProgress]:
        patience = Patience(self.patience_s)
        while True:
            generation = self._channel.generation
            try:
                async with aclosing(self._stream(method, request)) as responses:
                    async for response in responses:
                        yield response.progress
                return
            except TenureError as error:
                await patience.pause_or_raise(error)
                self._channel.try_elsewhere(generation)

    def _stream(self, method: Any, request: object) -> AsyncGenerator[Any]:
        self._channel.find_again()
        call = partial(method, request, metadata=self._metadata())
        return streamed(call, partial(decode_error, address=self._address))
