"""Finds commands that a log shows starting with no consent. It shares no logic with the services.

It is for sessions under the default permissions, where every command and MCP call needs consent.
"""

import json

from tenure import v1 as pb

STOPS = (pb.STATUS_IDLE, pb.STATUS_INTERRUPTED, pb.STATUS_FAILED)


def calls_without_consent(events):
    """The seq and the tool of each."""
    calls, given = {}, _Given()
    for event in events:
        if event.HasField("session_arrived") or event.HasField("session_forked"):
            given = _Given()
        elif event.HasField("answer_ended"):
            calls |= {part.tool.id: part.tool for part in event.answer_ended.parts}
        elif event.HasField("tool_started"):
            call = calls[event.tool_started.call_id]
            if (call.name == "bash" or "__" in call.name) and not given.covers(call):
                yield event.seq, call.name
        else:
            admitted = event.input_admitted.input
            if admitted.HasField("call"):
                calls[admitted.id] = admitted.call
            given.take(event)


class _Given:
    """What the user has allowed since the session was made, forked or moved here."""

    def __init__(self):
        self._inputs, self._questions = {}, {}
        self._everything = False
        self._approved, self._always = {}, []

    def take(self, event):
        answer = event.approval_answered
        if event.HasField("input_admitted"):
            self._inputs[event.input_admitted.input.id] = event.input_admitted.input
        elif promoted := self._inputs.get(event.input_promoted.input_id):
            self._everything |= promoted.auto_approve
        elif event.status_changed.status in STOPS:
            self._everything = False
        elif event.HasField("approval_requested"):
            question = event.approval_requested.approval
            self._questions[question.id] = question
        elif answer.approved and (question := self._questions.get(answer.approval_id)):
            self._approved[question.id] = question
            self._always += [question] * answer.always

    def covers(self, call):
        users_own = call.id in self._inputs and self._inputs[call.id].call == call
        approved = call.id in self._approved and _shows(self._approved[call.id], call)
        granted = any(
            _shows(each, call) or (each.whole_tool and each.tool == call.name)
            for each in self._always
        )
        return self._everything or users_own or approved or granted


def _shows(question, call):
    subject = json.loads(call.arguments).get("command") if call.name == "bash" else call.arguments
    return (question.tool, question.subject) == (call.name, subject)
