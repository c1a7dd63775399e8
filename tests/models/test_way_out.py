"""`tenure compact` takes out of a history what its provider refuses, and no more."""

import pytest

from tenure import v1 as pb
from tenure.core import notes
from tenure.testing import Call, Refusal, Reply
from tests.support.chat import FIRST, compact, fill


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
