"""Time from a runner's death to its sessions' next model requests, with default settings."""

import asyncio
import signal
import statistics
import time

from tenure.testing import Gate, Reply, ScriptedModel
from tests.benchmarks.common import benchmark
from tests.support.chat import Chat
from tests.support.cluster import Cluster
from tests.support.waiting import eventually

CASES = [  # Sessions, signal, runs.
    (1, signal.SIGKILL, 5),
    (500, signal.SIGKILL, 3),
    (1, signal.SIGSTOP, 3),
]


async def takeover_s(postgres, folder, sessions, signum):
    with (
        ScriptedModel(lambda _: Reply("never ends", Gate())) as model,
        Cluster(folder, postgres.new_database(), model.config()).start(runners=1) as cluster,
    ):
        async with cluster.client() as client:
            chats = [await Chat.create(client, model, folder) for _ in range(sessions)]
            await asyncio.gather(*(chat.prompt() for chat in chats))
            await eventually(lambda: len(model.requests) == sessions)
        await cluster.new_runner().start()

        signalled_at = time.monotonic()
        cluster.runners[0].send(signum)
        await eventually(lambda: len(model.requests) == 2 * sessions, timeout_s=60)
        assert {request.session_id for request in model.requests[sessions:]} == {
            c.id for c in chats
        }
        return model.requests[-1].received_at - signalled_at


async def main(postgres, folder):
    for sessions, signum, runs in CASES:
        name = f"{signum.name}, {sessions} session{'s' * (sessions > 1)}"
        times = [
            await takeover_s(postgres, folder / f"{name} {run}", sessions, signum)
            for run in range(runs)
        ]
        print(f"{name}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")


if __name__ == "__main__":
    benchmark(main)
