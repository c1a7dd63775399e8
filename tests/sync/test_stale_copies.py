"""A copy is not taken for the session while its owner can say better."""

import asyncio

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.testing import Call, Gate, Reply
from tests.support.deployments import finished
from tests.support.waiting import eventually


async def follow(cloud, chat):
    async def caught_up():
        [link] = (await cloud.syncing.status()).links
        copies = {each.id: each.last_seq async for each in cloud.sessions.sessions()}
        return link.state == pb.LINK_STATE_LIVE and copies[chat.id] == (await chat.get()).last_seq

    await cloud.syncing.replay((await chat.events())[:1])
    await cloud.syncing.start()
    await eventually(caught_up)


async def test_a_forced_steal_that_names_no_peer_asks_the_owner(cloud, chat):
    await cloud.syncing.replay(await chat.events())
    await chat.prompt("not yet copied", resume=False)
    assert not (await finished(cloud.syncing.steal(chat.id, force=True))).split_seq
    assert (await chat.get()).copy
    assert len(await chat.through(cloud.sessions).inbox()) == 1


async def test_a_live_follow_ends_a_split_though_the_old_owner_is_quiet(laptop, cloud, chat):
    async def stopped():
        return (await chat.get()).copy

    await follow(cloud, chat)
    assert (await cloud.seize(chat.id, laptop)).split_seq
    await eventually(stopped)


async def test_waiting_ends_when_the_owner_deletes_the_session(laptop, cloud, chat):
    chat.script(Reply(gate := Gate(), "never"))
    await chat.prompt()
    await gate.reached()
    await follow(cloud, chat)
    await laptop.sessions.delete_session(chat.id)
    with pytest.raises(TenureError, match="not being kept up to date"):
        await asyncio.wait_for(cloud.sessions.wait(chat.id), 30)
    [link] = (await cloud.syncing.status()).links
    assert "has deleted it" in link.problems[0].error.message


async def test_waiting_on_an_unfollowed_copy_fails_whatever_its_status(laptop, chat, tmp_path):
    chat.script(Reply(calls=[Call("bash", command="touch x")]))
    await chat.run(auto_approve=False)
    await finished(laptop.syncing.push(chat.id, "cloud"))
    refusal = await asyncio.to_thread(laptop.shell(tmp_path), "wait", chat.id, code=2)
    assert "belongs to the workspace cloud" in refusal.stderr


async def test_a_steal_of_a_reused_id_says_to_delete_the_copy(laptop, cloud, chat, directory):
    await cloud.syncing.replay(await chat.events())
    await laptop.sessions.delete_session(chat.id)
    await laptop.sessions.create_session(directory, session_id=chat.id)
    with pytest.raises(TenureError, match=f"workspace cloud .* `tenure rm {chat.id}`"):
        await finished(cloud.syncing.steal(chat.id, "laptop"))


async def test_a_subagent_that_is_awaited_names_its_parent(laptop, chat, model):
    model.script(None, Reply(gate := Gate(), "answer"))
    chat.script(Reply(calls=[Call("task", agent="default", prompt="work")]), "done")
    await chat.prompt()
    await gate.reached()
    [child] = [each.id async for each in laptop.sessions.sessions() if each.id != chat.id]
    with pytest.raises(TenureError, match=f"its parent {chat.id} waits for it"):
        await finished(laptop.syncing.push(child, "cloud"))
    gate.open()
    await chat.settled()
