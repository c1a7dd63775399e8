"""What 10,000 sessions that wait for an approval cost a runner."""

import asyncio
import tempfile
from pathlib import Path

import psutil

from tenure import v1 as pb
from tenure.testing import Call, Reply, ScriptedModel
from tests.support.chat import Chat
from tests.support.cluster import Cluster, Postgres

AT_ONCE = 100
REPORTED = (1000, 11_000)  # The first thousand warm the runner up.


async def main(folder):
    with (
        Postgres(folder / "postgres") as postgres,
        ScriptedModel(lambda _: Reply(calls=[Call("bash", command="true")])) as model,
        Cluster(folder, postgres.new_database(), model.config()).start(runners=1) as cluster,
    ):
        runner = psutil.Process(cluster.runners[0].process.pid)
        async with cluster.client() as client:

            async def ask():
                chat = await Chat.create(client, model, folder)
                await chat.run(auto_approve=False)
                await chat.settled(pb.STATUS_WAITING)

            for waiting in range(AT_ONCE, REPORTED[-1] + 1, AT_ONCE):
                await asyncio.gather(*(ask() for _ in range(AT_ONCE)))
                model.requests.clear()
                if waiting in REPORTED:
                    [(leases,)] = cluster.sql("select count(*) from session_execution")
                    megabytes = runner.memory_info().rss / 1e6
                    print(f"{waiting} waiting: {leases} leases, {megabytes:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="tenure-") as scratch:
        asyncio.run(main(Path(scratch)))
