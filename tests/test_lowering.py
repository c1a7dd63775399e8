"""Each rule by which history becomes a request, and that no history makes an invalid one."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenure import v1 as pb
from tenure.core import notes, plan
from tenure.core.calls import Intent, Situation
from tenure.core.files import file_of
from tenure.core.history import History
from tenure.core.ids import new_id
from tenure.core.summary import status_event, summarize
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
from tenure.llm.request import TurnRequests
from tenure.testing.rules import check_request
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


WORDS = st.sampled_from(["", " ", "words"])
METADATA = st.sampled_from(["", SIGNED, '{"encrypted_content": "e"}', '{"redacted": "r"}'])
PARTS = st.one_of(
    st.builds(pb.Part, text=WORDS),
    st.builds(pb.Part, reasoning=WORDS, provider_metadata=METADATA),
    st.builds(
        pb.Part,
        hosted_tool=st.just("search"),
        provider_metadata=st.sampled_from(
            [
                '{"type": "server_tool_use", "id": "s"}',
                '{"type": "a_tool_result", "tool_use_id": "s"}',
            ]
        ),
    ),
    st.builds(
        pb.Part,
        tool=st.builds(
            pb.ToolCall,
            provider_id=st.sampled_from(["", "same", "functions.Bash:0", "x" * 50]),
            name=st.sampled_from(["bash", "", "no such"]),
            arguments=st.sampled_from(["{}", "", "{", "[]"]),
        ),
    ),
)
HAPPENINGS = ["prompt", "shell", "resume", "switch", "checkpoint", "interrupt", "crash"]


class Simulation:
    """The real turn loop, with each outcome that comes from outside drawn at random."""

    def __init__(self, draw):
        self.draw, self.history, self.protocol = draw, History(), "chat"
        self.session = pb.Session(status=pb.STATUS_IDLE, last_seq=0)
        self.running, self.recovery, self.requests = {}, "", TurnRequests("s")

    def commit(self, *events):
        for event in events:
            event.seq = self.session.last_seq + 1
            self.session = summarize(self.session, [event])
            self.session.last_seq = event.seq
            self.history.apply(event)

    def happen(self, what):
        busy, history = status_event(pb.STATUS_BUSY), self.history
        given = pb.Input(id=new_id("in"), text="go", delivery=pb.DELIVERY_STEER)
        if what in ("prompt", "shell"):
            if what == "shell":
                given.call.id = given.id
            given.files.extend(self.draw(st.sampled_from([[], [IMAGE]])))
            self.commit(pb.Event(input_admitted={"input": given, "wake": True}), busy)
        elif what == "resume":
            self.commit(pb.Event(resume_requested={}), busy)
        elif what == "switch":
            self.protocol = self.draw(st.sampled_from(["chat", "responses", "anthropic"]))
            self.commit(pb.Event(model_switched={"model": self.protocol}))
        elif what == "checkpoint" and not history.in_turn:
            ended = {"checkpoint": {"summary": "s"}, "carry": history.carry()}
            self.commit(pb.Event(compaction_ended=ended))
        elif what == "interrupt":
            self.commit(pb.Event(interrupt_requested={}))
        elif what == "crash":
            self.running.clear()
            self.recovery = new_id("continue") if history.turn_owed else ""

    def step(self):
        situation = Situation(self.running, lambda *_: Intent(), 4, 0, (), self.recovery)
        match step := plan.next_step(self.session, self.history, situation):
            case plan.Ask():
                started = {"message_id": new_id("msg"), "model": self.protocol, "step": step.step}
                self.commit(*step.events, pb.Event(turn_started=started))
                self.running[started["message_id"]] = None
                self.check()
            case plan.Work():
                self.commit(*step.events)
                self.running |= dict.fromkeys(each.id for each in step.calls)
            case plan.Leave():
                self.commit(*step.events)
                self.recovery = ""
            case plan.Wait():
                self.finish(next(iter(self.running)))

    def finish(self, work_id):
        del self.running[work_id]
        if work_id in self.history.open_calls:
            result = {"output": self.draw(WORDS), "error": self.draw(WORDS)}
            result["files"] = self.draw(st.sampled_from([[], [IMAGE]]))
            self.commit(pb.Event(tool_ended={"call_id": work_id, "result": result}))
            return
        ended = pb.AnswerEnded(parts=self.draw(st.lists(PARTS, max_size=4)), finish=pb.FINISH_STOP)
        for part in ended.parts:
            if part.HasField("tool"):
                part.tool.id = new_id("call")
        if not any(part.HasField("tool") for part in ended.parts) and self.draw(st.booleans()):
            ended.error.message, ended.retry.attempt = "cut", 2
        self.commit(pb.Event(answer_ended=ended))

    def check(self):
        setup = pb.RequestSetup(protocol=self.protocol, max_output_tokens=1, max_output_field="n")
        messages = self.history.messages
        extended, anew = (
            requests.builder(setup, self.history).body(messages, len(messages) - 1, CONTENTS)
            for requests in (self.requests, TurnRequests("s"))
        )
        assert extended == anew
        check_request(self.protocol, json.loads(anew))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_every_request_of_a_random_history_is_valid(data):
    simulation = Simulation(data.draw)
    simulation.happen("prompt")
    for _ in range(12):
        for _ in range(data.draw(st.integers(1, 6))):
            simulation.step()
        simulation.happen(data.draw(st.sampled_from(HAPPENINGS)))
