"""A short soak, and proof that its checker can fail."""

import pytest

from tenure import v1 as pb
from tenure.testing import Gate, Reply
from tests.chaos.soak import append_without_fence, soak
from tests.support.chat import Chat
from tests.support.promises import MCP_EFFECT, broken_promises, effect
from tests.support.waiting import eventually

ANSWERS = "select count(*) from session_event where type = 'answer_ended'"


@pytest.mark.timeout(300)
async def test_a_short_soak_breaks_no_promise(tmp_path, cluster_class):
    report = await soak(tmp_path, seed=3, faults=20, sessions=30, cluster_class=cluster_class)
    assert report.violations == []
    assert report.events["recoveries"] > 0
    assert report.events["compaction_ended"] > 0
    for deed in ("session_arrived", "session_forked", "calls of lookup", f"calls of {MCP_EFFECT}"):
        assert report.events[deed] > 0


async def test_without_the_fence_the_checker_finds_a_second_writer(new_cluster, model, directory):
    cluster = new_cluster(config="[ownership]\nlease_ms = 600000\n")
    cluster.sql(append_without_fence())
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply(held := Gate(), "stale"), "fresh")
        await chat.prompt()
        await held.reached()
        # The first execution would find out only at its next renewal.
        cluster.sql("update session_execution set expires_at = '2000-01-01'")
        await chat.until(lambda update: update.event.status_changed.status == pb.STATUS_IDLE)
        held.open()
        await eventually(lambda: cluster.sql(ANSWERS) == [(3,)])
    assert "one writer" in " ".join(broken_promises(cluster, model, chat.id, {}, directory))


async def test_the_checker_finds_a_command_with_no_consent(chat, cluster, model, directory):
    """It is shown a true log, and then the same with one event changed."""
    chat.script(Reply(calls=[effect("asked")]), "done")
    await chat.run(auto_approve=False)
    await chat.client.approve(chat.id, (await chat.get()).approvals[0].id)
    await chat.settled()
    await chat.call(effect("unasked"))
    await chat.client.set_budget(chat.id, pb.SessionBudget(tokens=10**6))
    await chat.call(effect("last"))
    assert broken_promises(cluster, model, chat.id, {}, directory) == []

    events = await chat.events()
    update = "update session_event set data = %s where session_id = %s and seq = %s"
    for kind, change, expected in [
        ("approval_answered", {"approval_answered": {"approval_id": "another"}}, "consent"),
        ("approval_requested", {"approval_requested": {"approval": {"subject": "ls"}}}, "consent"),
        ("approval_answered", {"session_arrived": {}}, "consent"),
        ("session_updated", {"session_updated": {"budget": {"tokens": 1}}}, "budget"),
    ]:
        event = next(event for event in events if event.HasField(kind))
        changed = event.SerializeToString() + pb.Event(**change).SerializeToString()
        cluster.sql(update, changed, chat.id, event.seq)
        [problem, *_] = broken_promises(cluster, model, chat.id, {}, directory)
        assert f": {expected}: " in problem
        cluster.sql(update, event.SerializeToString(), chat.id, event.seq)


async def test_the_checker_finds_a_breach_of_each_other_promise(chat, cluster, model, directory):
    def problems(acknowledged):
        return " ".join(broken_promises(cluster, model, chat.id, acknowledged, directory))

    await chat.call(effect("once"))
    assert problems({}) == ""
    assert "nothing is lost" in problems({"never-admitted": "text"})
    (directory / "effects").write_text("once\nonce\n")
    assert "no repeats" in problems({})
    chat.requests[-1].body["messages"][1]["content"] = "not what the log says"
    assert "all is explained" in problems({})
    await chat.run("the script has run out, so this fails")
    assert "no dead sessions" in problems({})
