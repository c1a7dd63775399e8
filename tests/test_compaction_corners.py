"""Ways for a compaction to get stuck, loop or reverse what the user said, each ruled out."""

import json

import pytest

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import notes
from tenure.testing import Call, Gate, Refusal, Reply
from tests.support.chat import FIRST, compact, fill
from tests.support.prose import english


async def test_a_window_full_of_tool_output_is_compacted_though_all_of_it_is_recent(
    new_chat, directory
):
    chat = await new_chat("medium")
    (directory / "a").write_text(english(31_000))
    chat.script(Reply(calls=[Call("read", path="a")] * 6), "done")
    assert await chat.run() == "done"
    assert chat.requests[-1].texts("user")[0].count("[truncated]") == 6


async def test_hidden_reasoning_does_not_count_towards_the_next_request(new_chat):
    chat = await new_chat()
    usage = {
        "prompt_tokens": 900,
        "completion_tokens": 7005,
        "completion_tokens_details": {"reasoning_tokens": 7000},
    }
    chat.script(Reply("ok", f"data: {json.dumps({'usage': usage})}\n\ndata: [DONE]\n\n".encode()))
    await chat.run()
    await fill(chat, 10)
    assert chat.summary_prompts == []


async def test_passes_end_even_if_each_summary_fills_the_next_request(new_chat):
    chat = await new_chat("medium")
    wordy = f"{FIRST} {english(10_000)}"
    chat.script_summaries(lambda request: Refusal(413) if request.tokens > 2500 else wordy)
    await fill(chat, 40_000)
    await compact(chat)
    [failed] = await chat.events("compaction_failed")
    assert "too small" in failed.error.message


async def test_a_larger_models_summary_is_shortened_for_a_smaller_one(new_chat, client):
    chat = await new_chat("medium")
    chat.script_summaries(f"{FIRST} {english(36_000)}")
    await fill(chat, 30_000)
    await compact(chat)
    await client.switch_model(chat.id, "scripted/small")
    await fill(chat, 10, "hi")
    assert chat.requests[-1].tokens < 2000


async def test_a_switch_to_a_smaller_model_during_a_summary_is_compacted_for(new_chat, client):
    chat = await new_chat("medium", keep_tokens=8000)
    chat.script_summaries(Reply(held := Gate(), FIRST))
    for size in (90_000, 38_000):
        await fill(chat, size)
    chat.script("ok")
    await chat.prompt()
    await held.reached()
    await client.switch_model(chat.id, "scripted/small")
    held.open()
    await chat.settled()
    assert len(await chat.events("compaction_ended")) == 2


async def test_one_models_refusal_is_not_held_against_the_next(new_chat, client):
    chat = await new_chat()
    overflow = b'data: {"error": {"message": "maximum context length is 8000"}}\n\n'
    chat.script(Reply(held := Gate(), overflow), "ok")
    await chat.prompt()
    await held.reached()
    await client.switch_model(chat.id, "scripted/other")
    held.open()
    await chat.settled()
    assert chat.summary_prompts == []


async def test_a_stray_refusal_at_most_halves_the_window(new_chat, client):
    chat = await new_chat("medium")
    chat.script(Refusal(413))
    await fill(chat, 10)
    assert (await client.context(chat.id)).context_tokens == 16_000


async def test_a_model_too_small_for_what_is_pinned_is_refused(new_chat, client):
    chat = await new_chat("medium")
    await chat.prompt(english(15_000), pinned=True, resume=False)
    with pytest.raises(TenureError) as refusal:
        await client.switch_model(chat.id, "scripted/small")
    assert refusal.value.reason == pb.ERROR_REASON_TOO_MUCH_PINNED


async def test_a_summary_that_was_all_reasoning_is_asked_for_again(new_chat):
    chat = await new_chat()
    chat.script_summaries(Reply(reasoning="hm", finish="length"), FIRST)
    await fill(chat, 8000)
    await compact(chat)
    assert (await chat.context())[0].compaction.summary == FIRST


async def test_the_users_last_word_stays_last(new_chat):
    chat = await new_chat(keep_tokens=0)
    said = ["do not push", "you may push", "do not push"]
    for text in said:
        await fill(chat, 10, text)
    await compact(chat)
    assert [rule.text for rule in (await chat.context())[0].compaction.rules] == said


async def test_the_step_limit_is_told_once_though_a_compaction_comes_first(new_chat):
    chat = await new_chat()
    turn = Reply(calls=[Call("glob", pattern="*")])
    chat.script(*[turn] * 38, Reply(english(28_000), calls=turn.calls), "wrapped up")
    await chat.run()
    assert (await chat.kinds())[-3:] == ["compaction", "synthetic", "assistant"]
    assert [added.text for added in await chat.events("synthetic_added")] == [notes.STEP_LIMIT]
