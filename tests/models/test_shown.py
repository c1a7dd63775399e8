"""What a model is shown of providers' own tools, reasoning and metadata."""

import pytest

from tenure import v1 as pb
from tenure.testing import Call, Reply
from tests.support.chat import compact, fill
from tests.support.prose import english
from tests.test_protocols import block, sse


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
