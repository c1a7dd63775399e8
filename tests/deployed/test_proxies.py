"""What a balancer and a pooler could break."""

import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tenure import v1 as pb
from tenure.rpc import bearer
from tenure.runner.watch import HEARTBEAT_S
from tenure.testing import Gate, Reply
from tenure.v1.session_service_pb2_grpc import SessionServiceStub
from tests.chaos.soak import soak
from tests.deployed.proxies import ProxiedCluster
from tests.support.chat import Chat
from tests.support.cluster import NOT_SERVING, SERVING, health_of
from tests.support.waiting import eventually


async def test_a_short_soak_behind_proxies_breaks_no_promise(tmp_path):
    # This seed freezes the compaction service, and kills a runner, Postgres and a replica.
    report = await soak(tmp_path, seed=470, faults=4, sessions=10, cluster_class=ProxiedCluster)
    assert report.violations == []
    assert report.events["answer_ended"] > 0


async def test_an_idle_watch_outlives_the_balancers_idle_timeout(new_cluster, model, directory):
    cluster = new_cluster(cluster_class=ProxiedCluster, idle_timeout=f"{HEARTBEAT_S + 2}s")
    async with (
        cluster.client() as client,
        grpc.aio.insecure_channel(cluster.runners[0].address) as channel,
    ):
        chat = await Chat.create(client, model, directory)
        # Raw, since the client would hide a cut.
        watch = SessionServiceStub(channel).Watch(metadata=bearer(cluster.token))
        await watch.write(pb.WatchRequest(follow=[pb.Follow(session_id=chat.id, after_seq=-1)]))
        await watch.read()

        silent = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        await silent.read()
        with pytest.raises(grpc.aio.AioRpcError):
            await silent.read()

        await chat.prompt("still there?", resume=False)
        while not (frame := await watch.read()).updates:
            pass
        assert frame.updates[0].event.input_admitted.input.text == "still there?"


async def test_a_run_outlives_the_runner_that_streams_it(new_cluster, model, directory):
    cluster = new_cluster(cluster_class=ProxiedCluster)
    async with cluster.client() as client:
        chat, said = await Chat.create(client, model, directory), []
        chat.script(Reply("cut", Gate()), "whole")
        async for update in client.run(chat.id, "go"):
            said += filter(None, [update.delta.text])
            if update.delta.text == "cut":
                cluster.runners[0].kill()
                await cluster.runners[0].start()
    assert said == ["cut", "whole"]


async def test_the_balancer_passes_over_a_runner_that_drains_or_freezes(
    new_cluster, model, directory
):
    def answers():
        return {health_of(owner.address) for _ in range(4)}

    cluster = new_cluster(runners=2, cluster_class=ProxiedCluster)
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply(gate := Gate(), "done"))
        await chat.prompt()
        await gate.reached()
        owner = cluster.runner((await chat.get()).owner_id)
        own_address = cluster.backends["runner"][cluster.runners.index(owner)]
        owner.process.terminate()
        await eventually(lambda: health_of(own_address) == NOT_SERVING)
        await eventually(lambda: answers() == {SERVING})
        assert owner.alive
        gate.open()
        await chat.settled()
        await owner.exit_code()

    async with grpc.aio.insecure_channel(owner.address) as channel:
        stream = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        await stream.read()
        cluster.other_than(owner).send(signal.SIGSTOP)
        with pytest.raises(grpc.aio.AioRpcError):
            await stream.read()
