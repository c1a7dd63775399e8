"""Services and Postgres restart, and sessions do not notice."""

import asyncio
import itertools
import random

import psycopg

from tenure.testing import Gate, Reply
from tests.support.chat import Chat
from tests.support.cluster import Postgres
from tests.support.promises import broken_promises, effect
from tests.support.proxy import Proxy, through
from tests.support.waiting import eventually

UNDISTURBED = ["user", "assistant", "assistant"]


async def test_a_rolling_restart_fails_no_call_and_adds_no_message(new_cluster, model, tmp_path):
    cluster = new_cluster(runners=2, replicas=2)
    rng, words, restarted = random.Random(1), itertools.count(), asyncio.Event()

    def answer(request):
        if request.messages[-1]["role"] == "tool":
            return Reply("do", rng.uniform(0, 0.3), "ne")
        return Reply(
            "go", rng.uniform(0, 0.3), "ing ", calls=[effect(f"w{next(words)}", "sleep 0.1")]
        )

    async def converse(client, directory):
        directory.mkdir()
        chat, rounds = await Chat.create(client, model, directory), 0
        chat.script(answer)
        while not restarted.is_set():
            assert await chat.run() == "going done"
            await chat.get()
            rounds += 1
        assert await chat.kinds() == UNDISTURBED * rounds
        assert broken_promises(cluster, model, chat.id, {}, directory) == []

    async with cluster.client() as client, asyncio.TaskGroup() as group:
        for number in range(20):
            group.create_task(converse(client, tmp_path / str(number)))
        await eventually(lambda: len(model.requests) > 40)
        for service in [*cluster.replicas, *cluster.runners]:
            await service.terminate()
            await service.start()
        restarted.set()


async def test_past_the_drain_deadline_an_answer_is_asked_for_again(new_cluster, model, directory):
    cluster = new_cluster(runners=2, config="[runner]\ndrain_s = 0.1\n")
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply("too slow", held := Gate()), "done")
        await chat.prompt()
        await held.reached()
        await cluster.runner((await chat.get()).owner_id).terminate()
        await chat.settled()
    assert chat.requests[0].body == chat.requests[1].body


async def test_pooled_connections_may_end_between_turns(new_cluster, model, directory):
    cluster = new_cluster()
    async with cluster.client() as client:
        chat, gates = await Chat.create(client, model, directory), [Gate() for _ in range(3)]
        chat.script(*(Reply(gate, calls=[effect(f"w{n}")]) for n, gate in enumerate(gates)), "done")
        await chat.prompt(input_id="a", auto_approve=True)
        for gate in gates:
            await gate.reached()
            assert cluster.sql(
                "select pg_terminate_backend(pid) from pg_stat_activity"
                " where datname = current_database() and application_name = 'tenure'"
            )
            gate.open()
        await chat.settled()
        assert await chat.kinds() == ["user", *["assistant"] * 4]
    assert broken_promises(cluster, model, chat.id, {"a": "go"}, directory) == []


async def test_postgres_may_crash_in_a_commit(new_cluster, model, directory, tmp_path):
    with Postgres(tmp_path / "postgres") as own:
        cluster = new_cluster(database_url=own.new_database())
        async with cluster.client() as client:
            chat = await Chat.create(client, model, directory)
            chat.script(Reply("a", held := Gate(), calls=[effect("once")]), "b")
            running = asyncio.create_task(chat.run())
            await held.reached()
            blocker = psycopg.connect(cluster.database_url)
            blocker.execute("lock table session_event in share mode")
            held.open()
            await eventually(lambda: cluster.sql("select 1 from pg_locks where not granted"))
            own.stop()
            blocker.close()
            await eventually(lambda: "cannot reach the database" in cluster.logs())
            own.start()

            assert await running == "ab"
            assert await chat.kinds() == UNDISTURBED
        assert broken_promises(cluster, model, chat.id, {}, directory) == []


async def test_a_commit_whose_answer_is_lost_is_made_once(new_cluster, postgres, model, directory):
    cluster = new_cluster(runners=0)
    async with Proxy(postgres.socket) as link:
        await cluster.new_runner(TENURE_DATABASE_URL=through(link, cluster.database_url)).start()
        async with cluster.client() as client:
            kinds = [b"session_created", b"input_admitted", b"turn_started", b"tool_started"]
            for number, kind in enumerate([*kinds, b"tool_ended", b'"idle"']):
                (folder := directory / str(number)).mkdir()
                link.lose_answer_to = kind if number == 0 else None
                chat = await Chat.create(client, model, folder)
                link.lose_answer_to = kind if number > 0 else link.lose_answer_to
                await chat.call(effect("once"))
                assert link.lose_answer_to is None
                assert await chat.kinds() == UNDISTURBED
                assert broken_promises(cluster, model, chat.id, {}, folder) == []
