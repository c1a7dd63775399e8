"""Admission, steering and queueing."""

import asyncio
import signal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import limits
from tenure.testing import Call, Gate, Reply
from tests.support.chat import Chat
from tests.support.waiting import until_stopped


async def test_steers_join_the_next_turn_and_queued_inputs_wait_for_the_round(chat):
    gate = Gate()
    chat.script(Reply("whole", gate, " answer", calls=[Call("glob", pattern="*")]), "b", "c", "d")
    await chat.prompt("first")
    await gate.reached()
    for text, queue in [("q1", True), ("s1", False), ("q2", True), ("s2", False)]:
        await chat.prompt(text, queue=queue)
    assert await chat.inbox() == ["q1", "s1", "q2", "s2"]
    gate.open()
    await chat.settled()

    assert [request.texts("user")[1:] for request in chat.requests] == [
        [],
        ["s1", "s2"],
        ["s1", "s2", "q1"],
        ["s1", "s2", "q1", "q2"],
    ]
    assert chat.requests[1].texts("assistant") == ["whole answer"]
    assert [turn.step for turn in await chat.events("turn_started")] == [1, 1, 1, 1]


async def test_an_input_id_makes_a_prompt_safe_to_repeat(chat):
    chat.script("once")
    receipts = await asyncio.gather(*(chat.prompt("hi", input_id="a") for _ in range(10)))
    await chat.settled()
    receipts.append(await chat.prompt("hi", input_id="a"))
    assert {receipt.seq for receipt in receipts} == {1}
    assert receipts[-1].session.status == pb.STATUS_IDLE
    assert len(chat.requests) == 1

    for other in ({"text": "ho"}, {"text": "hi", "queue": True}):
        with pytest.raises(TenureError) as refusal:
            await chat.prompt(input_id="a", **other)
        assert refusal.value.reason == pb.ERROR_REASON_INPUT_EXISTS


async def test_without_resume_a_prompt_only_commits(chat, client):
    chat.script("ok")
    assert (await chat.prompt("later", resume=False)).session.status == pb.STATUS_IDLE
    await client.resume(chat.id)
    await chat.settled()
    assert [request.texts("user") for request in chat.requests] == [["later"]]


async def test_a_full_inbox_refuses_new_inputs_but_not_repeats(chat):
    for start in range(0, limits.INBOX_INPUTS, 100):
        ids = [f"i{number}" for number in range(start, start + 100)]
        await asyncio.gather(*(chat.prompt(each, input_id=each, resume=False) for each in ids))
    with pytest.raises(TenureError) as refusal:
        await chat.prompt("one more")
    assert refusal.value.reason == pb.ERROR_REASON_INBOX_FULL
    await chat.prompt("i7", input_id="i7", resume=False)
    assert len(set(await chat.inbox())) == limits.INBOX_INPUTS


async def test_a_prompt_between_the_last_inbox_check_and_the_release_is_answered(
    new_cluster, model, directory
):
    cluster = new_cluster(runners=0)
    owner = await cluster.new_runner().start(TENURE_FAULT="before_commit:3:SIGSTOP")
    other = await cluster.new_runner().start()
    async with cluster.client(owner) as to_owner, cluster.client(other) as to_other:
        chat = await Chat.create(to_other, model, directory)
        chat.script("a", "b")
        await chat.through(to_owner).prompt("first")
        await until_stopped(owner)  # It has decided to go idle, and has not yet said so.
        await chat.prompt("late")
        owner.send(signal.SIGCONT)
        await chat.settled()
        assert chat.requests[-1].texts("user") == ["first", "late"]


def check_promotions(events):
    """Replay the inbox by the rules, and compare each turn's promotions with them."""
    inbox, promoted, expected, mid_round = [], [], None, False
    for event in events:
        if event.HasField("input_admitted"):
            inbox.append(event.input_admitted.input)
        elif event.HasField("input_promoted"):
            promoted.append(event.input_promoted.input_id)
        elif event.HasField("turn_started"):
            expected = [each for each in inbox if each.delivery == pb.DELIVERY_STEER]
            expected = expected or ([] if mid_round else inbox[:1])
            assert promoted == [each.id for each in expected]
            inbox, promoted = [each for each in inbox if each not in expected], []
        elif event.HasField("answer_ended"):
            mid_round = event.answer_ended.finish == pb.FINISH_TOOL_CALLS
        elif event.status_changed.status == pb.STATUS_INTERRUPTED:
            mid_round = False
    assert inbox == promoted == []


ACTIONS = st.sampled_from(["steer", "queue", "hold", "interrupt", "resume", "wait"])


@settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    bursts=st.lists(st.lists(ACTIONS, min_size=1, max_size=3), max_size=10),
    rng=st.randoms(use_true_random=True),
)
async def test_each_input_is_promoted_once_and_in_order(client, model, directory, bursts, rng):
    chat = await Chat.create(client, model, directory)
    choices = [[], [], [Call("glob", pattern="*")], [Call("bash", command="true")]]
    chat.script(lambda _: Reply("a", rng.choice([0.0, 0.01]), "b", calls=rng.choice(choices)))
    sent = []

    async def act(action):
        if action in ("interrupt", "resume", "wait"):
            await getattr(client, action)(chat.id)
        else:
            sent.append(text := f"{action} {len(sent)}")
            options = {"queue": action == "queue", "resume": action != "hold"}
            await chat.prompt(text, auto_approve=True, **options)

    await act("steer")
    for burst in bursts:
        await asyncio.gather(*map(act, burst))
    await client.interrupt(chat.id)
    await act("queue")
    await chat.settled()

    check_promotions(await chat.events())
    seen = [
        text
        for text in chat.requests[-1].texts("user")
        if text.split()[0] in ("steer", "queue", "hold")
    ]
    assert sorted(seen) == sorted(sent)
