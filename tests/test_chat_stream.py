"""Decoding Chat Completions streams, however their bytes are split."""

import json

import pytest

from tenure import v1 as pb
from tenure.llm.errors import ModelError, Overflow, refusal
from tenure.llm.request import RequestBuilder
from tests.support.streams import decode


def stream_of(*deltas, end=b"data: [DONE]\n\n"):
    events = (json.dumps({"choices": [{"delta": d}]}, ensure_ascii=False) for d in deltas)
    return b"".join(f"data: {event}\n\n".encode() for event in events) + end


def calls_of(draft):
    return [
        (part.tool.name, part.tool.arguments)
        for part in draft.parts(with_calls=True)
        if part.HasField("tool")
    ]


def call(name=None, arguments="", **rest):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **rest}]}


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("seed", range(5))
def test_text_survives_any_split(seed, line_end):
    stream = b": hello\n\nevent: x\n" + stream_of({"content": "é😀\u2028"}, {"content": "\x85z"})
    assert decode(stream.replace(b"\n", line_end), seed).text.whole() == "é😀\u2028\x85z"


def test_interleaved_calls_are_told_apart_by_index():
    draft = decode(
        stream_of(
            call("a", index=0, id="1"),
            call("b", '{"y"', index=1, id="2"),
            call("a", "{}", index=0, id="1"),
            call(None, ": 1}", index=1),
        )
    )
    assert calls_of(draft) == [("a", "{}"), ("b", '{"y": 1}')]


@pytest.mark.parametrize("index", [{}, {"index": 0}])
def test_calls_without_an_index_of_their_own(index):
    draft = decode(
        stream_of(call("a", "{}", id="1", **index), call("a", {"x": 1}, id="2", **index))
    )
    assert calls_of(draft) == [("a", "{}"), ("a", '{"x": 1}')]


def test_either_terminator_will_do_and_neither_is_a_cut():
    finish = b'data: {"choices": [{"delta": {}, "finish_reason": "length"}]}'
    assert decode(stream_of({"content": "a"}, end=finish)).finish == pb.FINISH_LENGTH
    assert decode(stream_of({"content": "a"})).finish == pb.FINISH_STOP
    with pytest.raises(ModelError, match="ended before") as cut:
        decode(stream_of({"content": "a"}, end=b""))
    assert cut.value.transient


@pytest.mark.parametrize(
    ("event", "transient"),
    [
        ('{"error": {"message": "m", "type": "server_error"}}', True),
        ('{"error": {"message": "m", "code": 502}}', True),
        ('{"error": {"message": "m", "type": "invalid_request_error"}}', False),
        ("[1]", True),
        ('{"choices": [{"delta": {"content": 5}}]}', True),
        ("not json", True),
    ],
)
def test_errors_inside_a_stream(event, transient):
    with pytest.raises(ModelError) as error:
        decode(f"data: {event}\n\n".encode())
    assert error.value.transient == transient


def test_refusals_in_each_servers_shape():
    assert str(refusal(400, {}, b'[{"error": {"message": "in a list"}}]')) == "HTTP 400: in a list"
    assert str(refusal(502, {}, b"<h1>Bad</h1>")) == "HTTP 502: <h1>Bad</h1>"
    assert not refusal(500, {"x-should-retry": "false"}, b"").transient
    assert refusal(429, {"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}, b"").delay_s > 1000


def test_reasoning_and_signatures_go_back_only_to_their_own_model():
    details = [{"type": "reasoning.text", "index": 0, "text": word} for word in ("hm", "m")]
    draft = decode(
        stream_of(
            *({"reasoning": detail["text"], "reasoning_details": [detail]} for detail in details),
            {"reasoning_details": [details[0] | {"text": "", "signature": "sig"}]},
            call("a", "{}", id="1", extra_content={"google": "sig"}),
        )
    )
    parts = draft.parts(with_calls=True)
    history = [pb.Message(assistant=pb.AssistantMessage(model="p/m", parts=parts))]

    def sent_to(model):
        return json.loads(
            RequestBuilder(model, pb.RequestSetup(protocol="chat"), "s").body(history, 1)
        )["messages"][0]

    same, other = sent_to("p/m"), sent_to("p/other")
    assert same["reasoning_details"] == [details[0] | {"text": "hmm", "signature": "sig"}]
    assert same["tool_calls"][0]["extra_content"] == {"google": "sig"}
    assert other["content"] == "hmm\n\n"
    assert "sig" not in json.dumps(other)


@pytest.mark.parametrize(
    ("status", "message", "window"),
    [
        (
            400,
            "This model's maximum context length is 128000 tokens. However, you sent 130000",
            128_000,
        ),
        (400, "request (2009 tokens) exceeds the available context size (512 tokens)", 512),
        (400, "prompt is too long: 210000 tokens > 200000 maximum", 200_000),
        (400, "Input tokens exceed the configured limit of 272000 tokens", 272_000),
        (
            400,
            "The input token count (9) exceeds the maximum number of tokens allowed (8000)",
            8000,
        ),
        (400, "prompt too long; exceeded max context length by 1119046 tokens", 0),
        (413, "", 0),
    ],
)
def test_an_overflow_is_known_in_each_servers_words(status, message, window):
    body = json.dumps({"error": {"message": message}}).encode()
    assert refusal(status, {}, body).stated_window == window
    assert not isinstance(refusal(429, {}, body), Overflow)
