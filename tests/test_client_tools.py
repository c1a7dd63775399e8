"""Tools that a client carries out."""

import asyncio

import pytest

from tenure import v1 as pb
from tenure.client import TenureError, tool
from tenure.core import limits, notes
from tenure.testing import Call, Reply
from tests.support.chat import PNG, Chat
from tests.support.waiting import eventually


@tool
def add(a: int, b: int = 1) -> dict[str, int]:
    """Add two numbers."""
    return {"sum": a + b}


@tool
async def picture(call_id: str, broken: bool = False) -> bytes:
    assert call_id.startswith("call_")
    return b"\xff" if broken else PNG


async def declared(cluster, client, model, directory):
    """A session whose calls nobody answers by itself."""
    async with cluster.client(tools=[add]) as declaring:
        return (await Chat.create(declaring, model, directory)).through(client)


async def test_decorated_functions_are_tools(cluster, model, directory):
    async with cluster.client(tools=[add, picture]) as client:
        chat = await Chat.create(client, model, directory)
        calls = [Call("add", a=2), Call("add", a="x"), Call("add", raw='{"a": NaN}')]
        good, invalid, not_json, _, broken = await chat.call(
            *calls, Call("picture"), Call("picture", broken=True)
        )
    assert good == '{"sum":3}'
    assert "valid integer" in invalid
    assert "not valid JSON" in not_json
    assert "is not a PNG" in broken
    assert chat.requests[-1].files == [("image/png", PNG)]
    *_, adding, picturing = (each["function"] for each in chat.requests[0].body["tools"])
    assert (adding["description"], adding["parameters"]["required"]) == ("Add two numbers.", ["a"])
    assert list(picturing["parameters"]["properties"]) == ["broken"]
    assert add(1) == {"sum": 2}


async def test_a_result_counts_once_and_a_long_one_is_stored(cluster, client, model, directory):
    chat = await declared(cluster, client, model, directory)
    chat.script(Reply(calls=[Call("add", a=1)]), "done")
    await chat.run()
    [call] = (session := await chat.settled(pb.STATUS_WAITING)).pending_calls
    assert (call.tool, call.arguments, session.owner_id) == ("add", '{"a": 1}', "")

    output = "x" * 5 * limits.MIB
    await asyncio.gather(*(client.submit_result(chat.id, call.id, output) for _ in range(3)))
    await chat.settled()
    [ended] = await chat.events("tool_ended")
    assert ended.result.full_output.size_bytes == len(output)
    with pytest.raises(TenureError) as error:
        await client.submit_result(chat.id, call.id, "another")
    assert error.value.reason == pb.ERROR_REASON_CALL_NOT_PENDING


async def test_an_interrupt_gives_a_call_up_and_stops_its_function(cluster, model, directory):
    begun, stopped = asyncio.Event(), asyncio.Event()

    @tool
    async def endless():
        begun.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    async with cluster.client(tools=[endless]) as client:
        chat = await Chat.create(client, model, directory)
        chat.script(Reply(calls=[Call("endless")]))
        running = asyncio.create_task(chat.run())
        await begun.wait()
        assert not (await client.interrupt(chat.id)).pending_calls
        await asyncio.gather(running, stopped.wait())
        assert (await chat.events("tool_ended"))[0].result.error == notes.GIVEN_UP


async def test_tools_can_be_declared_while_turns_commit(cluster, chat):
    chat.script(lambda _: Reply("more", calls=[Call("glob", pattern="x")]))
    await chat.prompt()
    async with cluster.client(tools=[add]) as client:
        seqs = [(await client.declare_tools(chat.id)).client_tools_seq for _ in range(20)]
    await chat.settled()
    assert seqs == [event.seq for event in await chat.events() if event.HasField("session_updated")]
    await chat.run()
    assert "Add two numbers." in str(chat.requests[-2].body["tools"])


async def test_a_function_whose_own_work_is_cancelled_fails_its_call(cluster, model, directory):
    @tool
    async def cancelled():
        raise asyncio.CancelledError

    async with cluster.client(tools=[cancelled]) as client:
        chat = await Chat.create(client, model, directory)
        assert await chat.call(Call("cancelled")) == ["Error: CancelledError: "]


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ({"name": "bash"}, "already a tool"),
        ({"name": "a b"}, "name is"),
        ({"name": "a", "parameters": "{"}, "schema"),
        ({"name": "a", "parameters": '{"type": "string"}'}, "schema"),
        ({"name": "a", "description": "x" * 300_000}, "256 KiB"),
    ],
)
async def test_a_tool_that_providers_would_refuse_is_refused(cluster, directory, definition, words):
    bad = tool(lambda: None)
    bad.definition = pb.ToolDefinition(**definition)
    async with cluster.client(tools=[bad]) as client:
        with pytest.raises(TenureError, match=words):
            await client.create_session(directory)


async def test_a_result_and_an_approval_resume_once_after_every_process_is_replaced(
    new_cluster, model, directory
):
    cluster, seen = new_cluster(), []

    @tool
    def note(call_id: str) -> str:
        seen.append(call_id)
        return "noted"

    async with cluster.client(tools=[note]) as declaring, cluster.client() as client:
        chat = (await Chat.create(declaring, model, directory)).through(client)
        chat.script(Reply(calls=[Call("note"), Call("bash", command="echo >> ran")]), "done")
        await chat.run(auto_approve=False)
        session = await chat.get()
    for service in (*cluster.runners, *cluster.replicas):
        service.kill()
    await asyncio.gather(*(each.start() for each in (*cluster.runners, *cluster.replicas)))

    async with cluster.client(tools=[note]) as client:
        await asyncio.gather(client.wait(chat.id), client.wait(chat.id))
        await eventually(lambda: seen)
        for _ in range(2):
            await client.approve(chat.id, session.approvals[0].id)
        await chat.through(client).settled()
    assert seen == [session.pending_calls[0].id]
    assert ((directory / "ran").read_text(), len(chat.requests)) == ("\n", 2)
