"""A refusal does not repeat on every prompt."""

import json
from typing import Literal

import pytest

from tenure import v1 as pb
from tenure.client import tool
from tenure.core import notes
from tenure.hosting.config import ModelConfig, ProviderConfig
from tenure.hosting.models import Model
from tenure.llm.errors import ModelError, refusal, retry_delay_s
from tenure.testing import Call, Refusal, Reply
from tests.conftest import KEY
from tests.support.chat import PNG, compact, fill
from tests.test_protocols import GLOB, sse


@tool
def lookup(id: Literal["choice", "another"]) -> str:
    return id


@tool
def other() -> str:
    return ""


async def remedies(chat):
    answers = await chat.events("answer_ended")
    return [answer.remedy.description for answer in answers if answer.HasField("remedy")]


def image(data=PNG):
    return pb.Attachment(name="a.png", data=data)


@pytest.mark.parametrize("server", ["mistral", "deepseek", "gemini", "template", "openai"])
async def test_an_unknown_servers_rules_are_learnt_once_and_outlast_a_checkpoint(
    new_chat, client, model, directory, server
):
    chat = await new_chat("other", keep_tokens=0)
    await chat.call(GLOB)
    model.servers[name := f"as-{server[:4]}"] = server
    await client.switch_model(chat.id, f"scripted/{name}")
    (directory / "a.png").write_bytes(PNG)

    async def work():
        await chat.prompt("first", resume=False)
        chat.script(Reply(reasoning="hm", calls=[Call("read", path="a.png")]), "done")
        assert await chat.run() == "done"

    await work()
    assert len(model.broken_rules) == len(await remedies(chat)) >= (server != "openai")
    model.broken_rules.clear()
    await work()
    assert not model.broken_rules
    await compact(chat)
    assert len(model.broken_rules) == (server == "openai")  # Only a summary names an output limit.
    model.broken_rules.clear()
    await work()
    assert "compaction" in await chat.kinds()
    for turn, request in enumerate(chat.requests, 1):
        explained = await client.explanation(chat.id, turn)
        assert (explained.data, explained.exact) == (request.raw, True)


@pytest.mark.parametrize(
    ("name", "is_refused", "cure"),
    [
        ("scripted/m", lambda r: b'"content":null' in r.raw, "strictest form"),
        ("scripted/m", lambda r: b"reasoning_content" in r.raw, "no reasoning"),
        ("scripted/m", lambda r: "stream_options" in r.body, "fewer options"),
        ("scripted/m", lambda r: b'"choice"' in r.raw, "plainest schemas"),
        ("scripted/m", lambda r: b"lookup" in r.raw, "without the tool lookup"),
        ("scripted/m", lambda r: r.texts("system"), "plainest form"),
        ("anthropic/m", lambda r: b"signed:" in r.raw, "no reasoning"),
        ("anthropic/m", lambda r: r.body["max_tokens"] > 10_000, "output limit of 8192"),
        ("scripted/gpt-6", lambda r: r.protocol == "responses", "in Chat Completions"),
    ],
)
async def test_a_refusal_that_says_nothing_is_met_with_plainer_forms(
    chat_with, cluster, name, is_refused, cure
):
    chat = await chat_with(name)
    async with cluster.client(tools=[lookup]) as client:
        await client.declare_tools(chat.id)
    replies = iter([Reply(reasoning="hm", calls=[GLOB]), "one", "two"])
    chat.script(lambda request: Refusal(400, "no") if is_refused(request) else next(replies))
    assert await chat.run() == "one"
    tried = await remedies(chat)
    assert cure in tried[-1]
    assert await chat.run() == "two"
    assert await remedies(chat) == tried


async def test_a_guess_that_did_not_help_is_taken_back(chat_with):
    chat = await chat_with("anthropic/m")
    chat.script(lambda r: Refusal(400, "no") if r.body["max_tokens"] > 10_000 else "ok")
    await chat.run()
    hinted = ["cache_control" in request.body for request in chat.requests]
    assert hinted == [True, True, False, True]


async def test_guesses_are_bounded_and_forgotten_when_none_helps(chat):
    await chat.call(GLOB)
    asked = len(chat.requests)
    chat.script(lambda _: Refusal(400, "no"))
    await chat.run()
    assert "`tenure compact`" in (await chat.settled(pb.STATUS_FAILED)).error.message
    assert 1 < len(chat.requests) - asked < 10
    chat.model.forget(chat.id)
    await fill(chat, 10)
    assert chat.requests[-1].body.keys() == chat.requests[0].body.keys()


@pytest.mark.parametrize(
    ("name", "message", "changed"),
    [
        ("anthropic/m", "max_tokens: 32000 > 8000, which is the maximum", '"max_tokens":8000'),
        ("anthropic/m", "Invalid max_tokens, the valid range is [1, 4096]", '"max_tokens":4096'),
        ("anthropic/claude-x-7", "adaptive thinking is not supported", '"max_tokens"'),
        ("anthropic/m", "cache_control: Extra inputs are not permitted", '"max_tokens"'),
        (
            "responses/gpt-6",
            "Your organization must be verified for reasoning summaries",
            "include",
        ),
        ("scripted/small", "Unsupported parameter: 'max_tokens'", "max_completion_tokens"),
        ("scripted/deployment", "Use /v1/responses for tools with reasoning", '"store":false'),
    ],
)
async def test_a_refusal_that_names_its_cause_costs_one_request(chat_with, name, message, changed):
    chat = await chat_with(name)
    chat.script(Refusal(400, message), "ok")
    assert await chat.run() == "ok"
    refused, taken = chat.requests
    assert changed in taken.raw.decode()
    assert refused.body != taken.body
    assert not (await chat.events("answer_ended"))[0].remedy.guess


async def test_a_server_with_only_chat_completions_still_serves_a_gpt_model(chat_with, model):
    model.servers["gpt-6-local"] = "ollama"
    chat = await chat_with("scripted/gpt-6-local")
    await chat.call(GLOB)
    assert [request.protocol for request in chat.requests] == ["responses", "chat", "chat"]


async def test_the_one_tool_that_a_refusal_names_is_left_out_and_the_user_is_told(chat, cluster):
    async with cluster.client(tools=[lookup, other]) as client:
        await client.declare_tools(chat.id)
    chat.script(Refusal(400, "Invalid schema for function 'lookup'"), "ok")
    assert await chat.run() == "ok"
    assert [b"lookup" in r.raw for r in chat.requests] == [True, False]
    assert b'"other"' in chat.requests[-1].raw
    [retrying] = [each for each in await chat.events("status_changed") if each.error.message]
    assert retrying.error.message.endswith("trying again without the tool lookup")


@pytest.mark.parametrize(
    ("status", "message", "advice"),
    [
        (404, "The model `gpt-5` does not exist", "tenure run --model"),
        (404, "model: claude-sonnet-4-5", "tenure run --model"),
        (404, "models/gemini-1.5-pro is not found for API version v1beta", "tenure run --model"),
        (404, "No endpoints found for vendor/retired.", "tenure run --model"),
        (400, "Budget has been exceeded! Current cost: 7, Max budget: 5", "add credit"),
        (400, "The model `a` has been decommissioned", "tenure run --model"),
        (400, "Your credit balance is too low", "add credit"),
        (400, "API key not valid. Please pass a valid API key.", "check the API key"),
    ],
)
async def test_what_no_other_request_would_mend_fails_at_once(chat, status, message, advice):
    chat.script(lambda _: Refusal(status, message))
    await chat.run()
    assert advice in (await chat.settled(pb.STATUS_FAILED)).error.message
    assert len(chat.requests) == 1


async def test_an_image_that_fails_inside_the_stream_is_dropped(chat_with):
    chat = await chat_with("responses/m")
    failed = {"type": "response.failed", "response": {"error": {"code": "image_parse_error"}}}
    chat.script(lambda request: Reply(sse(failed)) if request.files else "ok")
    await chat.prompt(files=[image()])
    await chat.settled()
    assert notes.MEDIA_REFUSED in chat.requests[-1].texts("user")[0]


@pytest.mark.parametrize(
    ("asked", "least", "most"),
    [
        ("0", 0.37, 0.5),
        ("nan", 0.37, 0.5),
        ("10", 10, 12),
        (f"1 Jan {'9' * 20} 00:00 GMT", 0.37, 0.5),
    ],
)
def test_a_pause_has_a_floor_and_jitter(asked, least, most):
    error = refusal(429, {"retry-after": asked}, json.dumps({}).encode())
    pauses = {retry_delay_s(error, 1) for _ in range(50)}
    assert len(pauses) > 1
    assert least <= min(pauses) <= max(pauses) <= most
    assert retry_delay_s(ModelError("", delay_s=0), 5) >= 6


def test_no_secret_that_a_server_quotes_is_kept():
    provider = ProviderConfig(base_url="https://a.example/v1?code=in-the-address")
    settings = ModelConfig(headers={"x-gateway": "Bearer in-a-header"})
    model = Model("p", "m", provider, settings, key="in-a-variable")
    quoted = refusal(401, {}, b"bad: in-the-address, in-a-header, in-a-variable")
    message = quoted.failure(model, pb.ERROR_REASON_MODEL_ERROR).message
    assert message.endswith("bad: [key], [key], [key]")


async def test_a_key_is_hidden_before_a_quotation_is_cut(chat):
    chat.script(Reply(b"data: " + b"x" * (201 - len(KEY)) + KEY.encode() + b"\n\n"), "ok")
    assert await chat.run() == "ok"
    assert KEY[:-2] not in str(await chat.events())
