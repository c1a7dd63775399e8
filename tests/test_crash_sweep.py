"""Kill a service before and after each of its commits in a session that uses everything.

By default a runner dies before its odd commits and after its even ones. `SWEEP=all` tries both.
"""

import asyncio
import itertools
import os

import pytest

from tenure import v1 as pb
from tenure.testing import Call, Reply
from tests.support.chat import Chat
from tests.support.promises import broken_promises, effect
from tests.support.prose import english
from tests.support.waiting import eventually

INPUTS = {name: name for name in ("first", "steer", "queued")} | {"long": english(30_000)}
WINDOW = "[providers.scripted.models.model]\ncontext = 8000\n"


def agent():
    words = (f"w{number}" for number in itertools.count())

    def answer(request):
        results = len(request.texts("tool"))
        if results == 0 and "first" in request.texts("user"):
            quick, slow = effect(next(words)), effect(next(words), "sleep 0.1")
            return Reply("Both at once.", calls=[quick, slow, Call("glob", pattern="*")])
        if results == 3 and "queued" in request.texts("user"):
            return Reply(calls=[effect(next(words))])
        return "Done."

    return answer


async def converse(client, model, directory, session_id):
    chat = await Chat.create(client, model, directory, session_id=session_id)
    chat.script(agent())
    await chat.prompt("first", input_id="first")
    approvals = (await chat.settled(pb.STATUS_WAITING)).approvals
    await chat.prompt("steer", input_id="steer")
    await chat.prompt("queued", input_id="queued", queue=True, auto_approve=True)
    await asyncio.gather(*(client.approve(chat.id, approval.id) for approval in approvals))
    await chat.settled()
    await chat.prompt(INPUTS["long"], input_id="long")
    await chat.settled()
    return chat


@pytest.mark.timeout(400)
@pytest.mark.parametrize("point", ["before_commit", "after_commit"])
@pytest.mark.parametrize(("role", "commits"), [("runner", 16), ("compaction", 2)])
async def test_every_promise_holds_wherever_a_service_dies(
    new_cluster, model, tmp_path, point, role, commits
):
    cluster = new_cluster(runners=0, config=WINDOW)
    services = {"runner": cluster.new_runner(), "compaction": cluster.compactors[0]}
    victim = services.pop(role)
    await services.popitem()[1].start()

    whole = role != "runner" or os.environ.get("SWEEP") == "all"
    first, stride = (1, 1) if whole else (1 + (point == "after_commit"), 2)

    async def start_to_die_in(nth):
        """At the nth commit of the session that is named for it."""
        await victim.start(TENURE_FAULT=f"{point}@{role}-{point}-{nth}:{nth}:SIGKILL")

    async def replace_when_dead(nth):
        await eventually(lambda: not victim.alive, timeout_s=None)
        await start_to_die_in(nth + stride)

    await start_to_die_in(first)
    for nth in itertools.count(first, stride):
        (directory := tmp_path / str(nth)).mkdir()
        first_id, replacing = victim.id, asyncio.create_task(replace_when_dead(nth))
        async with cluster.client() as client:
            chat = await converse(client, model, directory, f"{role}-{point}-{nth}")
            assert len(await chat.events("answer_ended")) >= 5
            assert len(await chat.events("compaction_ended")) == 1
        assert broken_promises(cluster, model, chat.id, INPUTS, directory) == [], nth
        if victim.id == first_id:  # The session has fewer commits than that.
            replacing.cancel()
            break
        await replacing
    assert nth > commits
