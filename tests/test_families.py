"""A session and its subagents are budgeted, shown, pruned and deleted as one."""

import asyncio
from collections import Counter
from datetime import UTC

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import calls, family, limits
from tenure.core.summary import status_event, summarize
from tenure.core.usage import share_of
from tenure.runner.readings import END_OF_TIME
from tenure.runner.tools.shell import COMMAND_BYTES
from tenure.store.append import APPEND, Refusal
from tenure.store.commit import ChildCommit, Commit
from tenure.store.database import jsonb, open_database
from tenure.store.log import Log
from tenure.testing import Call, Gate, Reply
from tests.support.chat import Chat
from tests.support.locks import held, until_blocked
from tests.support.waiting import eventually
from tests.test_subagents import child_of, subagents, task  # noqa: F401

LOOK = Reply(calls=[Call("glob", pattern="x")])


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture
async def log(url):
    async with open_database(url, 4) as database:
        yield Log(database)


async def root(log, name):
    created = pb.SessionCreated(project="p", workspace="w", directory="/")
    nothing = pb.Session(id=name, last_seq=-1)
    return await log.appender.append(Commit(nothing, [pb.Event(session_created=created)]))


def asking(count, size):
    approvals = [pb.Approval(id=f"call{n}", subject="x" * size) for n in range(count)]
    return [pb.Event(approval_requested=pb.ApprovalRequested(approval=each)) for each in approvals]


def child_commit(parent, name):
    return ChildCommit(name, family.begin(parent, pb.Child(session_id=name)), parent)


async def test_a_spent_budget_starts_no_subagent(client, model, directory):
    chat = await Chat.create(client, model, directory, budget=pb.SessionBudget(tokens=100))
    chat.script(Reply(calls=[task("a"), task("b")]))
    await chat.run()
    assert (await chat.get()).error.reason == pb.ERROR_REASON_BUDGET_EXHAUSTED
    assert [ended.result.error for ended in await chat.events("tool_ended")] == [
        calls.BUDGET_SPENT
    ] * 2
    assert len(model.requests) == 1


def test_what_one_subagent_was_given_is_not_given_to_another():
    session = pb.Session(budget=pb.SessionBudget(tokens=1000), usage=pb.Usage(input_tokens=100))
    session.children.add().budget.tokens = 600
    assert share_of(session, (), 2) == pb.SessionBudget(tokens=150)
    session.children.add().budget.tokens = 300
    assert share_of(session, (), 1) is None


async def test_a_budget_that_is_set_late_reaches_subagents_at_work(chat, client, subagents):  # noqa: F811
    gate = Gate()
    subagents |= {"a": [Reply(calls=[task("b")])], "b": [Reply(gate, calls=LOOK.calls)]}
    chat.script(Reply(calls=[task("a")]))
    await chat.prompt()
    await gate.reached()
    [below] = (await client.get_session(await child_of(chat))).children
    await client.set_budget(chat.id, pb.SessionBudget(tokens=1))

    async def limited():
        return (await client.get_session(below.session_id)).budget.tokens

    await eventually(limited)
    gate.open()
    await chat.settled(pb.STATUS_FAILED)
    assert len(chat.model.requests) == 3


async def test_large_approvals_of_subagents_show_whole_and_in_turn(chat, client, subagents):  # noqa: F811
    # Each is as long as a command may be, so that no two fit in what a parent shows.
    commands = {f": {name} ".ljust(COMMAND_BYTES, "x") for name in "abc"}
    for command in commands:
        subagents[command[:3]] = [Reply(calls=[Call("bash", command=command)]), "done"]
    chat.script(Reply(calls=[task(command[:3]) for command in commands]), "done")
    await chat.prompt()
    shown = set()
    while (session := await client.wait(chat.id)).status == pb.STATUS_WAITING:
        [approval] = session.approvals
        shown.add(approval.subject)
        await client.deny(chat.id, approval.id)
    assert (session.status, shown) == (pb.STATUS_IDLE, commands)


def test_a_parent_stays_small_however_much_its_subagents_ask():
    parent = pb.Session(status=pb.STATUS_BUSY, parked=True)
    asked = [pb.Approval(id=f"call{n}", subject="x" * 70_000) for n in range(64)]
    children = [pb.Session(id=f"child{n}", approvals=asked[n::8]) for n in range(8)]
    seen = []
    while any(child.approvals for child in children):
        for child in children:
            parent = summarize(parent, family.progress(parent, child))
        assert parent.status == pb.STATUS_WAITING
        assert parent.ByteSize() < limits.SHOWN_APPROVAL_BYTES + limits.KIB
        first = parent.approvals[0]
        seen.append((first.id, first.subject))
        answered = [pb.Event(approval_answered=pb.ApprovalAnswered(approval_id=first.id))]
        parent, children = summarize(parent, answered), [summarize(c, answered) for c in children]
    assert sorted(seen) == sorted((each.id, each.subject) for each in asked)


def test_a_parent_that_shows_too_much_is_cut_down_to_size():
    children = [pb.Session(id=f"child{n}") for n in range(8)]
    parent = pb.Session(status=pb.STATUS_WAITING, parked=True)
    for n in range(64):
        child = children[n % 8]
        asked = child.approvals.add(id=f"call{n}", subject="x" * 70_000)
        parent.approvals.add(id=asked.id, subject=asked.subject, child_id=child.id)
    for child in children:
        parent = summarize(parent, family.progress(parent, child))
    assert (parent.status, len(parent.approvals)) == (pb.STATUS_WAITING, 3)


async def test_a_call_too_long_to_show_is_refused_and_not_asked_about(chat):
    await chat.client.switch_agent(chat.id, "ruled")
    chat.script(Reply(calls=[Call("skill", name="ask" + "x" * limits.APPROVAL_BYTES)]), "done")
    await chat.run(auto_approve=False)
    [ended] = await chat.events("tool_ended")
    assert ended.result.error == calls.TOO_LONG_TO_APPROVE


def test_nothing_is_stored_that_a_response_could_not_carry():
    note = pb.SyntheticAdded(text="x" * limits.EVENT_BYTES)
    with pytest.raises(TenureError, match="the event synthetic_added would have"):
        Commit(pb.Session(), [pb.Event(synthetic_added=note)])
    with pytest.raises(TenureError, match="the session's open calls would have"):
        Commit(pb.Session(), asking(4, limits.MIB))


async def test_a_page_of_sessions_ends_before_one_that_would_overfill_it(log):
    sizes = {"large": 3300 * limits.KIB, "small": 900 * limits.KIB}
    for name, size in sizes.items():
        await log.appender.append(Commit(await root(log, name), asking(2, size // 2)))
    before, pages, more = END_OF_TIME, [], True
    while more:
        page, more = await log.sessions.page("p", "", before, 100)
        pages.append([session.id for session in page])
        before = (page[-1].update_time.ToDatetime(UTC), page[-1].id)
    assert pages == [["small"], ["large"]]


async def test_no_subagent_is_made_for_a_parent_that_has_changed_or_is_gone(log):
    parent = await root(log, "parent")
    await log.appender.append(Commit(parent, [status_event(pb.STATUS_BUSY)]))
    assert await log.appender.append(child_commit(parent, "child")) is Refusal.STALE
    await log.sessions.delete(parent)
    assert await log.appender.append(child_commit(parent, "child")) is Refusal.STALE
    await root(log, "parent")
    assert await log.appender.append(child_commit(parent, "child")) is Refusal.STALE
    assert await log.sessions.find("child") is None


async def test_a_delete_takes_a_subagent_that_is_made_while_it_waits(log, url):
    parent = await root(log, "parent")
    child = await log.appender.append(child_commit(parent, "child"))
    payload = bytearray()
    described = jsonb([child_commit(child, "grandchild").describe(payload)])
    async with held(url, APPEND, (described, payload, False)):
        deleting = asyncio.create_task(log.sessions.delete(parent))
        await until_blocked(url)
    await deleting
    assert await log.sessions.heads(["parent", "child", "grandchild"]) == [None] * 3


async def test_prune_takes_a_family_only_if_all_of_it_has_long_stopped(log, url):
    for name in ("old", "busy", "recent"):
        child = await log.appender.append(child_commit(await root(log, name), f"{name}-child"))
        below = await log.appender.append(child_commit(child, f"{name}-below"))
        if name == "busy":
            await log.appender.append(Commit(below, [status_event(pb.STATUS_BUSY)]))
    aged = "update session set time_updated = now() - interval '9 days' where id <> 'recent-below'"
    async with held(url, aged):
        pass
    assert [await log.sessions.prune(8, "", dry_run=dry) for dry in (True, False)] == [3, 3]
    left, _ = await log.sessions.page("p", "", END_OF_TIME, 100)
    assert Counter(session.id.partition("-")[0] for session in left) == {"busy": 3, "recent": 3}
