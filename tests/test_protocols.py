"""`responses` and `anthropic` beside `chat`, and moving a session between them."""

import asyncio
import json
import random

import pytest

from tenure import v1 as pb
from tenure.core import notes
from tenure.llm.errors import ModelError, Overflow
from tenure.llm.request import RequestBuilder
from tenure.testing import Call, Gate, Refusal, Reply
from tenure.testing.rules import BrokenRule, check_request
from tests.conftest import KEY
from tests.support.chat import Chat
from tests.support.streams import decode
from tests.support.waiting import eventually

MODELS = ["scripted/model", "responses/model", "anthropic/model"]
SIGNING = MODELS[1:]
GLOB = Call("glob", pattern="*")


def sse(*events):
    return b"".join(f"data: {json.dumps(event)}\n\n".encode() for event in events)


def block(index, **opened):
    return {"type": "content_block_start", "index": index, "content_block": opened}


def signatures(request):
    return json.dumps(request.body).count("signed:")


@pytest.mark.parametrize("name", MODELS)
async def test_each_protocol_holds_a_conversation_with_tools(client, model, directory, name):
    chat = await Chat.create(client, model, directory, model=name)
    calls = [Call("bash", command="echo hi"), Call("read", path="missing"), Call("glob", raw="")]
    chat.script(Reply("Let ", "me\u2028look.", reasoning="hm", calls=calls), "Done.")
    assert await chat.run() == "Let me\u2028look.Done."
    first, second = chat.requests
    assert second.messages[: len(first.messages)] == first.messages
    assert [text[:5] for text in second.texts("tool")] == ["hi\n", "Error", "Error"]
    assert second.headers["x-session-affinity"] == chat.id
    assert signatures(second) == (name in SIGNING)
    assert (await chat.get()).usage.input_tokens > 0


async def test_cache_hints_keys_and_a_models_own_settings(chat, client):
    for name in ("responses/model", "anthropic/tuned"):
        await client.switch_model(chat.id, name)
        await chat.call(Call("read", path="missing"))
    responses, anthropic = chat.requests[0].body, chat.requests[-1]
    assert (responses["store"], responses["prompt_cache_key"]) == (False, chat.id)
    assert (anthropic.headers["x-api-key"], anthropic.headers["anthropic-beta"]) == (
        KEY,
        "a-feature",
    )
    body = anthropic.body
    assert body["cache_control"] == body["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert (body["max_tokens"], body["output_config"]) == (77, {"effort": "high"})
    assert [tool["name"] for tool in body["tools"]][-2:] == ["task", "web_search"]
    assert body["messages"][-1]["content"][0]["is_error"] is True


async def test_an_id_that_anthropic_refuses_is_mapped_on_call_and_result(chat, client):
    await chat.call(Call("glob", id="functions.Bash:0", pattern="*"))
    assert "functions.Bash:0" in str(chat.requests[-1].body)
    await client.switch_model(chat.id, "anthropic/model")
    await chat.call(GLOB)
    assert "functions.Bash:0" not in str(chat.requests[-1].body)


@pytest.mark.parametrize("name", SIGNING)
async def test_a_signature_goes_to_no_other_model_and_outlasts_no_cut(
    client, model, directory, name
):
    chat = await Chat.create(client, model, directory, model=name)
    chat.script(Reply("a", reasoning="whole"), Reply("b", reasoning="cut", cut=True), "c", "d")
    for _ in range(2):
        await chat.run()
    assert "signed:whole" in str(chat.requests[-1].body)
    assert signatures(chat.requests[-1]) == 1

    await client.switch_model(chat.id, name.replace("model", "other"))
    await chat.run()
    assert signatures(chat.requests[-1]) == 0
    assert chat.requests[-1].texts("assistant")[0] == ("a" if "anthropic" in name else "whole\n\na")


@pytest.mark.parametrize("name", SIGNING)
async def test_signatures_are_dropped_when_the_request_begins_differently(
    client, model, directory, name
):
    chat = await Chat.create(client, model, directory, model=name)
    chat.script(lambda _: Reply("ok", reasoning="hm"))
    await chat.run()
    directory.symlink_to(directory.rename(directory.with_name("moved")))  # A new baseline.
    for _ in range(2):
        await chat.run()
    (directory / "tenure.toml").write_text('agents.default.prompt = "Another prompt."')
    await chat.run()
    assert list(map(signatures, chat.requests)) == [0, 0, 1, 0]


@pytest.mark.parametrize("name", SIGNING)
async def test_refused_reasoning_is_stripped_once(client, model, directory, name):
    chat = await Chat.create(client, model, directory, model=name)
    refused = Refusal(400, "Invalid `signature` in `thinking` block")
    chat.script(Reply(reasoning="hm", calls=[GLOB]), refused, "ok", lambda _: refused)
    assert await chat.run() == "ok"
    await chat.run()
    await chat.settled(pb.STATUS_FAILED)
    assert list(map(signatures, chat.requests))[:4] == [0, 1, 0, 0]
    assert sum(answer.reasoning_refused for answer in await chat.events("answer_ended")) == 1


@pytest.mark.parametrize("name", SIGNING)
async def test_the_wrap_up_keeps_the_tools_and_forbids_them(client, model, directory, name):
    chat = await Chat.create(client, model, directory, model=name)
    chat.script(lambda _: Reply("more", calls=[GLOB]))
    await chat.run()
    assert chat.requests[-1].body["tools"] == chat.requests[0].body["tools"]
    assert "none" in str(chat.requests[-1].body["tool_choice"])


async def test_a_providers_own_tools_are_replayed_in_pairs_and_a_pause_goes_on(
    client, model, directory
):
    chat = await Chat.create(client, model, directory, model="anthropic/model")
    delta = {"type": "content_block_delta", "index": 7, "delta": {"partial_json": '{"q": 1}'}}
    hosted = sse(
        block(7, type="server_tool_use", id="s1", name="web_search", input={}),
        delta,
        {"type": "content_block_stop", "index": 7},
        block(8, type="web_search_tool_result", tool_use_id="s1", content=[]),
        block(9, type="server_tool_use", id="s2", name="web_search", input={}),
    )
    chat.script(Reply("Searching.", hosted, finish="pause_turn"), " Found.")
    assert await chat.run() == "Searching. Found."
    _, said, go_on = chat.requests[1].body["messages"]
    assert [each.get("input") for each in said["content"]] == [None, {"q": 1}, None]
    assert go_on["content"][0]["text"] == notes.GO_ON


async def test_random_sessions_make_only_valid_requests(client, model, directory):
    """The `model` fixture fails the test if a request breaks one of its protocol's rules."""

    async def wander(rng):
        def answer(_):
            def call():
                call_id = rng.choice([None, "", "a:0", "same", "x" * 50])
                raw = rng.choice(['{"pattern": "*"}', "", "{", "[]"])
                return Call(rng.choice(["glob", "no such"]), id=call_id, raw=raw)

            return Reply(
                *rng.choice([[], [""], [" "], ["text"], ["text", Gate()]]),
                reasoning=rng.choice(["", " ", "hm"]),
                calls=[call() for _ in range(rng.choice([0, 0, 1, 3]))],
                finish=rng.choice([None, None, "length"]),
                cut=rng.random() < 0.1,
            )

        compaction = pb.CompactionSettings(keep_tokens=20)
        chat = await Chat.create(client, model, directory, compaction=compaction)
        chat.script(answer)
        for _ in range(12):
            await client.switch_model(chat.id, rng.choice([*MODELS, "scripted/small"]))
            asked = len(chat.requests)
            await (chat.prompt() if rng.random() < 0.7 else client.resume(chat.id))
            await eventually(lambda asked=asked: len(chat.requests) > asked)
            await asyncio.sleep(rng.uniform(0, 0.05))
            await client.interrupt(chat.id)
            if rng.random() < 0.2:
                await client.compact(chat.id)
                await client.wait(chat.id)

    await asyncio.gather(*(wander(random.Random(seed)) for seed in range(12)))
    assert {request.protocol for request in model.requests} == {"chat", "responses", "anthropic"}
    assert any(request.is_summary for request in model.requests)


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
def test_the_rules_refuse_a_call_without_its_result(protocol):
    call = pb.Part(tool=pb.ToolCall(id="c", name="glob", arguments="{}"))
    history = [pb.Message(user={"text": "hi"}), pb.Message(assistant={"parts": [call]})]
    setup = pb.RequestSetup(protocol=protocol, max_output_tokens=1, max_output_field="max_tokens")
    body = json.loads(RequestBuilder("m", setup, "s").body(history, 2))
    check_request(protocol, body)
    body.get("input", body.get("messages")).pop()
    with pytest.raises(BrokenRule):
        check_request(protocol, body)


def test_anthropics_usage_adds_the_cache_and_its_deltas_overwrite():
    usage = {"input_tokens": 3, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    end = {
        "delta": {"stop_reason": "max_tokens"},
        "usage": {"output_tokens": 9, "input_tokens": None},
    }
    draft = decode(
        sse(
            {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}},
            block(0, type="redacted_thinking", data="sealed"),
            {"type": "message_delta", **end},
        ),
        protocol="anthropic",
    )
    assert draft.usage == pb.Usage(
        input_tokens=123, output_tokens=9, cache_read_tokens=100, cache_write_tokens=20
    )
    assert draft.finish == pb.FINISH_LENGTH
    assert [part.provider_metadata for part in draft.parts(with_calls=True)] == [
        '{"redacted": "sealed"}'
    ]


@pytest.mark.parametrize(
    ("protocol", "event", "kind", "transient"),
    [
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error"}}, ModelError, True),
        ("anthropic", {"type": "ping"}, ModelError, True),
        ("responses", {"type": "error", "code": "server_error", "message": "m"}, ModelError, True),
        (
            "responses",
            {"type": "error", "error": {"code": "insufficient_quota"}},
            ModelError,
            False,
        ),
        (
            "responses",
            {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}},
            Overflow,
            False,
        ),
    ],
)
def test_streams_that_end_badly(protocol, event, kind, transient):
    with pytest.raises(ModelError) as error:
        decode(sse(event), protocol=protocol)
    assert (type(error.value), error.value.transient) == (kind, transient)


def test_a_responses_call_without_an_index_is_one_call():
    item = {"type": "function_call", "call_id": "fc_1", "name": "read"}
    stream = sse(
        {"type": "response.output_item.added", "item": item},
        {"type": "response.function_call_arguments.delta", "item_id": "fc_1", "delta": "{}"},
        {"type": "response.output_item.done", "item": item | {"arguments": "{}"}},
        {"type": "response.completed", "response": {}},
    )
    [part] = decode(stream, protocol="responses").parts(with_calls=True)
    assert (part.tool.provider_id, part.tool.name, part.tool.arguments) == ("fc_1", "read", "{}")
