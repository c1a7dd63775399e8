"""A client's tool runs once, wherever its session goes meanwhile."""

import asyncio

from tenure import v1 as pb
from tenure.client import tool
from tenure.core import notes
from tenure.testing import Call, Reply
from tests.support.chat import Chat
from tests.support.deployments import finished
from tests.support.waiting import eventually


async def waiting_for(client, model, directory):
    chat = await Chat.create(client, model, directory)
    chat.script(Reply(calls=[Call("refund")]), "done")
    await chat.prompt()
    await chat.until(lambda update: update.event.status_changed.status == pb.STATUS_WAITING)
    return chat


async def test_a_forced_move_does_not_offer_the_call_again(laptop, cloud, model, directory):
    @tool
    def refund() -> str:
        return "paid"

    async with laptop.client(tools=[refund]) as client:
        chat = await waiting_for(client, model, directory)
    await cloud.syncing.start()

    async def copied():
        sessions = [session async for session in cloud.sessions.sessions()]
        return any(session.status == pb.STATUS_WAITING for session in sessions)

    await eventually(copied)
    await cloud.seize(chat.id, laptop)
    here = chat.through(cloud.sessions)
    await here.settled()
    assert [each.result.error for each in await here.events("tool_ended")] == [
        notes.OUTCOME_UNKNOWN
    ]


async def test_a_result_that_missed_its_session_is_given_when_that_returns(
    laptop, cloud, model, directory
):
    begun, moved, runs = asyncio.Event(), asyncio.Event(), []

    @tool
    async def refund() -> str:
        runs.append(begun.set())
        await moved.wait()
        return "paid"

    async with laptop.client(tools=[refund]) as client:
        chat = await waiting_for(client, model, directory)
        waiting = asyncio.create_task(client.wait(chat.id))
        await begun.wait()
        waiting.cancel()
        await finished(laptop.syncing.push(chat.id, "cloud"))
        moved.set()
        await eventually(lambda: client._answerer._undelivered)
        await finished(laptop.syncing.steal(chat.id, "cloud"))
        await chat.settled()
    assert (len(runs), chat.requests[-1].texts("tool")) == (1, ["paid"])
