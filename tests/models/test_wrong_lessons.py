"""What a session learns from a refusal lasts. So it must learn only what the refusal taught."""

import pytest

from tenure.llm.errors import Overflow, refusal
from tenure.testing import Refusal
from tests.models.test_refusals import image, lookup, other


def options(request):
    return {key: value for key, value in request.body.items() if key not in ("messages", "input")}


@pytest.mark.parametrize(
    "stray",
    [
        Refusal(400, "Provider returned error"),
        Refusal(500, "the reasoning parser crashed"),
        Refusal(400, "parameters for tool 'lookup' did not match schema", "tool_use_failed"),
        Refusal(500, 'error parsing tool call: raw={"name":"lookup"}'),
    ],
    ids=["unexplained", "outage", "groq", "ollama"],
)
async def test_a_refusal_that_does_not_come_again_changes_nothing(chat_with, cluster, stray):
    chat = await chat_with("anthropic/claude-x-7")
    async with cluster.client(tools=[lookup]) as client:
        await client.declare_tools(chat.id)
    chat.script(stray, "ok")
    await chat.prompt(files=[image()])
    await chat.settled()
    refused, taken = chat.requests
    assert options(taken) == options(refused)
    assert taken.files


async def test_a_500_that_keeps_naming_its_cause_is_learnt_from(chat):
    chat.script(lambda r: Refusal(500, "System role not supported") if r.texts("system") else "ok")
    assert await chat.run() == "ok"


async def test_a_change_that_met_the_same_refusal_is_taken_back(chat_with):
    chat = await chat_with("anthropic/claude-x-7")

    def answer(request):
        words = f"cache_control or thinking is not allowed (req_{len(chat.requests)}0a1b2c3d4e5f)"
        return Refusal(400, words) if "thinking" in request.body else "ok"

    chat.script(answer)
    for _ in range(2):
        assert await chat.run() == "ok"
    assert ["cache_control" in each.body for each in chat.requests] == [True, False, True, True]


async def test_two_tools_that_are_refused_under_one_number_both_stay_out(chat, cluster):
    async with cluster.client(tools=[lookup, other]) as client:
        await client.declare_tools(chat.id)

    def answer(request):
        names = [tool["function"]["name"] for tool in request.body["tools"]]
        faulty = [number for number, name in enumerate(names) if name in ("lookup", "other")]
        return Refusal(400, f"tools.{faulty[0]} is invalid") if faulty else "ok"

    chat.script(answer)
    assert await chat.run() == "ok"
    assert len(chat.requests) == 3


async def test_a_deprecated_field_is_not_a_retired_model(chat_with):
    chat = await chat_with("scripted/small")
    words = "Unsupported parameter for this model: max_tokens is deprecated"
    chat.script(lambda r: Refusal(400, words) if "max_tokens" in r.body else "ok")
    assert await chat.run() == "ok"


async def test_a_year_is_not_an_output_limit(chat_with):
    chat = await chat_with("anthropic/m")
    words = "max_tokens is too large for API version 2023-06-01"
    chat.script(lambda r: Refusal(400, words) if r.body["max_tokens"] > 10_000 else "ok")
    assert await chat.run() == "ok"
    assert chat.requests[-1].body["max_tokens"] == 8192


async def test_a_models_name_is_no_clue(chat_with):
    chat = await chat_with("scripted/llama-vision")
    words = "llama-vision takes no stream_options"
    chat.script(lambda r: Refusal(400, words) if "stream_options" in r.body else "ok")
    await chat.prompt(files=[image()])
    await chat.settled()
    assert chat.requests[-1].files


async def test_a_url_in_a_refusal_does_not_change_the_protocol(chat_with, model):
    model.servers["chat-only"] = "ollama"
    chat = await chat_with("scripted/chat-only")
    words = "POST http://upstream/v1/chat/completions: image input is not supported"
    chat.script(lambda request: Refusal(400, words) if request.files else "ok")
    await chat.prompt(files=[image()])
    await chat.settled()
    assert [request.protocol for request in chat.requests] == ["chat", "chat"]


@pytest.mark.parametrize(
    "refused",
    [
        Refusal(404, "This model is only supported in v1/responses and not in v1/chat/completions"),
        Refusal(400, "The requested operation is unsupported."),
    ],
    ids=["openai", "azure"],
)
async def test_a_model_that_has_only_responses_gets_them(chat, refused):
    chat.script(lambda request: refused if request.protocol == "chat" else "ok")
    assert await chat.run() == "ok"


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "ExceededTokenBudget: Current spend for token: 7.2; Max Budget for Token: 2.0"),
        (400, "Too many tokens per day"),
        (400, "ThrottlingException: Too many tokens, please wait before trying again."),
        (401, "The token has exceeded its lifetime"),
        (403, "Daily token limit exceeded"),
        (408, "Timeout exceeded while reading the input"),
    ],
)
def test_a_limit_of_the_account_does_not_shrink_the_window(status, message):
    assert not isinstance(refusal(status, {}, message.encode()), Overflow)


@pytest.mark.parametrize(
    ("message", "window"),
    [
        ("Reduce the length of the messages. Current length is 70000 while limit is 65536", 65536),
        ("input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000", 200000),
        ("The input length is 140000, which exceeds the context limit", 0),
    ],
)
def test_the_requests_size_is_not_taken_for_the_window(message, window):
    assert refusal(400, {}, message.encode()).stated_window == window
