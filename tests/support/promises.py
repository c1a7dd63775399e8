"""Checks the five promises against three witnesses: the log, the model's record and the effects.

It also checks consent, budgets, and that a session has one owner. It reads the log's rows itself
and shares no logic with the services. A command that is to be checked comes from `effect`, and
leaves its word in the file `effects`. So does the tool `MCP_EFFECT`.
"""

import hashlib
import json
from collections import Counter

from tenure import v1 as pb
from tenure.testing import Call
from tests.support.consent import calls_without_consent

MCP_EFFECT = "outside__effect"


def effect(word, then="true"):
    return Call("bash", id=word, command=f"echo {word} >> effects; {then}")


def broken_promises(cluster, model, session_id, acknowledged, directory, forks=()):
    """`acknowledged` has, by id, the text of each input that a client was told is admitted.

    `forks` has the cluster and the id of each fork that shares the session's directory, those that
    forced moves have made included. An input or an effect may belong to any of these logs.
    """
    replays, setups, requests = [], {}, []
    for where, log_id in [(cluster, session_id), *forks]:
        replays.append(_replay(where, log_id))
        stored = where.sql("select data from session_content where session_id = %s", log_id)
        setups |= {hashlib.sha256(data).digest(): data for (data,) in stored}
        requests += model.requests_of(log_id)

    effects = directory / "effects"
    words = Counter(effects.read_text().split() if effects.exists() else [])
    problems = [
        *(problem for replay in replays for problem in replay.problems),
        *_lost_inputs(replays, acknowledged),
        *_repeated_effects(replays, words),
        *_unexplained_requests(replays, requests, setups),
    ]
    return [f"{session_id}: {problem}" for problem in problems]


def ownership_problems(clusters, session_id):
    """Of a session that may be in several deployments: one runs it, and the rest have its log."""
    owner = "select 1 from session where id = %s and own_seq is null"
    owners = sum(len(cluster.sql(owner, session_id)) for cluster in clusters)
    ids = "select id from session_event where session_id = %s order by seq"
    logs = [cluster.sql(ids, session_id) for cluster in clusters]
    longest = max(logs, key=len)
    problems = [f"it has {owners} owners"] * (owners != 1)
    problems += ["its logs differ"] * any(log != longest[: len(log)] for log in logs)
    return [f"{session_id}: one owner: {problem}" for problem in problems]


def _replay(cluster, session_id):
    query = "select seq, data from session_event where session_id = %s order by seq"
    replay, events = Replay(is_split=".split-" in session_id), []
    for number, (seq, data) in enumerate(cluster.sql(query, session_id)):
        if seq != number:
            replay.problems.append(f"one writer: event {number} is missing")
        events.append(event := pb.Event.FromString(data))
        event.seq = seq
        replay.take(seq, event)
    if replay.status != pb.STATUS_IDLE or replay.in_the_middle:
        replay.problems.append(f"no dead sessions: it ends as {pb.Status.Name(replay.status)}")
    for seq, tool in calls_without_consent(events):
        replay.problems.append(f"consent: event {seq} starts {tool} with none")
    return replay


class Holding:
    """Equals any text that holds these, whatever frames them."""

    def __init__(self, *parts):
        self._parts = parts

    def __eq__(self, text):
        return all(part in text for part in self._parts)


class Update(Holding):
    """Of the system context. It is shown only until the next epoch."""


class Replay:
    def __init__(self, is_split=False):
        self.is_split = is_split  # It is what an old owner had when it heard of a forced move.
        self.problems = []
        self.inherited = set()  # The inputs that it had when it was forked.
        self._budget = self._used = 0
        self.status = pb.STATUS_IDLE
        self.admitted, self.promotions, self.answered = {}, Counter(), set()
        self.open_answer, self.open_calls = None, {}
        self.started, self.results = Counter(), {}  # By the word of the call.
        self.said = []  # [role, text], as a model is to be shown them.
        self.baseline, self.open_compaction = "", None
        self.turns = {}  # By id: the hash of its setup, its baseline, and what had been said.
        self.request_hashes = {}  # By the id of the turn. One whose runner was lost has none.

    @property
    def in_the_middle(self):
        return self.open_answer or self.open_calls or self.open_compaction

    def take(self, seq, event):
        def expect(holds, what):
            if not holds:
                self.problems.append(f"one writer: event {seq} {what}")
            return holds

        self._count_tokens(event)
        if event.HasField("session_forked"):
            self.inherited = set(self.admitted)
        elif event.HasField("status_changed"):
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
            turn = event.turn_started.setup_hash, self.baseline, self.said[:]
            self.turns[self.open_answer] = turn
            self._asked = set(self.promotions)
        elif event.HasField("context_started"):
            self.baseline = event.context_started.epoch.baseline
            self.said = [each for each in self.said if not isinstance(each[1], Update)]
        elif event.HasField("context_updated"):
            self.said.append(["user", Update(event.context_updated.text)])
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
                self.request_hashes[self.open_answer] = event.answer_ended.request_hash
                self._end_answer(event.answer_ended)
        elif event.HasField("tool_started"):
            if expect(event.tool_started.call_id in self.open_calls, "starts no open call"):
                self.started[self.open_calls[event.tool_started.call_id][0]] += 1
        elif event.HasField("tool_ended"):
            call = self.open_calls.pop(event.tool_ended.call_id, None)
            if expect(call, "ends no open call"):
                self._end_call(*call, event.tool_ended.result)

    def _count_tokens(self, event):
        body = getattr(event, event.WhichOneof("body"))
        if event.HasField("session_forked"):
            self._used = 0
        elif hasattr(body, "usage"):
            self._used += body.usage.input_tokens + body.usage.output_tokens
        elif hasattr(body, "budget") and body.HasField("budget"):
            self._budget = body.budget.tokens
        elif event.HasField("turn_started") and 0 < self._budget <= self._used:
            self.problems.append(f"budget: event {event.seq} starts a turn with none left")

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
                call.provider_id if call.name in ("bash", MCP_EFFECT) else None,
                self.said[-1],
            )


def _lost_inputs(replays, acknowledged):
    for input_id, text in acknowledged.items():
        having = [replay for replay in replays if replay.admitted.get(input_id) == text]
        replay = next((each for each in having if input_id not in each.inherited), None)
        if replay is None:  # What a forced move has cut off is kept, but not answered.
            if not any(each.is_split for each in having):
                yield f"nothing is lost: {input_id} is not in the log"
        elif replay.promotions[input_id] != 1:
            yield f"nothing is lost: {input_id} was promoted {replay.promotions[input_id]} times"
        elif input_id not in replay.answered:
            yield f"nothing is lost: {input_id} was never answered"


def _repeated_effects(replays, words):
    for word in set(words).union(*(replay.results for replay in replays)) - {None}:
        ran, starts = words[word], max(replay.started[word] for replay in replays)
        results = [replay.results[word] for replay in replays if word in replay.results]
        denials = [
            each.error for each in results if each.error and "may have had" not in each.error
        ]
        if ran > 1 or ran > starts or starts > 1:
            yield f"no repeats: {word} ran {ran} times after {starts} recorded starts"
        elif not results or (not ran and not all(result.error for result in results)):
            yield f"no repeats: the log is wrong about whether {word} ran"
        elif ran and denials:
            yield f"no repeats: {word} ran, and the model was told: {denials[0]}"


def _unexplained_requests(replays, requests, setups):
    turns = {id: turn for replay in replays for id, turn in replay.turns.items()}
    hashes = {id: hash for each in replays for id, hash in each.request_hashes.items() if hash}
    for request in (request for request in requests if not request.is_summary):
        (_, system), *said = ([m["role"], m["content"] or ""] for m in request.messages)
        # One checkpoint's text may hold another's, so a turn with the request's hash goes first.
        sent = hashlib.sha256(request.raw).digest()
        alike = [
            id for id, turn in turns.items() if hashes.get(id, sent) == sent and turn[2] == said
        ]
        turn_id = max(alike, key=hashes.__contains__, default=None)
        if turn_id is None or turns[turn_id][0] not in setups:
            yield f"all is explained: no turn of its own has the request of {len(said)} messages"
            continue
        setup_hash, baseline, _ = turns.pop(turn_id)
        setup = pb.RequestSetup.FromString(setups[setup_hash])
        offered = [tool["function"]["parameters"] for tool in request.body.get("tools", [])]
        stored = [json.loads(tool.parameters) for tool in setup.tools]
        if (system, offered) != (f"{setup.system_prompt}\n\n{baseline}", stored):
            yield "all is explained: a request's prompt or tools are not the stored ones"
