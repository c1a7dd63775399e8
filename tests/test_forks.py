"""Forks, and rebuilding any turn's request."""

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import notes
from tenure.testing import Call, Gate, Refusal, Reply
from tests.support.chat import PNG, compact


async def test_a_fork_from_any_message_has_the_history_up_to_there(new_chat, client):
    chat = await new_chat("medium", keep_tokens=0)
    await chat.call(Call("bash", command="seq 50000"))
    await compact(chat)
    await client.switch_model(chat.id, "anthropic/model")
    await client.shell(chat.id, "echo hi")
    chat.script("seen")
    await chat.prompt(files=[pb.Attachment(data=PNG)])
    await chat.settled()

    messages = await chat.messages()
    forks = [await chat.fork(message_id=message.id) for message in messages]
    await client.delete_session(chat.id)
    for count, fork in enumerate(forks, 1):
        assert await fork.messages() == messages[:count]
        session = await fork.settled()
        assert (session.forked_from, session.usage) == (chat.id, pb.Usage())
        fork.script("on")
        assert await fork.run("next") == "on"
    assert forks[-1].requests[0].files == [("image/png", PNG)]
    stored = messages[1].assistant.parts[0].tool.result.full_output
    assert (
        len(b"".join([p async for p in client.content(forks[1].id, stored.hash)]))
        == stored.size_bytes
    )


async def test_a_fork_of_a_session_at_work_takes_nothing_that_is_open(chat, client, directory):
    chat.script(Reply(calls=[Call("bash", command="echo >> ran")]), "done", "and this")
    await chat.run(auto_approve=False)
    await chat.prompt("later", queue=True)
    fork = await chat.fork()
    session = await fork.settled()
    assert (session.inbox_size, list(session.approvals), await fork.inbox()) == (0, [], [])
    fork.script("on")
    await fork.run()
    assert await chat.inbox() == ["later"]
    assert not (directory / "ran").exists()

    # The source can still run the call, in the directory that the two share.
    await client.approve(chat.id, (await chat.get()).approvals[0].id)
    await chat.settled()
    assert (directory / "ran").exists()
    assert fork.requests[0].texts("tool") == [f"Error: {notes.RAN_ELSEWHERE}"]


async def test_forking_is_safe_to_repeat_and_takes_no_other_id(chat, client, new_chat):
    other = await new_chat()
    first = await client.fork(chat.id, fork_id=f"{chat.id}.1")
    assert await client.fork(chat.id, fork_id=first.id) == await client.get_session(first.id)
    for options, words in [({"fork_id": other.id}, "already"), ({"message_id": "x"}, "no message")]:
        with pytest.raises(TenureError, match=words):
            await client.fork(chat.id, **options)
    assert (await other.get()).last_seq == 0


async def test_every_request_is_rebuilt_exactly_from_the_log(new_chat, client, directory):
    chat = await new_chat("medium", keep_tokens=50)
    look = [Call("glob", pattern="*")]
    chat.script(Reply("a", gate := Gate(), reasoning="hm", calls=look), Refusal(500), "b")
    await chat.prompt()
    await gate.reached()
    await chat.prompt("a steer")
    gate.open()
    await chat.settled()
    chat.script(lambda _: Reply("ok", reasoning="hm"))
    for change in (
        lambda: client.switch_model(chat.id, "responses/model"),
        lambda: client.switch_model(chat.id, "anthropic/tuned"),
        lambda: client.shell(chat.id, "echo 'Be brief.' > AGENTS.md"),
        lambda: client.shell(chat.id, "echo 'agents.default.prompt = \"New.\"' > tenure.toml"),
        lambda: client.switch_model(chat.id, "scripted/medium"),
        lambda: compact(chat),
        lambda: client.switch_agent(chat.id, "ruled"),
    ):
        await change()
        await chat.run()
        await chat.run()
    assert (await chat.get()).checkpoint_seq

    fork = await chat.fork()
    for turn, request in enumerate(chat.requests, 1):
        assert await client.explain(chat.id, turn) == request.raw
        assert await client.explain(fork.id, turn) == request.raw
    with pytest.raises(TenureError, match="no turn 99"):
        await client.explain(chat.id, 99)
