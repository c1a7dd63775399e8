"""The turn loop, and odd things that models do."""

import asyncio
import json

from tenure import v1 as pb
from tenure.core import limits, notes
from tenure.llm.request import RequestBuilder
from tenure.testing import Call, Gate, Reply
from tests.support.chat import Chat
from tests.support.waiting import eventually, is_gone, pid_in


async def test_an_agent_reads_edits_and_runs(chat, directory):
    (directory / "greet.sh").write_text("echo helo\n")
    chat.script(
        Reply("Looking. ", calls=[Call("read", path="greet.sh")]),
        Reply(calls=[Call("edit", path="greet.sh", old="helo", new="hello")]),
        Reply(calls=[Call("bash", command="sh greet.sh")]),
        Reply("Fix", "ed."),
    )
    assert await chat.run("fix the typo") == "Looking. Fixed."

    assert chat.requests[-1].texts("tool") == [
        "echo helo\n",
        "Made 1 replacement in greet.sh.",
        "hello\n",
    ]
    session = await chat.get()
    assert (session.status, session.title, session.owner_id) == (pb.STATUS_IDLE, "fix the typo", "")
    answers = await chat.events("answer_ended")
    assert session.usage.output_tokens == sum(each.usage.output_tokens for each in answers) > 0
    events = await chat.events()
    assert [event.seq for event in events] == list(range(session.last_seq + 1))
    assert [turn.step for turn in await chat.events("turn_started")] == [1, 2, 3, 4]


async def test_each_request_extends_the_last_and_names_its_session(chat):
    await chat.call(Call("glob", pattern="*"))
    await chat.call(Call("bash", command="true"))
    for earlier, later in zip(chat.requests, chat.requests[1:], strict=False):
        assert later.messages[: len(earlier.messages)] == earlier.messages
        assert later.headers["x-session-affinity"] == chat.id


async def test_the_log_alone_rebuilds_each_request(chat, client):
    await chat.call(Call("bash", command="echo one"), Call("read", path="missing"))
    await client.switch_model(chat.id, "scripted/small")
    await chat.call(Call("glob", pattern="*"))

    messages, rebuilt = await chat.messages(), []
    [started] = await chat.events("context_started")
    for turn in await chat.events("turn_started"):
        stored = b"".join([piece async for piece in client.content(chat.id, turn.setup_hash.hex())])
        builder = RequestBuilder(
            turn.model, pb.RequestSetup.FromString(stored), chat.id, started.epoch.baseline
        )
        position = [message.id for message in messages].index(turn.message_id)
        rebuilt.append(json.loads(builder.body(messages, position)))
    assert rebuilt == [request.body for request in chat.requests]
    assert (rebuilt[-1]["model"], rebuilt[-1]["max_tokens"]) == ("small", 500)


async def test_a_read_only_turn_is_one_commit_and_one_with_effects_is_two(chat):
    chat.script(*[Reply(calls=[Call("bash", command="true")])] * 5, "done")
    await chat.run()
    chat.script(*[Reply(calls=[Call("read", path="a")])] * 5, "done")
    await chat.run()

    commits = {}
    for event in await chat.events():
        commits.setdefault(event.time.ToNanoseconds(), []).append(event.WhichOneof("body"))
    shapes = list(commits.values())
    assert shapes.count(["answer_ended", "tool_started"]) == 5
    assert shapes.count(["tool_ended", "turn_started"]) >= 5
    assert ["answer_ended", "tool_ended", "turn_started"] in shapes


async def test_nul_is_stored_and_returned(chat):
    calls = [Call("bash", command=r"printf 'a\0b'"), Call("read", raw='{"k\\u0000ey": 1}')]
    chat.script(Reply("t\0xt", calls=[*calls, Call("read", path="no\0pe")]), "done")
    assert await chat.run("pro\0mpt") == "t\0xtdone"

    user, answer, _ = await chat.messages()
    output, bad_key, bad_path = (part.tool.result for part in answer.assistant.parts[1:])
    assert (user.user.text, (await chat.get()).title) == ("pro\0mpt", "pro\0mpt")
    assert output.output == "a\0b"
    assert "k\0ey" in bad_key.error
    assert "not a usable path" in bad_path.error
    assert chat.requests[-1].texts("user") == ["pro\0mpt"]
    assert "k\0ey" in chat.requests[-1].texts("tool")[1]


async def test_split_and_lone_surrogates_and_line_separators(chat, directory):
    half = Gate()
    write = Call("write", raw='{"path": "f", "content": "\\ud83d!"}')
    chat.script(Reply("a\ud83d", half, "\ude00b", "\ude00c\u2028d", "\ud83d", calls=[write]), ".")
    running = asyncio.create_task(chat.run())
    await chat.until(lambda update: update.delta.text == "a")
    half.open()

    assert await running == "a😀b\ufffdc\u2028d\ufffd."
    assert chat.requests[-1].texts("assistant") == ["a😀b\ufffdc\u2028d\ufffd"]
    assert (directory / "f").read_text() == "\ufffd!"


async def test_recurring_and_empty_call_ids_are_distinct_calls(chat):
    def echo(word, call_id):
        return Call("bash", id=call_id, command=f"echo {word}")

    chat.script(
        Reply(calls=[echo("a", "search:0")]),
        Reply(calls=[echo("b", "search:0"), echo("c", ""), echo("d", ""), echo("e", "x" * 46)]),
        "done",
    )
    await chat.run()
    results = [m for m in chat.requests[-1].messages if m["role"] == "tool"]
    assert [result["content"] for result in results] == ["a\n", "b\n", "c\n", "d\n", "e\n"]
    assert results[0]["tool_call_id"] == "search:0"
    assert len({result["tool_call_id"] for result in results}) == 5


async def test_empty_answers_and_outputs_leave_the_next_request_valid(chat):
    chat.script(Reply("", calls=[Call("bash", command="true")]), Reply(reasoning="hm"), " ", "ok")
    await chat.run("one")
    await chat.settled()
    last = chat.requests[-1]
    assert last.texts("tool") == ["(no output)"]
    assert last.texts("user") == ["one", notes.NO_ANSWER, notes.NO_ANSWER]


async def test_calls_run_when_the_finish_reason_is_stop(chat, directory):
    chat.script(Reply(calls=[Call("bash", command="touch ran")], finish="stop"), "done")
    assert await chat.run() == "done"
    assert (directory / "ran").exists()


async def test_a_call_cut_by_the_length_limit_does_not_run(chat, directory):
    calls = [Call("bash", command="touch whole"), Call("bash", raw='{"command": "touch cut')]
    chat.script(Reply(calls=calls, finish="length"), "done")
    await chat.run()
    assert [path.name for path in directory.iterdir()] == ["whole"]
    assert "length limit" in chat.requests[-1].texts("tool")[1]


async def test_unknown_tools_and_bad_arguments_are_tool_errors(chat):
    unknown, unnamed, not_json, not_object, missing = await chat.call(
        Call("fly"), Call("a b", x=1), Call("read", raw="{"), Call("read", raw="[]"), Call("read")
    )
    assert "no tool 'fly'" in unknown
    assert "no tool 'a b'" in unnamed
    assert "not valid JSON" in not_json
    assert "must be a JSON object" in not_object
    assert "path: Field required" in missing


async def test_calls_run_together_and_results_keep_their_order(chat):
    first_waits_for_second = "until [ -e flag ]; do sleep 0.01; done; echo first"
    results = await chat.call(
        Call("bash", command=first_waits_for_second),
        Call("bash", command="touch flag; echo second"),
    )
    assert results == ["first\n", "second\n"]


async def test_at_most_eight_calls_run_at_once(chat):
    await chat.call(*[Call("bash", command="true")] * 20)
    running = most = 0
    for event in await chat.events():
        running += event.HasField("tool_started") - event.HasField("tool_ended")
        most = max(most, running)
    assert most == limits.PARALLEL_CALLS


async def test_calls_on_one_file_keep_their_order(chat):
    edits = [Call("edit", path="./f", old=f"v{n}", new=f"v{n + 1}") for n in range(6)]
    results = await chat.call(Call("write", path="f", content="v0"), *edits, Call("read", path="f"))
    assert results[-1] == "v6"


async def test_a_result_is_durable_while_another_call_still_runs(chat, client):
    chat.script(Reply(calls=[Call("bash", command="sleep 60"), Call("bash", command="echo quick")]))
    await chat.prompt(auto_approve=True)
    ended = await chat.until(lambda update: update.event.HasField("tool_ended"))
    assert ended.event.tool_ended.result.output == "quick\n"
    await client.interrupt(chat.id)


async def test_the_step_limit_ends_in_a_wrap_up_without_tools(chat):
    chat.script(lambda _: Reply("more", calls=[Call("glob", pattern="*")]))
    await chat.run()
    await chat.settled()
    *working, last = chat.requests
    assert len(working) == 39
    assert all(request.body["tools"] for request in working)
    assert "tools" not in last.body
    assert last.texts("user")[-1] == notes.STEP_LIMIT


async def test_an_answer_is_cut_at_its_size_limit(chat):
    chat.script(Reply(*["é" * 100_000] * 30, calls=[Call("bash", command="true")]))
    assert await chat.run() == "é" * (limits.ANSWER_BYTES // 2)
    [answer] = await chat.events("answer_ended")
    assert (answer.finish, len(answer.parts)) == (pb.FINISH_LENGTH, 1)


async def test_interrupt_keeps_partial_text_and_the_inbox(chat, client):
    chat.script(Reply("half an ans", Gate()), "a", "b")
    await chat.prompt("first")
    await chat.until(lambda update: update.delta.text)
    await chat.prompt("later", queue=True)

    assert (await client.interrupt(chat.id)).status == pb.STATUS_INTERRUPTED
    assert await chat.inbox() == ["later"]
    assert await chat.run("next") == "ab"
    assert chat.requests[-1].texts("user") == ["first", "next", "later"]
    assert chat.requests[-1].texts("assistant") == ["half an ans", "a"]


async def test_interrupt_during_a_command_tells_the_model_that_it_had_started(
    chat, client, directory
):
    command = "touch x; echo so far; sleep 60 & echo $! > pid; wait"
    chat.script(Reply(calls=[Call("bash", command=command)]), "ok")
    await chat.prompt(auto_approve=True)
    pid = await pid_in(directory / "pid")
    await client.interrupt(chat.id)
    await eventually(lambda: is_gone(pid))

    await chat.run()
    assert chat.requests[-1].texts("tool") == [f"Error: {notes.INTERRUPTED}\nso far"]


async def test_resume_goes_on_from_an_interrupted_answer(chat, client):
    chat.script(Reply("one two", Gate()), " three")
    await chat.prompt("count")
    await chat.until(lambda update: update.delta.text)
    await client.interrupt(chat.id)
    await client.resume(chat.id)
    await chat.settled()
    assert chat.requests[-1].texts("user") == ["count", notes.GO_ON]


async def test_interrupting_a_stopped_session_changes_nothing(chat, client):
    assert await client.interrupt(chat.id) == await chat.get()
    assert len(await chat.events()) == 1


async def test_fifty_slow_model_calls_share_a_pool_of_two(client, model, directory):
    gate = Gate()
    chats = [await Chat.create(client, model, directory) for _ in range(50)]
    for chat in chats:
        chat.script(Reply(gate, "done"))
    running = asyncio.gather(*(chat.run() for chat in chats))
    await eventually(lambda: all(chat.requests for chat in chats))
    gate.open()
    assert await running == ["done"] * 50


async def test_a_directory_may_set_the_prompt_and_nothing_else(chat, directory):
    (directory / "tenure.toml").write_text('agents.default.prompt = "Be terse."')
    chat.script("ok")
    await chat.run()
    assert chat.requests[0].texts("system")[0].startswith("Be terse.")

    (directory / "tenure.toml").write_text('[providers.scripted]\nbase_url = "http://127.0.0.1:1"')
    await chat.run("kept")
    session = await chat.settled(pb.STATUS_FAILED)
    assert session.error.message.startswith(f"{directory}/tenure.toml: providers:")
    assert await chat.inbox() == ["kept"]
