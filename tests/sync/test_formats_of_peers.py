"""No deployment is left to run a log of a later format than it knows."""

import grpc
import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core.formats import FORMAT
from tenure.rpc import bearer
from tenure.testing import Call
from tenure.v1.sync_service_pb2_grpc import SyncServiceStub
from tests.sync.test_replay import FROM_THE_FUTURE, event


async def test_a_peer_that_names_no_format_gets_no_newer_log(laptop, chat, directory):
    (directory / "inner").mkdir()
    (directory / "inner/AGENTS.md").write_text("Be brief.")
    await chat.call(Call("read", path="inner/AGENTS.md"))
    as_peer = bearer(laptop.peer_token("cloud"))
    async with grpc.aio.insecure_channel(laptop.sync_service.address) as channel:
        stub = SyncServiceStub(channel)
        [frame] = [each async for each in stub.History(pb.HistoryRequest(), metadata=as_peer)]
        assert not frame.batches
        assert "needs a later release" in frame.problems[0].error.message
        with pytest.raises(grpc.aio.AioRpcError, match="needs a later release"):
            request = pb.HandOverRequest(session_id=chat.id, workspace="cloud")
            await stub.HandOver(request, metadata=as_peer)
    assert not (await chat.get()).copy


async def test_a_copy_from_a_later_release_grows_but_is_neither_run_nor_forked(laptop, cloud, chat):
    await cloud.syncing.replay([*await chat.events(), event(chat.id, 1, FROM_THE_FUTURE)], "laptop")
    await cloud.syncing.replay([event(chat.id, 2, synthetic_added={"text": "known"})], "laptop")
    copied = await cloud.sessions.get_session(chat.id)
    assert (copied.format, copied.last_seq) == (FORMAT + 1, 2)
    for taking in (
        cloud.seize(chat.id, laptop),
        cloud.sessions.fork(chat.id),
    ):
        with pytest.raises(TenureError, match="needs a later release") as refusal:
            await taking
        assert refusal.value.reason == pb.ERROR_REASON_UNDECODABLE
