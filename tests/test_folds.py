"""Histories that a runner keeps, or reads ahead, never stand in for a log that has changed."""

import signal
from contextlib import asynccontextmanager

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import notes
from tenure.testing import Call, Reply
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


async def test_a_fork_under_a_deleted_sessions_id_has_its_own_history(
    chat, client, cluster, model, directory
):
    other = await Chat.create(client, model, directory)
    await say(chat, "deleted")
    await say(other, "forked")
    # As when the two share their commits.
    same_times = """update session_event e set time = theirs.time from session_event theirs
                    where (e.session_id, theirs.session_id, e.seq) = (%s, %s, theirs.seq)"""
    cluster.sql(same_times, other.id, chat.id)
    await client.delete_session(chat.id)
    await other.fork(fork_id=chat.id)
    assert await say(chat, "next") == ["forked", "next"]


@asynccontextmanager
async def lease_held_up(cluster):
    cluster.replicas[0].send(signal.SIGSTOP)
    await until_stopped(cluster.replicas[0])
    yield
    cluster.replicas[0].send(signal.SIGCONT)


async def test_what_happens_before_the_lease_comes_is_seen(new_cluster, model, directory):
    config = '[agents.asker]\npermissions.ask = ["read"]\n'
    cluster = new_cluster(config=f'{config}[agents.blind]\npermissions.deny = ["read"]\n')
    (directory / "a").write_text("secret")
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        async with lease_held_up(cluster):
            await chat.prompt("old", input_id="same")
            await chat.events()  # Reads go in order, so the one ahead is done.
            await made_again(chat, directory)
            chat.script("ok")
            await chat.prompt("new", input_id="same")
        await chat.settled()
        assert [request.texts("user") for request in chat.requests] == [["new"]]

        await client.switch_agent(chat.id, "asker")
        chat.script(Reply(calls=[Call("read", path="a")]), "done")
        await chat.prompt()
        [approval] = (await chat.settled(pb.STATUS_WAITING)).approvals
        async with lease_held_up(cluster):
            await client.approve(chat.id, approval.id)
            await client.switch_agent(chat.id, "blind")
        await chat.settled()
        assert chat.requests[-1].texts("tool") == [f"Error: {notes.FORBIDDEN}"]
