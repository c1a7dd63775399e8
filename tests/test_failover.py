"""Postgres fails over to a synchronous standby."""

import asyncio

import pytest

from tenure import v1 as pb
from tenure.store.commit import Commit
from tenure.store.database import open_database
from tenure.store.log import Log
from tests.support.cluster import NOT_SERVING, SERVING, health_of
from tests.support.load import Load
from tests.support.standby import Pair, configure, sql
from tests.support.waiting import eventually


@pytest.fixture
async def pair(tmp_path):
    with Pair(tmp_path) as started:
        await eventually(started.is_synchronous)
        yield started


async def has_readiness(services, status):
    def readiness():
        return asyncio.gather(*(asyncio.to_thread(health_of, each.address) for each in services))

    while set(await readiness()) != {status}:
        await asyncio.sleep(0.05)


async def test_a_promotion_under_load_loses_nothing(pair, new_cluster, model, tmp_path):
    cluster = new_cluster(runners=2, database_url=pair.url)
    cluster.database_url += "&target_session_attrs=read-write"  # For the checker.
    services = [*cluster.runners, *cluster.replicas]
    async with cluster.client() as client, Load(model, tmp_path) as load:
        await load.add(client, sessions=8)
        await load.progress()
        # The primary dies with commits that the standby has not got.
        configure(pair.standby, "primary_conninfo", "")
        await eventually(lambda: not pair.is_synchronous() and pair.waiting_for_standby())
        pair.primary.stop()
        await has_readiness(services, NOT_SERVING)  # Though the standby answers reads.
        pair.promote()
        await has_readiness(services, SERVING)
        await load.progress(2)
        assert await load.violations(cluster) == []


async def test_the_pool_leaves_a_server_that_has_become_read_only(pair):
    async with open_database(pair.url, pool_size=3) as database:
        await asyncio.gather(*(database.check_primary() for _ in range(3)))
        configure(pair.primary, "default_transaction_read_only", "on")
        pair.promote()
        await database.fetch("create table made_after_the_switch ()")
        reads = (database.fetch("select from made_after_the_switch") for _ in range(6))
        assert await asyncio.gather(*reads) == [[]] * 6


async def test_nothing_is_acknowledged_that_the_standby_lacks(pair):
    async def are_held_up(*tasks):
        def any_done():
            return any(task.done() for task in tasks)

        await eventually(lambda: any_done() or len(pair.waiting_for_standby()) == len(tasks))
        return not any_done()

    async def nothing_to_do(_):
        return None

    async with open_database(pair.url, pool_size=3) as database:
        log, created = Log(database), pb.SessionCreated(project="p", workspace="w", directory="/")
        session = await log.appender.append(
            Commit(pb.Session(id="s", last_seq=-1), [pb.Event(session_created=created)])
        )
        configure(pair.primary, "synchronous_standby_names", "absent")
        await eventually(lambda: not pair.is_synchronous())
        commit = Commit(session, [pb.Event(input_admitted={"input": {"id": "in", "text": "hi"}})])
        first = asyncio.create_task(log.appender.append(commit))
        assert await are_held_up(first)

        # Cancelling the wait leaves the commit in place, and Postgres calls that a success.
        [pid] = pair.waiting_for_standby()
        sql(pair.primary, f"select pg_cancel_backend({pid})")
        await eventually(lambda: database.fetch("select from session_input"))
        assert await are_held_up(first)

        repeat = asyncio.create_task(Log(database).appender.append(commit))
        made_already = asyncio.create_task(log.amend("s", None, nothing_to_do))
        assert await are_held_up(first, repeat, made_already)
        configure(pair.primary, "synchronous_standby_names", "*")
        await asyncio.gather(first, repeat, made_already)
