"""A request that is too long, in tokens or in bytes, and in any words."""

import pytest

from tenure.core import limits, notes
from tenure.llm.errors import Overflow, refusal
from tenure.testing import Call, Refusal, Reply
from tests.models.test_refusals import image, remedies
from tests.support.chat import FIRST, PNG, fill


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
