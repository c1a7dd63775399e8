"""One runner under load: at its capacity and past it, with sessions that wait, and with none."""

import asyncio
import time

import psutil

from tenure import v1 as pb
from tenure.testing import Call, Reply, ScriptedModel
from tests.benchmarks.common import benchmark, megabytes, peak_growth_mb
from tests.benchmarks.compare.processes import cpu_seconds
from tests.benchmarks.compare.servers import model_server
from tests.benchmarks.compare.workloads import Workload
from tests.support.chat import Chat
from tests.support.cluster import Cluster
from tests.support.shell import Shell

SLOW = Workload(sessions=2500, steps=2, deltas=300, pace_ms=100)  # Outlasts their start.
AT_ONCE = 100
WAITING = (1000, 11_000)  # The first thousand warm the runner up.
IDLE_S = 20


async def streaming(postgres, folder):
    with model_server() as model:
        config = f'model = "bench/m"\n[providers.bench]\nbase_url = "{model.url}/v1"\n'
        config += "models.m.context = 200000"  # So that tokens are counted, as they usually are.
        with Cluster(folder, postgres.new_database(), config).start(runners=1) as cluster:
            prompts = {f"s{n}": SLOW.prompt(f"s{n}", folder / "work") for n in range(SLOW.sessions)}
            held, characters, before = [], [], megabytes(cluster.runners[0])

            async def run(session_id):
                await client.create_session(folder / "work", session_id=session_id)
                updates = client.run(session_id, prompts[session_id])
                characters.append(sum([len(update.delta.text) async for update in updates]))

            async def count_leases():
                while len(characters) < SLOW.sessions:
                    query = "select count(*) from session_execution"
                    held.append((await asyncio.to_thread(cluster.sql, query))[0][0])
                    await asyncio.sleep(1)

            async with cluster.client() as client:
                work = asyncio.gather(count_leases(), *map(run, prompts))
                [growth] = await peak_growth_mb(cluster.runners, work)
            sessions = model.stats()["sessions"].values()
            assert {session["requests"] for session in sessions} == {SLOW.steps}
            assert sum(characters) == sum(session["chars"] for session in sessions)
            assert not cluster.logs(), cluster.logs()  # A lease that is lost is logged.
            print(f"{SLOW.sessions} slow sessions: {max(held)} at once, {before + growth:.0f} MB")


async def waiting(postgres, folder):
    with (
        ScriptedModel(lambda _: Reply(calls=[Call("bash", command="true")])) as model,
        Cluster(folder, postgres.new_database(), model.config()).start(runners=1) as cluster,
    ):
        async with cluster.client() as client:

            async def ask():
                chat = await Chat.create(client, model, folder)
                await chat.run(auto_approve=False)
                await chat.settled(pb.STATUS_WAITING)

            for count in range(AT_ONCE, WAITING[-1] + 1, AT_ONCE):
                await asyncio.gather(*(ask() for _ in range(AT_ONCE)))
                model.requests.clear()
                if count in WAITING:
                    [(leases,)] = cluster.sql("select count(*) from session_execution")
                    print(f"{count} wait: {leases} leases, {megabytes(cluster.runners[0]):.1f} MB")


def idle(folder):
    tenure = Shell(folder / "home", folder)
    try:
        tenure("up")
        supervisor = psutil.Process(tenure.json("status")[0]["services"][0]["pid"]).ppid()
        time.sleep(5)
        before = cpu_seconds(supervisor)
        time.sleep(IDLE_S)
        print(f"an idle stack: {(cpu_seconds(supervisor) - before) / IDLE_S:.1%} of a core")
    finally:
        tenure("down")


async def main(postgres, folder):
    idle(folder)
    await streaming(postgres, folder / "streaming")
    await waiting(postgres, folder / "waiting")


if __name__ == "__main__":
    benchmark(main)
