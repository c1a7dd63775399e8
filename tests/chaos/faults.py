"""What can go wrong. Each fault mends itself before it returns."""

import asyncio
import signal
from collections import Counter


class Faults:
    def __init__(self, sites, postgres, rng, lease_s):
        clusters = [site.cluster for site in sites]
        self._links = {runner: links for site in sites for runner, links in site.links.items()}
        self._targets = {  # By the last word of a fault's name.
            "runner": list(self._links),
            "replica": [each for cluster in clusters for each in cluster.replicas],
            "compactor": [each for cluster in clusters for each in cluster.compactors],
            "sync": [site.sync_service for site in sites],
            "peer": [site.entrance for site in sites],
            "postgres": [postgres],
        }
        self._rng, self._lease_s = rng, lease_s
        self.done = Counter()

    async def inflict(self, count):
        """Start faults one after another. Those on different targets overlap."""
        under_way = {}
        for _ in range(count):
            kind = self._rng.choice(KINDS)
            target = self._rng.choice(self._targets[kind.rpartition("_")[2]])
            # As likely to be shorter than the grace or the lease as to be longer.
            seconds = self._rng.choice([0.3, 1.5, self._lease_s + 1])
            await asyncio.sleep(self._rng.uniform(0.2, 2))
            if target in under_way:
                await under_way[target]
            under_way[target] = asyncio.create_task(getattr(self, kind)(target, seconds))
            self.done[kind] += 1
        await asyncio.gather(*under_way.values())

    async def kill_runner(self, service, _):
        service.kill()
        await self._start(service)

    async def stop_runner(self, service, _):
        await service.terminate()
        await self._start(service)

    async def freeze_runner(self, service, seconds):
        service.send(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        service.send(signal.SIGCONT)

    kill_replica = kill_compactor = kill_sync = kill_runner
    freeze_replica = freeze_compactor = freeze_sync = freeze_runner

    async def cut_database_of_runner(self, runner, seconds):
        await _break(self._links[runner][:1], "cut", seconds)

    async def cut_ownership_of_runner(self, runner, seconds):
        await _break(self._links[runner][1:], "cut", seconds)

    async def silence_runner(self, runner, seconds):
        await _break(self._links[runner], "stall", seconds)

    async def cut_peer(self, entrance, seconds):
        await _break([entrance], "cut", seconds)

    async def silence_peer(self, entrance, seconds):
        await _break([entrance], "stall", seconds)

    async def crash_postgres(self, postgres, seconds):
        await asyncio.to_thread(postgres.stop)
        await asyncio.sleep(seconds / 2)
        await asyncio.to_thread(postgres.start)

    async def _start(self, service):
        """Like a supervisor: a service that finds no database at its start exits."""
        while True:
            try:
                return await service.start()
            except AssertionError:
                assert "cannot reach the database" in service.log.read_text().splitlines()[-1]


async def _break(proxies, how, seconds):
    for proxy in proxies:
        getattr(proxy, how)()
    await asyncio.sleep(seconds)
    for proxy in proxies:
        proxy.mend()


KINDS = [
    "kill_runner",
    "stop_runner",
    "freeze_runner",
    "cut_database_of_runner",
    "cut_ownership_of_runner",
    "silence_runner",
    "kill_replica",
    "freeze_replica",
    "kill_compactor",
    "freeze_compactor",
    "kill_sync",
    "freeze_sync",
    "cut_peer",
    "silence_peer",
    "crash_postgres",
]
