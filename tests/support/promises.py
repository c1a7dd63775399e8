"""Checks the five promises against three witnesses: the log, the model's record and the effects.

It reads the log's rows itself and shares no logic with the services. A command that is to be
checked comes from `effect`, and leaves its word in the file `effects`.
"""

import hashlib
import json
from collections import Counter

from tenure import v1 as pb
from tenure.testing import Call


def effect(word, then="true"):
    return Call("bash", id=word, command=f"echo {word} >> effects; {then}")


def broken_promises(cluster, model, session_id, acknowledged, directory):
    """`acknowledged` has, by id, the text of each input that a client was told is admitted."""
    query = "select seq, data from session_event where session_id = %s order by seq"
    rows = cluster.sql(query, session_id)
    replay = Replay()
    for number, (seq, data) in enumerate(rows):
        if seq != number:
            replay.problems.append(f"one writer: event {number} is missing")
        replay.take(seq, pb.Event.FromString(data))

    effects = directory / "effects"
    words = Counter(effects.read_text().split() if effects.exists() else [])
    stored = cluster.sql("select data from session_content where session_id = %s", session_id)
    setups = {hashlib.sha256(data).digest(): data for (data,) in stored}
    problems = [
        *replay.problems,
        *_lost_inputs(replay, acknowledged),
        *_repeated_effects(replay, words),
        *_unexplained_requests(replay, model.requests_of(session_id), setups),
    ]
    if replay.status != pb.STATUS_IDLE or replay.in_the_middle:
        problems.append(f"no dead sessions: it ends as {pb.Status.Name(replay.status)}")
    return [f"{session_id}: {problem}" for problem in problems]


class Holding:
    """Equals any text that holds these, whatever frames them."""

    def __init__(self, *parts):
        self._parts = parts

    def __eq__(self, text):
        return all(part in text for part in self._parts)


class Replay:
    def __init__(self):
        self.problems = []
        self.status = pb.STATUS_IDLE
        self.admitted, self.promotions, self.answered = {}, Counter(), set()
        self.open_answer, self.open_calls = None, {}
        self.started, self.results = Counter(), {}  # By the word of the call.
        self.said = []  # [role, text], as a model is to be shown them.
        self.baseline, self.open_compaction = "", None
        self.turns = []  # The hash of each turn's setup, its baseline, and what had been said.

    @property
    def in_the_middle(self):
        return self.open_answer or self.open_calls or self.open_compaction

    def take(self, seq, event):
        def expect(holds, what):
            if not holds:
                self.problems.append(f"one writer: event {seq} {what}")
            return holds

        if event.HasField("status_changed"):
            self.status = event.status_changed.status
        elif event.HasField("input_admitted"):
            admitted = event.input_admitted.input
            expect(admitted.id not in self.admitted, "admits an input again")
            self.admitted[admitted.id] = admitted.text
        elif event.HasField("input_promoted"):
            self.promotions[event.input_promoted.input_id] += 1
            self.said.append(["user", self.admitted[event.input_promoted.input_id]])
        elif event.HasField("synthetic_added"):
            self.said.append(["user", event.synthetic_added.text])
        elif event.HasField("turn_started"):
            expect(not self.in_the_middle, "starts a turn inside another")
            self.open_answer = event.turn_started.message_id
            self.turns.append((event.turn_started.setup_hash, self.baseline, self.said[:]))
            self._asked = set(self.promotions)
        elif event.HasField("context_started"):
            self.baseline = event.context_started.epoch.baseline
        elif event.HasField("context_updated"):
            self.said.append(["user", Holding(event.context_updated.text)])
        elif event.HasField("compaction_started"):
            expect(not self.in_the_middle, "starts a compaction inside a turn or another")
            self.open_compaction = event.compaction_started.message_id
        elif event.HasField("compaction_failed"):
            self.open_compaction = None
        elif event.HasField("compaction_ended"):
            ended = event.compaction_ended
            expect(ended.message_id == self.open_compaction, "ends no open compaction")
            self.open_compaction = None
            self.said = [["user", Holding(ended.checkpoint.summary, ended.checkpoint.recent)]]
        elif event.HasField("answer_ended"):
            if expect(event.answer_ended.message_id == self.open_answer, "ends no open answer"):
                self._end_answer(event.answer_ended)
        elif event.HasField("tool_started"):
            if expect(event.tool_started.call_id in self.open_calls, "starts no open call"):
                self.started[self.open_calls[event.tool_started.call_id][0]] += 1
        elif event.HasField("tool_ended"):
            call = self.open_calls.pop(event.tool_ended.call_id, None)
            if expect(call, "ends no open call"):
                self._end_call(*call, event.tool_ended.result)

    def _end_call(self, word, shown, result):
        self.results[word] = result
        failure = result.error and f"Error: {result.error}\n{result.output}".rstrip("\n")
        shown[1] = failure or result.output or "(no output)"

    def _end_answer(self, ended):
        self.open_answer = None
        if ended.finish in (pb.FINISH_STOP, pb.FINISH_TOOL_CALLS):
            self.answered |= self._asked
        text = "".join(part.text for part in ended.parts)
        calls = [part.tool for part in ended.parts if part.HasField("tool")]
        if text or calls:
            self.said.append(["assistant", text])
        for call in calls:
            self.said.append(["tool", None])
            self.open_calls[call.id] = (
                call.provider_id if call.name == "bash" else None,
                self.said[-1],
            )


def _lost_inputs(replay, acknowledged):
    for input_id, text in acknowledged.items():
        if replay.admitted.get(input_id) != text:
            yield f"nothing is lost: {input_id} is not in the log"
        elif replay.promotions[input_id] != 1:
            yield f"nothing is lost: {input_id} was promoted {replay.promotions[input_id]} times"
        elif input_id not in replay.answered:
            yield f"nothing is lost: {input_id} was never answered"


def _repeated_effects(replay, words):
    for word in (words.keys() | replay.results.keys()) - {None}:
        ran, result = words[word], replay.results.get(word)
        if ran > 1 or ran > replay.started[word] or replay.started[word] > 1:
            yield f"no repeats: {word} ran {ran} times after {replay.started[word]} recorded starts"
        elif result is None or (not ran and not result.error):
            yield f"no repeats: the log is wrong about whether {word} ran"
        elif ran and result.error and "may have had" not in result.error:
            yield f"no repeats: {word} ran, and the model was told: {result.error}"


def _unexplained_requests(replay, requests, setups):
    turns = list(replay.turns)
    for request in (request for request in requests if not request.is_summary):
        (_, system), *said = ([m["role"], m["content"] or ""] for m in request.messages)
        index = next((index for index, turn in enumerate(turns) if turn[2] == said), None)
        if index is None or turns[index][0] not in setups:
            yield f"all is explained: no turn of its own has the request of {len(said)} messages"
            continue
        setup_hash, baseline, _ = turns.pop(index)
        setup = pb.RequestSetup.FromString(setups[setup_hash])
        offered = [tool["function"]["parameters"] for tool in request.body.get("tools", [])]
        stored = [json.loads(tool.parameters) for tool in setup.tools]
        if (system, offered) != (f"{setup.system_prompt}\n\n{baseline}", stored):
            yield "all is explained: a request's prompt or tools are not the stored ones"
