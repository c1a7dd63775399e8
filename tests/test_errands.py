"""`Shell` and `CancelInput`: what users do to a session beside prompting it."""

import asyncio

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import notes
from tenure.testing import Call, Gate, Reply
from tests.support.chat import Chat, compact
from tests.support.waiting import pid_in


async def test_a_command_begins_no_turn_and_shows_in_the_next(new_chat, client):
    chat = await new_chat("medium", keep_tokens=0)
    await chat.prompt("held", resume=False)
    assert (await client.shell(chat.id, "echo hi")).output == "hi\n"
    await chat.settled(pb.STATUS_INTERRUPTED)
    assert not chat.requests

    chat.script("ok")
    await chat.run()
    assert chat.requests[0].texts("user") == ["Shell command: echo hi\n\nhi\n", "held", "go"]
    await compact(chat)
    assert "[Shell]: echo hi\nhi\n" in chat.summary_prompts[0]


async def test_a_command_waits_for_the_turn_under_way(chat, client):
    chat.script(Reply(gate := Gate(), calls=[Call("glob", pattern="x")]), "done")
    await chat.prompt()
    await gate.reached()
    running = asyncio.create_task(client.shell(chat.id, "exit 3"))
    await chat.until(lambda update: update.event.input_admitted.input.HasField("call"))
    gate.open()
    assert "status 3" in (await running).error
    await chat.settled()
    assert await chat.kinds() == ["user", "assistant", "shell", "assistant"]


async def test_a_command_that_cannot_run_now_is_not_left_to_run_later(chat, client):
    chat.script(Reply(calls=[Call("bash", command="true")]))
    await chat.run(auto_approve=False)
    with pytest.raises(TenureError, match="not run: the session is waiting"):
        await client.shell(chat.id, "true")
    assert not await chat.inbox()


async def test_a_command_is_not_run_again_after_a_crash(new_cluster, model, directory):
    cluster = new_cluster()
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        running = asyncio.create_task(client.shell(chat.id, "echo $$ >> pid; sleep 60"))
        await pid_in(directory / "pid")
        cluster.runners[0].kill()
        await cluster.runners[0].start()
        assert (await running).error == notes.OUTCOME_UNKNOWN
        await chat.settled()
    assert not chat.requests


async def test_a_cancelled_input_is_never_answered(chat, client):
    chat.script(Reply("a", gate := Gate()))
    first = await chat.prompt()
    await gate.reached()
    second = await chat.prompt("never", pinned=True)
    for _ in range(2):
        session = await client.cancel_input(chat.id, second.input_id)
        assert (session.inbox_size, session.pinned_bytes, await chat.inbox()) == (0, 0, [])
    gate.open()
    await chat.settled()
    assert (len(chat.requests), await chat.kinds()) == (1, ["user", "assistant"])

    for input_id, words in [(first.input_id, "already part"), ("other", "unknown")]:
        with pytest.raises(TenureError, match=words):
            await client.cancel_input(chat.id, input_id)
