"""A deployment of the last release is upgraded service by service, under load."""

import asyncio
from functools import partial
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.support.load import Load, Worker
from tests.upgrade.live.release import OLD_PYTHON, OldCluster, old_database, operator, upgrade

pytestmark = pytest.mark.timeout(400)


class OldClientWorker(Worker):
    def __init__(self, cluster, *arguments):
        super().__init__(*arguments)
        self._cluster = cluster

    async def work(self, stopping):
        address = ",".join(runner.address for runner in self._cluster.runners)
        program = [OLD_PYTHON, Path(__file__).with_name("old_client.py")]
        process = await asyncio.create_subprocess_exec(
            *program, address, self._cluster.token, self.chat.id, stdin=PIPE, stdout=PIPE
        )
        try:
            while not stopping.is_set():
                text = f"input {self.rounds}"
                process.stdin.write(f"{text}\n".encode())
                input_id = (await process.stdout.readline()).decode().strip()
                assert input_id, "the old client has failed"
                self.acknowledged[input_id] = text
                self.rounds += 1
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()


def count(cluster, kind):
    return cluster.sql("select count(*) from session_event where type = %s", kind)[0][0]


@pytest.mark.parametrize(
    ("roles", "window"),
    [
        (["ownership", "compaction", "sync", "runner"], 6000),
        # A new runner's session would wait for a new compaction service, so here none needs one.
        (["runner", "sync", "compaction", "ownership"], 1_000_000),
    ],
    ids=["runners last", "runners first"],
)
async def test_no_call_fails_and_no_promise_breaks(
    new_cluster, postgres, model, tmp_path, monkeypatch, roles, window
):
    monkeypatch.setitem(model.windows, "model", window)
    url = old_database(postgres, tmp_path)
    config = f"[providers.scripted.models.model]\ncontext = {window}\noutput = 500\n"
    cluster = new_cluster(2, config, url, OldCluster, replicas=2, compactors=1)
    first, second = cluster.runners
    services = [*cluster.replicas, *cluster.compactors, await cluster.new_sync().start()]
    services += cluster.runners

    async with (
        cluster.client(first, second) as one,
        cluster.client(second, first) as other,
        cluster.client(first) as late,
        Load(model, tmp_path) as load,
    ):
        await load.add(one, sessions=5)
        await load.add(other, sessions=5)
        await load.add(one, sessions=1, worker_class=partial(OldClientWorker, cluster))
        await load.progress(2)
        await asyncio.to_thread(operator(tmp_path, url), "migrate")
        await load.progress(2)
        for service in sorted(services, key=lambda each: roles.index(each.role)):
            await upgrade(service)
            if service is first:
                await load.add(late, sessions=3)
            await load.progress(3)
            if service is first:  # Each release now runs the sessions of its own clients.
                formats = "select format, count(*) from session group by format order by format"
                assert cluster.sql(formats) == [(1, 11), (2, 3)]
        assert await load.violations(cluster) == []

    assert cluster.sql("select distinct format from session") == [(2,)]
    assert cluster.sql("select id from session_input where starts_with(id, 'continue_')") == []
    assert count(cluster, "compaction_failed") == 0
    assert (count(cluster, "compaction_ended") > 0) == (window == 6000)
