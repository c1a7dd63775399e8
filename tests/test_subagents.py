"""`task`: subagents as sessions of their own."""

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import family, notes
from tenure.core.summary import owes_work, summarize
from tenure.testing import Call, Gate, Refusal, Reply
from tests.support.chat import Chat
from tests.support.waiting import eventually, is_gone, pid_in


def task(prompt, agent="default"):
    return Call("task", agent=agent, prompt=prompt)


def delegate_once(request):
    """By the history, not by position: a kill may cut any answer, which is then asked for again."""
    return "done" if request.texts("tool") else Reply(calls=[task("a")])


@pytest.fixture
def subagents(model):
    """Scripts by a subagent's prompt, as its id is not known ahead. The last answer is repeated."""
    scripts = {}

    def answer(request):
        script = scripts[request.texts("user")[0]]
        return script[min(len(request.texts("assistant")), len(script) - 1)]

    model.script(None, answer)
    yield scripts
    model.forget(None)


async def child_of(chat):
    delegated = await chat.until(lambda update: update.event.tool_delegated.HasField("child"))
    return delegated.event.tool_delegated.child.session_id


async def test_an_answer_that_took_several_requests_reaches_the_parent_whole(chat, subagents):
    earlier = Reply("I will look.", calls=[Call("glob", pattern="*")])
    subagents["a"] = [earlier, Reply("one", finish="length"), Reply(" two", cut=True), " three"]
    assert await chat.call(task("a")) == ["one two three"]


async def test_subagents_answer_their_parent_and_count_in_its_usage(chat, client, subagents):
    subagents |= {"a": [Reply(calls=[task("b")]), "from a"], "b": ["from b"], "c": [Refusal(401)]}
    first, failed, unknown = await chat.call(task("a"), task("c", "reader"), task("d", "nobody"))
    assert first == "from a"
    assert failed.startswith("Error: The subagent failed: scripted/reading: check the API key")
    assert "no such agent" in unknown

    child = await client.get_session(await child_of(chat))
    own = sum(ended.usage.input_tokens for ended in await chat.events("answer_ended"))
    assert (await chat.get()).usage.input_tokens == own + child.usage.input_tokens
    assert {change.status for change in await chat.events("status_changed")} == {
        pb.STATUS_BUSY,
        pb.STATUS_IDLE,
    }
    await client.delete_session(chat.id)
    with pytest.raises(TenureError, match="no session"):
        await client.get_session(child.id)


async def test_subagents_nest_only_so_deep(chat, subagents):
    subagents["down"] = [Reply(calls=[task("down")]), "up"]
    assert await chat.call(task("down")) == ["up"]
    assert len({request.session_id for request in chat.model.requests}) == 4


async def test_a_subagents_approval_shows_and_is_answered_at_the_top(chat, client, subagents):
    subagents["a"] = [Reply(calls=[task("b")]), "a is done"]
    subagents["b"] = [Reply(calls=[Call("bash", command="echo hi")]), "b is done"]
    chat.script(Reply(calls=[task("a")]), "done")
    await chat.run(auto_approve=False)
    [approval] = (session := await chat.settled(pb.STATUS_WAITING)).approvals
    assert (approval.subject, approval.child_id) == ("echo hi", session.children[0].session_id)
    with pytest.raises(TenureError, match="waits for this subagent"):
        await client.delete_session(approval.child_id)
    for _ in range(2):
        await client.approve(chat.id, approval.id)
    await chat.settled()
    assert chat.requests[-1].texts("tool") == ["a is done"]


async def test_a_subagent_has_no_wider_permissions(client, model, directory, subagents):
    chat = await Chat.create(client, model, directory, agent="reader")
    subagents["a"] = [Reply(calls=[Call("bash", command="echo hi")]), "tried"]
    await chat.call(task("a", "ruled"))
    assert model.requests_of(await child_of(chat))[-1].texts("tool") == [
        f"Error: {notes.FORBIDDEN}"
    ]


async def test_an_interrupt_reaches_subagents(chat, client, directory, subagents):
    subagents["a"] = [Reply(calls=[task("b")])]
    subagents["b"] = [Reply(calls=[Call("bash", command="echo $$ > pid; sleep 60")])]
    chat.script(Reply(calls=[task("a")]))
    await chat.prompt(auto_approve=True)
    pid = await pid_in(directory / "pid")
    assert (await client.interrupt(chat.id)).status == pb.STATUS_INTERRUPTED
    await chat.until(lambda update: update.event.child_changed.ended)
    assert is_gone(pid)
    assert (await client.get_session(await child_of(chat))).status == pb.STATUS_INTERRUPTED
    assert (await chat.get()).status == pb.STATUS_INTERRUPTED


async def test_subagents_share_what_is_left_of_the_budget(client, model, directory, subagents):
    chat = await Chat.create(client, model, directory, budget=pb.SessionBudget(tokens=20_000))
    subagents["spend"] = [Reply(calls=[Call("glob", pattern="x")])]
    chat.script(Reply(calls=[task("spend"), task("spend")]))
    await chat.run()
    session = await chat.settled(pb.STATUS_FAILED)
    assert session.error.reason == pb.ERROR_REASON_BUDGET_EXHAUSTED
    last_request = max(len(request.raw) for request in model.requests) // 4
    assert (
        20_000
        <= session.usage.input_tokens + session.usage.output_tokens
        < 20_000 + 2.2 * last_request
    )


async def test_more_waiting_parents_than_places_do_not_deadlock_and_all_outlive_sigkill(
    new_cluster, model, directory, subagents
):
    cluster = new_cluster(config="[runner]\ncapacity = 2")
    subagents["a"] = [Reply("ans", gate := Gate(), "wer")]
    async with cluster.client() as client:
        chats = [await Chat.create(client, model, directory) for _ in range(6)]
        for chat in chats:
            chat.script(delegate_once)
            await chat.prompt()
        await gate.reached()
        cluster.runners[0].kill()
        gate.open()
        await cluster.runners[0].start()
        for chat in chats:
            await chat.settled()
            assert chat.requests[-1].texts("tool") == ["answer"]
    assert cluster.sql("select count(*) from session") == [(12,)]


@pytest.mark.parametrize("nth", [1, 3, 4])
async def test_news_that_dies_with_its_runner_is_found(
    new_cluster, model, directory, subagents, nth
):
    cluster = new_cluster(runners=0)
    runner = await cluster.new_runner().start(TENURE_FAULT=f"before_family_news:{nth}:SIGKILL")
    subagents["a"] = ["answer"]
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(delegate_once)
        await chat.prompt()
        await runner.exit_code()
        await runner.start()
        await chat.settled()
    assert chat.requests[-1].texts("tool") == ["answer"]
    await eventually(lambda: not cluster.sql("select 1 from session where family_news"))
    assert cluster.sql("select count(*) from session") == [(2,)]


def test_the_end_of_a_child_that_was_given_up_wakes_a_parent_that_waits_for_room():
    child = pb.Child(session_id="child", call_id="given up")
    parent = pb.Session(status=pb.STATUS_BUSY, parked=True, children=[child])
    assert owes_work(summarize(parent, family.ending(parent, child, pb.Usage(), pb.ToolResult())))
