"""What strict Chat Completions servers refuse. Written apart from Tenure's own encoder."""

import json
import re
from typing import Any

Json = dict[str, Any]


def broken_rule(messages: list[Json]) -> str | None:
    unanswered: list[str] = []
    seen: set[str] = set()
    for message in messages:
        role, calls = message["role"], message.get("tool_calls", [])
        if role == "tool":
            if not unanswered or message["tool_call_id"] != unanswered.pop(0):
                return f"the result {message['tool_call_id']!r} does not answer the next open call"
        elif unanswered:
            return f"the call {unanswered[0]!r} has no result"
        if not (calls or (message.get("content") or "").strip()):
            return f"a message of the role {role} is empty"
        for call in calls:
            if problem := _broken_call(call, seen):
                return problem
            seen.add(call["id"])
            unanswered.append(call["id"])
    if unanswered or messages[-1]["role"] not in ("user", "tool"):
        return "the last message leaves nothing to answer"
    return None


def _broken_call(call: Json, seen: set[str]) -> str | None:
    if not 0 < len(call["id"]) <= 40 or call["id"] in seen:
        return f"the call id {call['id']!r} is empty, too long or used twice"
    if not re.fullmatch(r"[\w-]{1,64}", call["function"]["name"], re.ASCII):
        return f"the tool name {call['function']['name']!r} is not valid"
    try:
        json.loads(call["function"]["arguments"])
    except ValueError:
        return f"the arguments of {call['id']!r} are not JSON"
    return None
