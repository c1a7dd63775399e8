"""Moves that are repeated, raced or cut short, and copies that fall behind."""

import asyncio
import json
import random
from collections import Counter

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import notes
from tenure.core.following import SILENCE_S, is_followed
from tenure.testing import Call, Gate, Reply
from tests.support.deployments import finished, history
from tests.support.promises import ownership_problems
from tests.support.waiting import eventually


@pytest.mark.parametrize("again", ["push", "steal"])
async def test_a_hand_over_is_good_for_one_copy_only(laptop, cloud, chat, directory, again):
    chat.script(Reply(calls=[Call("bash", command="echo >> ran")]), "done", "done")
    await chat.run(auto_approve=False)
    await finished(laptop.syncing.push(chat.id, "cloud"))
    moved = chat.through(cloud.sessions)
    await cloud.sessions.approve(chat.id, (await moved.settled(pb.STATUS_WAITING)).approvals[0].id)
    await moved.settled()
    await cloud.sessions.delete_session(chat.id)

    push, steal = laptop.syncing.push(chat.id, "cloud"), cloud.syncing.steal(chat.id, "laptop")
    with pytest.raises(TenureError, match="handed to another copy"):
        await finished(push if again == "push" else steal)
    assert (await moved.get()).copy

    assert (await finished(cloud.syncing.steal(chat.id, "laptop", force=True))).split_seq
    await moved.settled()
    assert chat.requests[-1].texts("tool") == [f"Error: {notes.OUTCOME_UNKNOWN}"]
    assert (directory / "ran").read_text() == "\n"


async def test_a_hand_over_that_a_runner_writes_names_the_copy_too(laptop, cloud, chat):
    chat.script(Reply(gate := Gate(), "done"))
    await chat.prompt()
    await gate.reached()
    moving = asyncio.create_task(finished(laptop.syncing.push(chat.id, "cloud")))
    await chat.until(lambda update: update.event.HasField("move_requested"))
    gate.open()
    landed = await moving
    [handed] = await chat.events("session_moved")
    assert handed.copy_id == landed.create_time.ToMicroseconds()


async def test_moves_that_race_find_no_divergence_and_leave_one_owner(laptop, cloud, chat):
    outcomes, rng = Counter(), random.Random(1)

    async def move_about():
        for _ in range(25):
            try:
                await finished(
                    rng.choice([laptop.syncing.push, laptop.syncing.steal])(chat.id, "cloud")
                )
                outcomes["moved"] += 1
            except TenureError as error:
                outcomes[pb.ErrorReason.Name(error.reason)] += 1

    await finished(laptop.syncing.push(chat.id, "cloud"))
    await asyncio.gather(*(move_about() for _ in range(4)))
    assert outcomes["moved"] and outcomes.keys() <= {"moved", "ERROR_REASON_SESSION_MOVED"}
    assert ownership_problems([laptop.cluster, cloud.cluster], chat.id) == []


async def test_the_checker_finds_two_owners(laptop, cloud, chat):
    """A forced steal makes two, until the old one hears of it."""
    clusters = [laptop.cluster, cloud.cluster]
    await cloud.syncing.replay(await chat.events())
    assert ownership_problems(clusters, chat.id) == []
    await cloud.seize(chat.id, laptop)
    await chat.prompt(resume=False)
    assert ownership_problems(clusters, chat.id) == [
        f"{chat.id}: one owner: it has 2 owners",
        f"{chat.id}: one owner: its logs differ",
    ]
    await finished(cloud.syncing.steal(chat.id, "laptop"))
    assert ownership_problems(clusters, chat.id) == []


async def test_a_move_that_is_cut_short_says_that_its_outcome_is_unknown(laptop, cloud, chat):
    chat.script(Reply(gate := Gate(), "done"))
    await chat.prompt()
    await gate.reached()
    async with laptop.sync(patience_s=0) as impatient:
        moving = asyncio.create_task(finished(impatient.push(chat.id, "cloud")))
        await chat.until(lambda update: update.event.HasField("move_requested"))
        cloud.sync_service.kill()
        gate.open()
        with pytest.raises(TenureError, match="unknown whether the session has moved"):
            await moving


async def test_waiting_on_a_copy_ends_unless_the_copy_is_followed(laptop, cloud, chat, tmp_path):
    first, second = Gate(), Gate()
    chat.script(Reply(first, calls=[Call("glob", pattern="x")]), Reply(second, "done"))
    running = asyncio.create_task(chat.run())
    await first.reached()
    moving = asyncio.create_task(finished(laptop.syncing.push(chat.id, "cloud")))
    await chat.until(lambda update: update.event.HasField("move_requested"))
    first.open()
    await moving
    waited = await asyncio.to_thread(laptop.shell(tmp_path), "wait", chat.id, code=2)
    assert "belongs to the workspace cloud" in waited.stderr
    with pytest.raises(TenureError, match="not being kept up to date"):
        await running
    assert [session.unfollowed async for session in laptop.sessions.sessions()] == [True]

    await laptop.syncing.start()
    waiting = asyncio.create_task(chat.settled())
    await eventually(lambda: laptop.cluster.sql("select 1 from sync_link where report <> ''"))
    second.open()
    assert not (await waiting).unfollowed


def test_a_copy_is_followed_by_a_link_that_has_lately_heard_from_its_owner():
    copy, live = pb.Session(id="s", workspace="cloud"), {"heard_time": {"seconds": 100}}
    for link, now_s, followed in [
        (pb.Link(), 100, True),
        (pb.Link(error={"message": "no answer"}), 100, False),
        (pb.Link(workspaces=["gpu", "cloud"], **live), 100 + SILENCE_S, True),
        (pb.Link(workspaces=["cloud"], **live), 101 + SILENCE_S, False),
        (pb.Link(workspaces=["third"], **live), 100, False),
        (pb.Link(workspaces=["cloud"], problems=[{"session_id": "s"}], **live), 100, False),
    ]:
        assert is_followed(copy, [link], now_s) == followed


async def test_each_steal_and_replay_logs_one_line_with_its_outcome(laptop, cloud, chat):
    def lines():
        entries = map(json.loads, cloud.sync_service.log.read_text().splitlines())
        return [each["message"] for each in entries if each.get("session_id") == chat.id]

    await chat.prompt("a secret", resume=False)
    events = (await history(laptop))[0][chat.id]
    with pytest.raises(TenureError):
        await cloud.syncing.replay(events[1:], "laptop")
    await cloud.syncing.replay(events, "laptop")
    with pytest.raises(TenureError):
        await finished(cloud.syncing.steal(chat.id, "laptop", directory="/no/such"))
    await finished(cloud.syncing.steal(chat.id, "laptop"))
    assert lines() == [
        "replay: failed, SEQUENCE_GAP",
        "replay: done, the log ends at event 1",
        "steal: failed, DIRECTORY_NOT_ALLOWED",
        "steal: done, it belongs to cloud",
    ]
