"""Providers that refuse, stall or hang up."""

import pytest

from tenure import v1 as pb
from tenure.core import notes
from tenure.testing import Call, Gate, Refusal, Reply
from tests.conftest import KEY
from tests.support.chat import Chat
from tests.support.proxy import Proxy

AT_ONCE = {"retry-after-ms": "1"}


async def test_a_transient_failure_is_a_visible_retry(chat):
    chat.script(Refusal(503, "busy", headers=AT_ONCE), Refusal(429, headers=AT_ONCE), "at last")
    assert await chat.run() == "at last"
    changes = [c for c in await chat.events("status_changed") if c.status == pb.STATUS_RETRYING]
    assert [change.retry.attempt for change in changes] == [2, 3]
    assert changes[0].error.message == "scripted/model: HTTP 503: busy"
    assert chat.requests[0].body == chat.requests[2].body
    assert [(t.step, t.attempt) for t in await chat.events("turn_started")] == [
        (1, 1),
        (1, 2),
        (1, 3),
    ]


async def test_the_providers_delay_is_honoured_and_can_be_interrupted(chat, client):
    chat.script(Refusal(429, headers={"retry-after": "100"}))
    await chat.prompt()
    event = (await chat.until(lambda u: u.event.status_changed.HasField("retry"))).event
    session = await chat.get()
    assert session.status == pb.STATUS_RETRYING
    assert 90 < session.retry.next_time.seconds - event.time.seconds <= 121
    assert (await client.interrupt(chat.id)).status == pb.STATUS_INTERRUPTED
    assert len(chat.requests) == 1


async def test_retries_run_out_and_the_next_prompt_works(chat):
    chat.script(*[Refusal(500, headers=AT_ONCE)] * 3, "fine")
    await chat.run("first")
    assert (await chat.settled(pb.STATUS_FAILED)).error.reason == pb.ERROR_REASON_MODEL_ERROR
    assert await chat.run("second") == "fine"
    assert chat.requests[-1].texts("user") == ["first", "second"]
    assert not (await chat.settled()).HasField("error")


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        (Refusal(401, f"Incorrect key: {KEY}"), "check the API key"),
        (Refusal(429, "No funds", code="insufficient_quota"), "add credit"),
        (Refusal(404, "no such model"), "no such model"),
    ],
)
async def test_a_permanent_refusal_is_not_retried_and_hides_the_key(chat, refusal, advice):
    chat.script(refusal)
    await chat.run()
    assert advice in (await chat.settled(pb.STATUS_FAILED)).error.message
    assert [request.headers["authorization"] for request in chat.requests] == [f"Bearer {KEY}"]
    assert KEY not in str(await chat.events())


async def test_after_a_cut_stream_the_text_is_kept_and_the_call_is_not_run(chat, directory):
    chat.script(Reply("one two", calls=[Call("bash", command="touch x")], cut=True), " three")
    assert await chat.run() == "one two three"
    assert chat.requests[1].messages[-2:] == [
        {"role": "assistant", "content": "one two"},
        {"role": "user", "content": notes.GO_ON},
    ]
    assert not (directory / "x").exists()


@pytest.mark.parametrize(
    "stall", [Reply("a chunk", Gate()), Reply(*[b": ping\n\n", 0.05] * 2000)], ids=["idle", "pings"]
)
async def test_silence_and_pings_meet_a_deadline(chat, client, stall):
    await client.switch_model(chat.id, "impatient/model")
    chat.script(stall, stall)
    await chat.run()
    assert "before the deadline" in (await chat.settled(pb.STATUS_FAILED)).error.message
    assert len(chat.requests) == 2


async def test_a_server_that_stays_connected_after_done_does_not_hold_the_turn(chat):
    chat.script(Reply("whole", b"data: [DONE]\n\n", Gate()))
    assert await chat.run() == "whole"
    await chat.settled()


async def test_a_kept_connection_that_the_server_has_closed_costs_no_attempt(
    new_cluster, model, directory
):
    async with Proxy(model.url.split("/")[2]) as link:
        config = f'[providers.far]\nbase_url = "http://{link.address}/v1"\nmax_attempts = 1\n'
        async with new_cluster(config=config).client() as client:
            chat = await Chat.create(client, model, directory, model="far/model")
            chat.script("one", lambda _: "two")
            assert await chat.run() == "one"
            link.lose_answer_to = b"POST"
            assert await chat.run() == "two"
