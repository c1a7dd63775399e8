"""What strict providers refuse. Written apart from Tenure's own encoders.

A request of any protocol is first read as Chat Completions messages, which breaks the rules that
are its protocol's own. The rules that all share are then checked on those.
"""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

CALL_IDS = {"chat": r".{1,40}", "responses": r".{1,64}", "anthropic": r"[A-Za-z0-9_-]{1,64}"}


class BrokenRule(Exception):
    pass


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise BrokenRule(rule)


def read_messages(protocol: str, body: Json) -> list[Json]:
    if protocol == "chat":
        return [m | _said(m["content"]) if m["role"] == "user" else m for m in body["messages"]]
    if protocol == "responses":
        system, messages = body.get("instructions"), _from_responses(body["input"])
    else:
        _require(body.get("max_tokens"), "max_tokens is required")
        system = "".join(block["text"] for block in body.get("system", ()))
        messages = list(_from_anthropic(body["messages"]))
    return [{"role": "system", "content": system}] * bool(system) + messages


def check_request(protocol: str, body: Json) -> None:
    messages = read_messages(protocol, body)
    unanswered: list[str] = []
    seen: set[str] = set()
    for message in messages:
        role, calls = message["role"], message.get("tool_calls", [])
        if role == "tool":
            expected = unanswered.pop(0) if unanswered else None
            _require(message["tool_call_id"] == expected, "a result answers no open call")
        else:
            _require(not unanswered, "a call has no result")
        said = calls or message.get("searched") or (message.get("content") or "").strip()
        _require(said, f"a {role} message is empty")
        for call in calls:
            _require(re.fullmatch(CALL_IDS[protocol], call["id"]), f"bad call id {call['id']!r}")
            _require(call["id"] not in seen, f"the call id {call['id']!r} is used twice")
            _require(
                re.fullmatch(r"[\w-]{1,64}", call["function"]["name"], re.ASCII), "bad tool name"
            )
            _require(_is_object(call["function"]["arguments"]), "arguments are not a JSON object")
            seen.add(call["id"])
            unanswered.append(call["id"])
    last_role = messages[-1]["role"]
    _require(not unanswered and last_role in ("user", "tool"), "there is nothing to answer")


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments), dict)
    except ValueError:
        return False


def _said(content: str | list[Json]) -> Json:
    """A user's blocks as text and, if there are any, `files`: a MIME type and bytes each."""
    if isinstance(content, str):
        return {"content": content}
    files = [_file(block) for block in content if "text" not in block]
    text = "".join(block.get("text", "") for block in content)
    return {"content": text, "files": files} if files else {"content": text}


def _file(block: Json) -> tuple[str, bytes]:
    match block:
        case {"type": "image" | "document", "source": {"type": "base64", **source}}:
            url = f"data:{source['media_type']};base64,{source['data']}"
        case (
            {"type": "image_url", "image_url": {"url": url}}
            | {"type": "file", "file": {"filename": str(), "file_data": url}}
            | {"type": "input_image", "image_url": url}
            | {"type": "input_file", "filename": str(), "file_data": url}
        ):
            pass
        case _:
            raise BrokenRule(f"a block of type {block['type']} is malformed")
    mime_type, _, data = url.removeprefix("data:").partition(";base64,")
    _require(mime_type.startswith("image/") == ("image" in block["type"]), "a file's type is wrong")
    return mime_type, base64.b64decode(data, validate=True)


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def _from_responses(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
        text = _said(item.get("content", []))["content"]
        if item["type"] == "reasoning":
            _require(item.get("encrypted_content") or text, "reasoning has no content")
            alone = following.get("role") == "user" or "output" in following
            _require(not alone, "reasoning lacks its following item")
        elif item["type"] == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
            )
        elif item.get("role") in ("user", "system"):
            messages.append({"role": item["role"], **_said(item["content"])})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            messages[-1]["content"] += text
            if item["type"] == "function_call":
                messages[-1]["tool_calls"].append(
                    _call(item["call_id"], item["name"], item["arguments"])
                )
    return messages


def _from_anthropic(turns: list[Json]) -> Iterator[Json]:
    for number, turn in enumerate(turns):
        _require(turn["role"] == ("user", "assistant")[number % 2], "roles do not alternate")
        texts, calls = list[list[Json]](), list[Json]()
        hosted = [b for b in turn["content"] if b["type"].endswith(("_tool_use", "_tool_result"))]
        begun, ended = ({b[key] for b in hosted if key in b} for key in ("id", "tool_use_id"))
        _require(begun == ended, "a server tool's call and result are not paired")
        signed = any(block["type"].endswith("thinking") for block in turn["content"])
        for block in turn["content"]:
            _require(signed or not calls or block["type"] == "tool_use", "something follows a call")
            if block["type"] == "text":
                _require(block["text"].strip(), "a text block is empty")
                texts.append([block])
            elif block["type"] in ("image", "document"):
                texts[-1].append(block)
            elif block["type"] == "thinking":
                _require(block["signature"], "thinking is not signed")
            elif block["type"] == "tool_use":
                calls.append(_call(block["id"], block["name"], json.dumps(block["input"])))
            elif block["type"] == "tool_result":
                _require(not texts, "text comes before a result")
                yield {
                    "role": "tool",
                    "tool_call_id": block["tool_use_id"],
                    "content": block["content"],
                }
        if turn["role"] == "assistant":
            yield {
                "role": "assistant",
                "content": "".join(each[0]["text"] for each in texts),
                "tool_calls": calls,
            } | ({"searched": True} if hosted else {})
        else:
            yield from ({"role": "user", **_said(blocks)} for blocks in texts)
