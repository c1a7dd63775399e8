"""A refusal does not repeat on every prompt, and none leaves a session without a way out."""

import json
from typing import Literal

import pytest

from tenure import v1 as pb
from tenure.client import tool
from tenure.core import limits, notes
from tenure.hosting.config import ModelConfig, ProviderConfig
from tenure.hosting.models import Model
from tenure.llm.errors import ModelError, Overflow, refusal, retry_delay_s
from tenure.testing import Call, Refusal, Reply
from tests.conftest import KEY
from tests.support.chat import FIRST, PNG, compact, fill
from tests.support.prose import english
from tests.test_protocols import GLOB, block, sse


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


@pytest.mark.parametrize(
    ("message", "window"),
    [
        ("Input is too long for requested model", 0),
        ("Your request exceeded model token limit: 9000", 9000),
        ("The input (9 tokens) is longer than the model's context length (8,000 tokens).", 8000),
        ("invalid params, context window exceeds limit (2013)", 0),
        ("Too many tokens in this conversation", 0),
    ],
)
def test_other_wordings_of_an_overflow(message, window):
    assert refusal(400, {}, message.encode()).stated_window == window


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (504, "context deadline exceeded"),
        (400, "max_tokens exceeds the limit of 8192"),
        (400, "input[3].call_id: string too long"),
        (400, "The input image exceeds 5 MB"),
    ],
)
def test_other_limits_are_not_an_overflow(status, message):
    assert not isinstance(refusal(status, {}, message.encode()), Overflow)


@pytest.mark.parametrize("name", ["medium", "no-window"])
async def test_an_overflow_in_unheard_of_words_is_compacted_for(new_chat, client, name):
    chat = await new_chat(name)
    for _ in range(3):
        await fill(chat, 25_000)
    window = (await client.context(chat.id)).context_tokens

    def within_limit(answer):
        return lambda request: Refusal(400, "E1042") if request.tokens > 9000 else answer

    chat.script(within_limit("ok"))
    chat.script_summaries(within_limit(FIRST))
    assert await chat.run() == "ok"
    assert (await remedies(chat))[-1] == "after a compaction"
    assert (await client.context(chat.id)).context_tokens == window


async def test_an_answer_that_runs_out_of_window_is_compacted_for(chat_with):
    chat = await chat_with("anthropic/m")
    await fill(chat, 20_000)
    chat.script(Reply("half", finish="model_context_window_exceeded"), " whole")
    assert await chat.run() == "half whole"
    assert "compaction" in await chat.kinds()


@pytest.mark.parametrize("name", ["medium", "no-window"])
@pytest.mark.parametrize("where", ["prompt", "answer", "output", "first prompt"])
@pytest.mark.parametrize("code", [None, "content_filter"])
async def test_compact_mends_a_history_with_text_that_is_refused(
    new_chat, directory, name, where, code
):
    def unless_poisoned(answer):
        return lambda request: Refusal(400, "no", code) if b"POISON" in request.raw else answer

    chat = await new_chat(name)
    await fill(chat, 3000, "POISON" if where == "first prompt" else "never push")
    await fill(chat, 10, "hello")
    (directory / "a").write_text("POISON")
    leading_up = {"answer": ["POISON"], "output": [Reply(calls=[Call("read", path="a")])]}
    chat.script(*leading_up.get(where, []), unless_poisoned("ok"))
    chat.script_summaries(unless_poisoned(FIRST))
    for _ in range(2):
        await chat.run("POISON" if where == "prompt" else "go")
    # What a model has answered before is kept at first, so giving that up takes a second try.
    for _ in range(2 if where == "first prompt" else 1):
        await chat.settled(pb.STATUS_FAILED)
        await compact(chat)
        said = await chat.run()
    assert said == "ok"
    assert ("never push" in chat.requests[-1].texts("user")[0]) == (where != "first prompt")


@pytest.mark.parametrize(
    "refused",
    [Refusal(403, "<html>You have been blocked</html>"), Refusal(451), Refusal(500), Reply()],
    ids=["firewall", "451", "crash", "silence"],
)
async def test_compact_mends_a_history_whatever_form_the_refusal_takes(chat_with, refused):
    chat = await chat_with("impatient/m")
    chat.script(lambda request: refused if b"POISON" in request.raw else "ok")
    chat.script_summaries(lambda request: refused if b"POISON" in request.raw else FIRST)
    await chat.run("POISON")
    assert "`tenure compact`" in (await chat.settled(pb.STATUS_FAILED)).error.message
    await compact(chat)
    assert await chat.run() == "ok"


async def test_compact_gives_up_only_the_pinned_input_that_is_refused(chat):
    def unless_poisoned(answer):
        return lambda r: Refusal(400, "no", "content_filter") if b"POISON" in r.raw else answer

    chat.script(unless_poisoned("ok"))
    chat.script_summaries(unless_poisoned(FIRST))
    for text, status in (("never push", pb.STATUS_IDLE), ("POISON", pb.STATUS_FAILED)):
        await chat.prompt(text, pinned=True)
        await chat.settled(status)
    await compact(chat)
    assert await chat.run() == "ok"
    checkpoint = (await chat.context())[0].compaction
    assert [rule.text for rule in checkpoint.rules] == ["never push"]
    assert checkpoint.summary.count(notes.REFUSED_PART) == 1


@pytest.mark.parametrize("status", [400, 403])
async def test_compact_gives_nothing_up_if_every_request_is_refused(new_chat, status):
    chat = await new_chat("medium")
    await fill(chat, 3000)
    chat.script(Refusal(400, "no", "content_filter"))
    chat.script_summaries(lambda _: Refusal(status, "closed for today"))
    await chat.run()
    await compact(chat)
    assert "closed for today" in (await chat.events("compaction_failed"))[-1].error.message
    assert "compaction" not in await chat.kinds()


async def test_compact_after_an_outage_keeps_the_unanswered_prompt(new_chat):
    chat = await new_chat("medium", keep_tokens=0)
    await fill(chat, 100)
    chat.script(Refusal(401))
    await chat.run("never touch production")
    await compact(chat)
    assert (await chat.context())[0].compaction.rules[-1].text == "never touch production"


@pytest.mark.parametrize("apology", ["I'm sorry, but I can't help with that.", "I am unable to."])
async def test_an_apology_is_not_taken_for_a_summary(new_chat, apology):
    chat = await new_chat()
    chat.script_summaries(lambda _: apology)
    answer = await fill(chat, 28_000)
    await fill(chat, 10)
    assert chat.requests[-1].texts("assistant") == [answer]
    assert "would not summarize" in (await chat.events("compaction_failed"))[0].error.message


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (500, "Context size has been exceeded."),
        (429, "Request too large for a model on tokens per min: Limit 15000, Requested 16709"),
    ],
)
def test_an_overflow_under_a_status_that_is_otherwise_retried(status, message):
    assert isinstance(refusal(status, {}, message.encode()), Overflow)


async def test_a_413_drops_the_media_and_leaves_the_window(new_chat, client):
    chat = await new_chat("medium")
    chat.script(lambda request: Refusal(413) if request.files else "ok")
    await chat.prompt(files=[image()])
    await chat.settled()
    assert (await client.context(chat.id)).context_tokens == 32_000
    assert chat.summary_prompts == []


async def test_an_image_that_fails_inside_the_stream_is_dropped(chat_with):
    chat = await chat_with("responses/m")
    failed = {"type": "response.failed", "response": {"error": {"code": "image_parse_error"}}}
    chat.script(lambda request: Reply(sse(failed)) if request.files else "ok")
    await chat.prompt(files=[image()])
    await chat.settled()
    assert notes.MEDIA_REFUSED in chat.requests[-1].texts("user")[0]


async def test_a_request_holds_only_the_newest_media_that_fit(chat, client, directory):
    (directory / "a.png").write_bytes(PNG + bytes(7 * limits.MIB))
    await chat.call(*[Call("read", path="a.png")] * 3)
    chat.script("ok", "ok")
    for data in (PNG, PNG + bytes(7 * limits.MIB)):
        await chat.prompt(files=[image(data)])
        await chat.settled()
    assert [len(request.files) for request in chat.requests] == [0, 2, 3, 1]
    assert chat.requests[1].texts("user")[-1].count(notes.MEDIA_LEFT_OUT) == 1
    assert (await client.explanation(chat.id, 2)).exact


@pytest.mark.parametrize("depth", [300, 900])
async def test_metadata_that_is_nested_too_deep_is_dropped(chat, depth):
    call = {"id": "c", "function": {"name": "glob", "arguments": "{}"}, "extra_content": "X"}
    event = sse({"choices": [{"delta": {"tool_calls": [call]}}]})
    chat.script(Reply(event.replace(b'"X"', b"[" * depth + b"]" * depth)), "ok")
    assert await chat.run() == "ok"
    assert b"extra_content" not in chat.requests[-1].raw


@pytest.mark.parametrize("name", ["anthropic/m", "responses/m"])
async def test_an_answer_of_only_a_providers_own_tools_stays(chat_with, client, name):
    chat = await chat_with(name, compaction=pb.CompactionSettings(keep_tokens=0))
    found = [{"title": "a finding", "encrypted_content": "sealed"}]
    item = {"type": "web_search_call", "id": "s", "results": found}
    searched = sse(
        block(7, type="server_tool_use", id="s", name="web_search", input={}),
        block(8, type="web_search_tool_result", tool_use_id="s", content=found),
        {"type": "response.output_item.done", "output_index": 7, "item": item},
    )
    chat.script(Reply(searched), "ok")
    assert await chat.run() == "ok"
    assert b"a finding" in chat.requests[1].raw

    await client.switch_model(chat.id, "scripted/medium")
    [recalled] = await chat.call(Call("recall", query="finding"))
    await compact(chat)
    for text in (chat.requests[-1].texts("assistant")[0], recalled, chat.summary_prompts[0]):
        assert "a finding" in text
        assert "sealed" not in text


async def test_interleaved_thinking_goes_back_in_its_order(chat_with):
    chat = await chat_with("anthropic/m")
    blocks = [
        block(7, type="thinking", thinking="a", signature="s"),
        block(8, type="tool_use", id="one", name="glob"),
        block(9, type="thinking", thinking="b", signature="s"),
        block(10, type="tool_use", id="two", name="glob"),
    ]
    chat.script(Reply(sse(*blocks)), "ok")
    await chat.run()
    sent = chat.requests[1].body["messages"][1]["content"]
    assert [each["type"] for each in sent] == [each["content_block"]["type"] for each in blocks]


async def test_claude_is_shown_no_reasoning_as_text_also_in_a_checkpoint(new_chat, client, model):
    model.servers["strict"] = "anthropic"
    chat = await new_chat("medium", keep_tokens=200)
    for size in (5000, 10):
        chat.script(Reply(english(size), reasoning=f"a private thought of {size}"))
        await chat.run()
    await client.switch_model(chat.id, "anthropic/strict")
    await fill(chat, 10)
    await compact(chat)
    await fill(chat, 10)
    assert "compaction" in await chat.kinds()


async def test_claude_through_openrouter_gets_a_cache_hint(chat_with):
    for name, hinted in (("anthropic/claude-sonnet-5.6", True), ("x-ai/grok", False)):
        chat = await chat_with(f"scripted/{name}")
        await fill(chat, 10)
        assert ("cache_control" in chat.requests[0].body) == hinted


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
