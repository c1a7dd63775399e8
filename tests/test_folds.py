"""Histories that a runner keeps, or reads ahead, never stand in for a log that has changed."""

import signal

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tests.support.chat import Chat
from tests.support.waiting import until_stopped


async def say(chat, text):
    """Return the user's part of the request that this leads to."""
    chat.script("ok")
    assert await chat.run(text) == "ok"
    return chat.requests[-1].texts("user")


async def made_again(chat, directory):
    await chat.client.delete_session(chat.id)
    await chat.client.create_session(directory, session_id=chat.id)


async def test_a_kept_history_follows_what_other_runners_do(new_cluster, model, directory):
    cluster = new_cluster(runners=2)
    async with cluster.client(cluster.runners[0]) as one, cluster.client(cluster.runners[1]) as two:
        here = await Chat.create(one, model, directory)
        there = here.through(two)
        assert await say(here, "a") == ["a"]
        assert await say(there, "b") == ["a", "b"]
        assert await say(here, "c") == ["a", "b", "c"]
        assert await one.explain(here.id) == here.requests[-1].raw

        await made_again(there, directory)
        for text in "xyz":  # As many events as the first runner has kept.
            await say(there, text)
        assert await say(here, "d") == ["x", "y", "z", "d"]


async def test_a_prompt_reads_only_what_is_new(chat, cluster):
    await say(chat, "a")
    damage = "update session_event set data = '\\xff' where session_id = %s and seq = 1"
    cluster.sql(damage, chat.id)
    assert await say(chat, "b") == ["a", "b"]
    with pytest.raises(TenureError) as refused:
        await chat.events()
    assert refused.value.reason == pb.ERROR_REASON_MESSAGE_UNDECODABLE


async def test_a_history_read_ahead_is_dropped_with_its_session(new_cluster, model, directory):
    cluster = new_cluster()
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script("ok")
        cluster.replicas[0].send(signal.SIGSTOP)  # The lease comes late, for the second session.
        await until_stopped(cluster.replicas[0])
        await chat.prompt("old", input_id="same")
        await chat.events()  # Reads go in order, so the one ahead is done.
        await made_again(chat, directory)
        await chat.prompt("new", input_id="same")
        cluster.replicas[0].send(signal.SIGCONT)
        await chat.settled()
    assert [request.texts("user") for request in chat.requests] == [["new"]]
