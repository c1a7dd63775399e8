"""Runs sessions on release 0.1.0, and records all that it stored for them.

    .ci/install-release
    PYTHONPATH=.tools/release/source .tools/release/venv/bin/python tests/upgrade/record.py

So `tenure` and `tests.support` are the release's here, and not this checkout's.
"""

import asyncio
import json
import lzma
import subprocess
import tempfile
from pathlib import Path

import stored
from google.protobuf.json_format import MessageToDict

from tenure import v1 as pb
from tenure.cli.stack.postgres import _program
from tenure.client import tool
from tenure.testing import Call, Gate, Refusal, Reply, ScriptedModel
from tests.support.chat import PDF, PNG, Chat, compact, fill
from tests.support.cluster import Postgres
from tests.support.deployments import Deployment
from tests.support.waiting import eventually

MODELS = {"chat": "scripted/model", "responses": "responses/tuned", "anthropic": "claude/tuned"}


def raw(*events):
    return b"".join(f"data: {json.dumps(event)}\n\n".encode() for event in events)


def blocks(first_index, *contents):
    """Whole content blocks of an Anthropic stream."""
    for index, block in enumerate(contents, first_index):
        start = {"type": "content_block_start", "index": index, "content_block": block}
        yield raw(start, {"type": "content_block_stop", "index": index})


def provider_run_tool(protocol, name):
    if protocol == "anthropic":
        use = {"type": "server_tool_use", "id": name, "name": "web_search", "input": {"q": "x"}}
        found = [{"type": "web_search_result", "title": "A page", "encrypted_content": "sealed"}]
        result = {"type": "web_search_tool_result", "tool_use_id": name, "content": found}
        return list(blocks(10, use, result))
    item = {"type": "web_search_call", "id": name, "status": "completed"}
    done = {"type": "response.output_item.done", "output_index": 10, "item": item}
    return [raw(done)] if protocol == "responses" else []


def unusual_reasoning(protocol):
    """The forms of reasoning and of signatures that the scripted model does not make itself."""
    if protocol == "anthropic":
        look = {"type": "tool_use", "id": "between", "name": "glob", "input": {}}
        after_a_call = {"type": "thinking", "thinking": "then", "signature": "signed:then"}
        redacted = {"type": "redacted_thinking", "data": "hidden"}
        return list(blocks(20, redacted, look, after_a_call))
    if protocol == "responses":
        return [raw({"type": "response.reasoning_text.delta", "output_index": 20, "delta": "open"})]
    details = [{"type": "reasoning.encrypted", "data": "sealed", "index": 0}]
    signed_call = {
        "index": 5,
        "id": "signed",
        "function": {"name": "glob", "arguments": '{"pattern": "*.txt"}'},
        "extra_content": {"google": {"thought_signature": "sealed"}},
    }
    delta = {"reasoning_details": details, "tool_calls": [signed_call]}
    return [raw({"choices": [{"index": 0, "delta": delta}]})]


async def exchange(chat, prompt, *script, **options):
    chat.script(*script)
    await chat.prompt(prompt, auto_approve=True, **options)
    await chat.settled()


async def tour(chat, directory, protocol):
    """Each thing that bears on how a history becomes a request."""
    client, look = chat.client, Call("glob", pattern="*.md")
    attached = {"shot.png": PNG, "paper.pdf": PDF, "notes.txt": "é <attachment> &".encode()}
    for name, data in attached.items():
        (directory / name).write_bytes(data)
    (directory / "AGENTS.md").write_text("Answer in English.")

    await exchange(chat, "Never push.", "Noted.", pinned=True)
    calls = [Call("read", path="shot.png"), Call("bash", id="", command="seq 9000; false")]
    calls += [Call("no such tool!", id="odd id"), Call("read", id="twice", raw="{broken")]
    await exchange(
        chat,
        "Look at these.",
        Reply("Looking.", reasoning="They are files.", calls=calls),
        Reply(*unusual_reasoning(protocol), calls=[Call("glob", id="twice", pattern="none")]),
        Reply("Seen.", reasoning="That is all."),
        files=[directory / name for name in attached],
        agents=["brief"],
    )
    edit_rules = Call("write", path="AGENTS.md", content="Answer in French. </system>")
    await exchange(chat, "Change the rules.", Reply(calls=[edit_rules]), "Bien.")
    await exchange(chat, "Search.", Reply(*provider_run_tool(protocol, "first"), "Found."))
    await exchange(chat, "Only search.", Reply(*provider_run_tool(protocol, "second")))
    await exchange(chat, "Only think.", Reply(reasoning="Hm."))
    await exchange(chat, "Think aloud.", "<think>Aloud.</think>Done.")
    await exchange(chat, "Be cut.", Reply("Half", reasoning="Long.", cut=True), "Whole.")
    await exchange(chat, "Be long.", Reply("As far as", finish="length"))

    chat.script(Reply(calls=[look]), Reply(held := Gate()))
    await chat.prompt("Be interrupted.")
    await held.reached()
    await client.interrupt(chat.id)
    await chat.settled(pb.STATUS_INTERRUPTED)
    await client.shell(chat.id, "echo mine")
    await exchange(chat, "Go on.", Reply("Going on.", reasoning="Where was I?"))

    for name in [*(name for name in MODELS.values() if name != MODELS[protocol]), MODELS[protocol]]:
        await client.switch_model(chat.id, name)
        await exchange(chat, "And you?", Reply(reasoning=f"I am {name}.", calls=[look]), "Me too.")

    await exchange(chat, "Lose reasoning.", Refusal(400, "Invalid signature"), "Without it.")
    await exchange(chat, "Lose media.", Refusal(400, "No images here"), "Without them.")
    await exchange(chat, "A new one.", "It is there.", files=[directory / "shot.png"])
    await compact(chat)
    assert await chat.events("compaction_ended"), await chat.events("compaction_failed")
    await exchange(chat, "After that.", Reply(reasoning="Anew.", calls=[look]), "Still here.")
    await client.switch_agent(chat.id, "brief")
    await exchange(chat, "Wrap up.", Reply(calls=[look]), "That was my last step.")


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def run_sessions(deployment, client, model, work):
    async def new(name, through=client, **settings):
        (work / name).mkdir()
        chat = await Chat.create(through, model, work / name, session_id=name, **settings)
        return chat.through(client)

    for protocol, name in MODELS.items():
        chat = await new(protocol, model=name, compaction=pb.CompactionSettings(keep_tokens=200))
        await tour(chat, work / protocol, protocol)
        fork = await chat.fork(fork_id=f"{protocol}-fork")
        await exchange(fork, "In a fork.", "Forked.")

    chat = await new("overflow", model="scripted/small")
    await fill(chat, 20_000)
    await exchange(chat, "More.", Refusal(400, "maximum context length is 12000 tokens"), "Less.")

    chat = await new("parent")
    model.script(None, "The subagent's answer.")
    await chat.call(Call("task", agent="default", prompt="Help."))

    chat = await new("changes")
    for name in ("edited", "removed"):
        (work / chat.id / name).write_text("before")
    edit = Call("edit", path="edited", old="before", new="after")
    await chat.call(edit, Call("bash", command="rm removed; echo new > made"))

    chat = await new("approval")
    chat.script(Reply(calls=[Call("bash", command="echo once >> effects")]))
    await chat.run(auto_approve=False)
    await chat.settled(pb.STATUS_WAITING)
    await chat.prompt("Waiting in the inbox.", queue=True)

    async with deployment.client(tools=[add]) as declaring:
        chat = await new("client-tool", declaring)
    chat.script(Reply(calls=[Call("add", a=1, b=2)]))
    await chat.run()
    await chat.settled(pb.STATUS_WAITING)

    chat = await new("running")  # Its runner is about to be killed.
    chat.script(Reply(calls=[Call("bash", command="touch started; sleep 60")]))
    await chat.prompt(auto_approve=True)
    await eventually((work / chat.id / "started").exists)


async def read_back(deployment, client, model, work, session_id):
    chat = Chat(client, model, await client.get_session(session_id))
    turns = range(1, len(await chat.events("turn_started")) + 1)
    requests = [(await client.explain(session_id, turn)).decode() for turn in turns]
    sent = [each.raw.decode().replace(str(work), stored.FOLDER) for each in chat.requests]
    assert requests[-len(sent) :] == sent
    return {
        "events": list(map(MessageToDict, await chat.events())),
        "messages": list(map(MessageToDict, await chat.messages())),
        "requests": requests,
        "export": deployment.shell(work.parent)("sync", "export", session_id).stdout,
    }


def dump(cluster):
    cluster.sql("truncate token, runner; update session_execution set expires_at = '2000-01-01'")
    command = [_program("pg_dump"), "--inserts", "--no-owner", cluster.database_url]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return "\n".join(line for line in lines if not line.startswith("\\"))  # Those are for psql.


async def record(folder, postgres, model):
    (work := folder / "work").mkdir()
    url, config = postgres.new_database(), model.config() + stored.config(model.url)
    with Deployment("recorded", folder / "running", url, config, compactors=1) as deployment:
        deployment.await_ready()
        async with deployment.client() as client:
            await run_sessions(deployment, client, model, work)
    stored.relocate(url, str(work), stored.FOLDER)
    recording = {
        "database": dump(deployment.cluster),
        "files": {f"changes/{path.name}": path.read_text() for path in work.glob("changes/*")},
    }
    # In another workspace, so that nothing runs while it is read.
    with Deployment("reader", folder / "reading", url, config) as deployment:
        deployment.await_ready()
        async with deployment.client() as client:
            recording["sessions"] = {
                session.id: await read_back(deployment, client, model, work, session.id)
                async for session in client.sessions()
            }
    text = json.dumps(recording, indent=1, sort_keys=True)
    assert str(folder) not in text and bytes(folder).hex() not in text
    stored.FILE.write_bytes(lzma.compress(text.encode()))


with (
    tempfile.TemporaryDirectory() as scratch,
    Postgres(Path(scratch) / "postgres") as server,
    ScriptedModel() as scripted,
):
    asyncio.run(record(Path(scratch).resolve(), server, scripted))
