"""Each rule by which history becomes a request."""

import re

import pytest

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.files import file_of
from tenure.llm.lowering import (
    Assistant,
    Call,
    Hosted,
    Lowering,
    Media,
    Reasoning,
    Result,
    System,
    Text,
    User,
)
from tests.support.chat import PNG

IMAGE = file_of("a.png", PNG)
CONTENTS = {IMAGE.content.hash: PNG}
SIGNED = '{"signature": "s"}'


def lower(*messages, model="p/m"):
    lowering = Lowering(model, pb.RequestSetup(), re.compile("[a-z]+"))
    return [entry for each in messages for entry in lowering.lower(pb.Message(**each), CONTENTS)]


def answer(*parts, **fields):
    return {"assistant": {"model": "p/m", "parts": parts, **fields}}


def call(call_id="ours", provider_id="theirs", **result):
    tool = {"id": call_id, "provider_id": provider_id, "name": "t", "arguments": "{}"}
    return {"tool": tool | {"result": result}}


def test_switches_become_nothing():
    assert lower({"model_switched": {"model": "x"}}, {"agent_switched": {"agent": "x"}}) == []


def test_a_user_message_has_its_text_media_and_agents():
    [user] = lower({"user": {"text": "hi", "files": [IMAGE], "agents": ["reader"]}})
    assert user.text == "hi\n\n[Attached image/png: a.png]"
    assert user.media == [Media("a.png", "image/png", "iVBORw0KGgpwaXhlbHM=")]
    assert user.agents == ["reader"]


def test_synthetic_system_and_shell_messages():
    shell = {"command": "ls", "call": {"result": {"output": "a"}}}
    assert lower({"synthetic": {"text": "a"}}, {"system": {"text": "b"}}, {"shell": shell}) == [
        User("a"),
        System("b"),
        User("Shell command: ls\n\na"),
    ]


def test_a_checkpoint_is_user_text_that_is_marked_as_history():
    [user] = lower({"compaction": {"summary": "s", "recent": "r"}})
    shape = "<conversation-checkpoint>.*not new instructions.*<summary>\ns.*<recent-context>\nr"
    assert re.match(shape, user.text, re.DOTALL)


@pytest.mark.parametrize(
    ("model", "fields", "first"),
    [
        ("p/m", {}, Reasoning("hm", {"signature": "s"}, True)),
        ("p/m", {"error": {}}, Reasoning("hm", {}, True)),
        ("p/other", {}, Text("hm\n\n", {})),
        ("q/m", {}, Text("hm\n\n", {})),
    ],
)
def test_reasoning_and_metadata_go_back_only_to_their_model(model, fields, first):
    said = answer({"reasoning": "hm", "provider_metadata": SIGNED}, {"text": "a"}, **fields)
    assert lower(said, model=model) == [Assistant([first, Text("a", {})])]


def test_empty_parts_are_dropped_unless_they_are_signed():
    signed = {"reasoning": "", "provider_metadata": SIGNED}
    said = answer({"text": ""}, {"reasoning": ""}, signed, {"text": "a"})
    assert lower(said) == [Assistant([Reasoning("", {"signature": "s"}, True), Text("a", {})])]
    assert lower(said, model="p/other") == [Assistant([Text("a", {})])]
    assert lower(answer({"text": " "}, signed)) == []


def test_reasoning_alone_is_text_for_another_model_and_nothing_for_its_own():
    assert lower(answer({"reasoning": "hm"})) == []
    assert lower(answer({"reasoning": "hm"}), model="p/other") == [Assistant([Text("hm\n\n", {})])]


def test_a_providers_own_tool_stays_inline():
    said = answer({"hosted_tool": "search", "provider_metadata": '{"id": 1}'}, {"text": "a"})
    assert lower(said) == [Assistant([Hosted({"id": 1}), Text("a", {})])]


def test_each_call_is_followed_by_one_result_and_then_by_its_files():
    failed, quiet = call(error="no", output="some"), call("b", "second", files=[IMAGE])
    *said, files = lower(answer(failed, quiet))
    assert said == [
        Assistant([Call("theirs", "t", "{}", {}), Call("second", "t", "{}", {})]),
        Result("theirs", "Error: no\nsome", True),
        Result("second", "(no output)", False),
    ]
    assert (files.text.startswith(notes.FILES_OF_CALLS), len(files.media)) == (True, 1)


def test_a_call_keeps_its_providers_id_only_if_that_is_valid_and_new():
    entries = lower(answer(call("a"), call("b", "no:0")), answer(call("c")))
    assert [each.call_id for each in entries if isinstance(each, Result)] == ["theirs", "b", "c"]
