"""No history makes a request that its server would refuse, whichever models it has been through."""

import hashlib
import json
import os
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from tenure import v1 as pb
from tenure.core import plan
from tenure.core.calls import Intent, Situation
from tenure.core.files import file_of
from tenure.core.history import History
from tenure.core.ids import new_id
from tenure.core.quirks import Quirk
from tenure.core.summary import status_event, summarize
from tenure.hosting.config_files import load_config
from tenure.hosting.models import resolve_model
from tenure.hosting.vendors import VENDORS
from tenure.llm.request import TurnRequests, setup_for
from tenure.testing.rules import check_request
from tenure.testing.servers import SERVERS, Received
from tenure.testing.streams import SIGNED
from tests.support.chat import PNG
from tests.support.sdk import sdk_complaint

IMAGE = file_of("a.png", PNG)
CONTENTS = {IMAGE.content.hash: PNG}
THOUGHT = "a private thought"
TOOL = pb.ToolDefinition(name="bash", parameters='{"type": "object"}')
MODELS = {
    "openai": "openai/gpt-6.2-sol",
    "azure": "azure/gpt-5.2",
    "anthropic": "anthropic/claude-sonnet-5-6",
    "openrouter": "openrouter/anthropic/claude-sonnet-5.6",
    "template": "ollama/template",
} | {name: f"{name}/model" for name in ("deepseek", "gemini", "groq", "mistral", "ollama", "xai")}


def setups():
    """As a name and a key alone give them. Only the strict template has quirks added."""
    keys = {vendor.key_variable: "k" for vendor in VENDORS.values() if vendor.key_variable}
    with mock.patch.dict(os.environ, keys | {"AZURE_OPENAI_ENDPOINT": "https://a.example"}):
        config = load_config(Path("/no/config.toml"))
        models = {server: resolve_model(config, name) for server, name in MODELS.items()}
    made = {server: setup_for(model, 1000, "Work.", [TOOL]) for server, model in models.items()}
    made["template"].quirks.extend([Quirk.NO_SYSTEM_ROLE, Quirk.ALTERNATE_ROLES])
    return made


SETUPS = setups()
WORDS = st.sampled_from(["", " ", "words"])
REASONING = {
    "openai": [{"id": "rs", "encrypted_content": "e"}],
    "anthropic": [{"signature": SIGNED + THOUGHT}, {"redacted": "r"}, {}],
    "deepseek": [{"field": "reasoning_content"}],
    "xai": [{"field": "reasoning_content"}],
    "openrouter": [{"field": "reasoning", "details": [{"signature": "s"}]}],
}
HOSTED = [
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
]


def parts_of(server):
    """What that server might answer."""

    def metadata(*choices):
        return st.sampled_from([json.dumps(each) if each else "" for each in choices])

    own = {"openai": {"id": "item"}, "gemini": {"extra_content": signature()}}.get(server, {})
    call = st.builds(
        pb.ToolCall,
        provider_id=st.sampled_from(["", "same", "functions.Bash:0", "x" * 50, "ninechars"]),
        name=st.sampled_from(["bash", "", "no such"]),
        arguments=st.sampled_from(["{}", "", "{", "[]"]),
    )
    thinking = metadata(*REASONING.get(server, [{}]))
    kinds = [
        st.builds(pb.Part, text=WORDS, provider_metadata=metadata(own)),
        st.builds(pb.Part, reasoning=st.just(THOUGHT), provider_metadata=thinking),
        st.builds(pb.Part, tool=call, provider_metadata=metadata(own)),
    ]
    hosted = st.builds(pb.Part, hosted_tool=st.just("search"), provider_metadata=metadata(*HOSTED))
    return st.lists(st.one_of(kinds + [hosted] * (server in ("openai", "anthropic"))), max_size=4)


def signature():
    return {"google": {"thought_signature": SIGNED}}


PARTS = {server: parts_of(server) for server in MODELS}
HAPPENINGS = ["prompt", "shell", "resume", "switch", "switch", "checkpoint", "interrupt", "crash"]


class Simulation:
    """The real turn loop, with each outcome that comes from outside drawn at random."""

    def __init__(self, draw):
        self.draw, self.history = draw, History()
        self.server = self.answering = draw(st.sampled_from(list(MODELS)))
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
            self.server = self.draw(st.sampled_from(list(MODELS)))
            self.commit(pb.Event(model_switched={"model": MODELS[self.server]}))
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
                self.answering = self.server
                started = pb.TurnStarted(
                    message_id=new_id("msg"),
                    model=MODELS[self.server],
                    step=step.step,
                    setup_hash=self.server.encode(),
                )
                self.commit(*step.events, pb.Event(turn_started=started))
                self.running[started.message_id] = None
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
        ended = pb.AnswerEnded(parts=self.draw(PARTS[self.answering]), finish=pb.FINISH_STOP)
        for part in ended.parts:
            if part.HasField("tool"):
                part.tool.id = new_id("call")
        if not any(part.HasField("tool") for part in ended.parts) and self.draw(st.booleans()):
            ended.error.message, ended.retry.attempt = "cut", 2
        self.commit(pb.Event(answer_ended=ended))

    def check(self):
        setup, messages = SETUPS[self.server], self.history.messages
        builders = [
            each.builder(setup, self.history) for each in (self.requests, TurnRequests("s"))
        ]
        extended, anew = (each.body(messages, len(messages) - 1, CONTENTS) for each in builders)
        assert extended == anew
        assert builders[0].hash() == hashlib.sha256(anew).digest()

        body, server = json.loads(anew), SERVERS[self.server]
        check_request(setup.protocol, body)
        assert setup.protocol in server.protocols
        assert server.complaint(Received(setup.protocol, body, [THOUGHT])) is None
        if self.server in ("openai", "azure", "anthropic"):
            assert sdk_complaint(setup.protocol, body) is None


def test_every_server_is_tried():
    assert MODELS.keys() == SERVERS.keys() >= VENDORS.keys()


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_every_request_of_a_random_history_is_valid(data):
    simulation = Simulation(data.draw)
    simulation.happen("prompt")
    for _ in range(12):
        for _ in range(data.draw(st.integers(1, 6))):
            simulation.step()
        simulation.happen(data.draw(st.sampled_from(HAPPENINGS)))
