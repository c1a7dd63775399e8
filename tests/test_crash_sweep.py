"""Kill the runner before and after each commit of a session that uses everything."""

import asyncio
import itertools

import pytest

from tenure import v1 as pb
from tenure.testing import Call, Reply
from tests.support.chat import Chat
from tests.support.promises import broken_promises, effect
from tests.support.waiting import eventually

INPUTS = {name: name for name in ("first", "steer", "queued")}


def agent():
    words = (f"w{number}" for number in itertools.count())

    def answer(request):
        results = len(request.texts("tool"))
        if results == 0:
            quick, slow = effect(next(words)), effect(next(words), "sleep 0.1")
            return Reply("Both at once.", calls=[quick, slow, Call("glob", pattern="*")])
        if results == 3 and "queued" in request.texts("user"):
            return Reply(calls=[effect(next(words))])
        return "Done."

    return answer


async def converse(client, model, directory):
    chat = await Chat.create(client, model, directory)
    chat.script(agent())
    await chat.prompt("first", input_id="first")
    approvals = (await chat.settled(pb.STATUS_WAITING)).approvals
    await chat.prompt("steer", input_id="steer")
    await chat.prompt("queued", input_id="queued", queue=True, auto_approve=True)
    await asyncio.gather(*(client.approve(chat.id, approval.id) for approval in approvals))
    await chat.settled()
    return chat


@pytest.mark.timeout(400)
@pytest.mark.parametrize("point", ["before_commit", "after_commit"])
async def test_every_promise_holds_wherever_the_runner_dies(new_cluster, model, tmp_path, point):
    cluster = new_cluster(runners=0)
    runner = cluster.new_runner()

    async def replace_when_dead():
        await eventually(lambda: not runner.alive)
        await runner.start()

    for nth in itertools.count(1):
        (directory := tmp_path / str(nth)).mkdir()
        first_id = (await runner.start(TENURE_FAULT=f"{point}:{nth}:SIGKILL")).id
        replacing = asyncio.create_task(replace_when_dead())
        async with cluster.client() as client:
            chat = await converse(client, model, directory)
            assert len(await chat.events("answer_ended")) >= 4
        assert broken_promises(cluster, model, chat.id, INPUTS, directory) == [], nth
        if runner.id == first_id:  # The session has fewer commits than that.
            replacing.cancel()
            break
        await replacing
        await runner.terminate()
    assert nth > 12
