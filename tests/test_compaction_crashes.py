"""Compaction while processes die and leases move."""

import signal

import pytest

from tenure import v1 as pb
from tenure.core import notes
from tenure.testing import Gate, Reply
from tests.support.chat import Chat
from tests.support.promises import broken_promises
from tests.support.prose import english, inside
from tests.support.waiting import eventually, until_stopped

SMALL = """
[providers.scripted.models.model]
context = 8000
[compaction]
background = {}
"""
STALE, FRESH = "## Objective\n- stale", "## Objective\n- fresh"


async def overfull(client, model, directory):
    """A session whose next turn does not fit."""
    chat = await Chat.create(client, model, directory)
    chat.script(english(25_000), "ok")
    await chat.run()
    return chat


async def test_no_checkpoint_commits_if_ownership_moves_as_the_summary_ends(
    new_cluster, model, directory
):
    cluster = new_cluster(runners=2, compactors=1, config=SMALL.format("false"))
    async with cluster.client() as client:
        chat = await overfull(client, model, directory)
        chat.script_summaries(Reply(STALE, ending := Gate()), Reply(FRESH, successors := Gate()))
        await chat.prompt()
        await ending.reached()
        owner = cluster.runner((await chat.get()).owner_id)
    owner.send(signal.SIGSTOP)  # Or it would notice, and cancel the call.
    cluster.sql("update runner set capacity = 0, attachment = 99 where id = %s", owner.id)
    cluster.sql("update session_execution set expires_at = now()")
    await successors.reached()
    ending.open()
    await eventually(lambda: "lease has ended" in cluster.compactors[0].log.read_text())

    async with cluster.client(cluster.other_than(owner)) as client:
        chat = chat.through(client)
        assert cluster.sql("select phase from session_execution") == [("unknown",)]
        assert await chat.events("compaction_ended") == []
        successors.open()
        await chat.settled()
        assert [ended.checkpoint.summary for ended in await chat.events("compaction_ended")] == [
            FRESH
        ]
        assert notes.COMPACTION_CUT in chat.requests[-1].texts("user")[0]


async def test_a_crash_just_after_the_checkpoint_keeps_it_and_adds_only_continue(
    new_cluster, model, directory
):
    cluster = new_cluster(runners=2, config=SMALL.format("false"))
    compactor = await cluster.compactors[0].start(TENURE_FAULT="after_checkpoint:1:SIGSTOP")
    async with cluster.client() as client:
        chat = await overfull(client, model, directory)
        chat.script_summaries(FRESH)
        await chat.prompt()
        await until_stopped(compactor)
        before = await chat.context()
        cluster.runner((await chat.get()).owner_id).kill()
        await chat.settled()

        checkpoint, last = chat.requests[-1].texts("user")
        assert (inside("summary", checkpoint), last) == (FRESH, "continue")
        assert (await chat.context())[:1] == before
        assert "synthetic" not in await chat.kinds()
        assert len(chat.summary_prompts) == 1


@pytest.mark.parametrize("background", ["false", "true"])
async def test_killing_the_service_in_mid_summary_loses_nothing(
    new_cluster, model, directory, background
):
    cluster = new_cluster(compactors=1, config=SMALL.format(background))
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(english(15_000), english(10_000), "ok")
        chat.script_summaries(Reply(STALE, held := Gate()), lambda _: FRESH)
        for _ in range(2):
            await chat.run()
        await chat.prompt("last", input_id="last")
        await held.reached()
        cluster.compactors[0].kill()
        await cluster.compactors[0].start()
        await chat.settled()

        [checkpoint] = chat.requests[-1].texts("user")
        assert inside("summary", checkpoint) == FRESH
        assert "synthetic" not in await chat.kinds()
        assert broken_promises(cluster, model, chat.id, {"last": "last"}, directory) == []


async def test_with_no_service_a_session_fails_clearly_and_goes_on_later(
    new_cluster, model, directory
):
    cluster = new_cluster(config="max_attempts = 2" + SMALL.format("true"))
    async with cluster.client() as client:
        chat = await overfull(client, model, directory)
        await chat.run()
        error = (await chat.settled(pb.STATUS_FAILED)).error
        assert error.message.endswith("no answer from the compaction service")
        await cluster.compactors[0].start()
        await client.resume(chat.id)
        await chat.settled()
