"""An answer that is broken, declined, empty or going in circles is not a success."""

import pytest

from tenure import v1 as pb
from tenure.core import limits, notes, repeats
from tenure.llm.draft import Draft
from tenure.llm.errors import ModelError
from tenure.llm.protocols import PROTOCOLS
from tenure.testing import Call, Gate, Reply
from tests.support.chat import FIRST, Chat, compact, fill
from tests.support.streams import decode
from tests.test_chat_stream import stream_of
from tests.test_protocols import MODELS, sse

TOUCH = Call("bash", command="touch ran")
FAILING = Reply(calls=[Call("read", path="missing")])


@pytest.mark.parametrize(
    ("protocol", "event"),
    [
        *(
            ("chat", {"choices": [{"delta": {"content": "a"}, "finish_reason": reason}]})
            for reason in (
                *("error", "network_error", "MALFORMED_FUNCTION_CALL", "aborted", "OTHER"),
                *("TOO_MANY_TOOL_CALLS", "MISSING_THOUGHT_SIGNATURE"),
            )
        ),
        ("chat", {"choices": [{"finish_reason": "error", "native_finish_reason": "tool_use"}]}),
        ("chat", {"choices": [{"delta": {"content": "a"}, "error": {"message": "oops"}}]}),
        ("chat", {"object": "error", "message": "oops", "code": 500}),
        ("chat", {"usage": {"prompt_tokens": float("inf")}}),
        (
            "chat",
            {"choices": [{"finish_reason": "stop", "native_finish_reason": "MALFORMED_CALL"}]},
        ),
        ("responses", {"type": "error", "code": None, "message": "oops"}),
        ("responses", {"type": "response.failed", "response": {"error": None}}),
        ("responses", {"type": "response.completed", "response": {"status": "failed"}}),
    ],
)
def test_an_answer_that_broke_is_worth_a_retry(protocol, event):
    with pytest.raises(ModelError) as error:
        decode(sse(event) + b"data: [DONE]\n\n", protocol=protocol)
    assert error.value.transient


def finished(*reasons):
    return [{"choices": [{"finish_reason": reason}]} for reason in reasons]


def incomplete(details):
    return [{"type": "response.incomplete", "response": {"incomplete_details": details}}]


@pytest.mark.parametrize(
    ("protocol", "events", "finish"),
    [
        *(
            ("chat", finished(reason), pb.FINISH_CONTENT_FILTER)
            for reason in ("SPII", "LANGUAGE", "ESCALATION", "guardrail_intervened", "ERROR_TOXIC")
        ),
        ("chat", finished("length", "stop"), pb.FINISH_LENGTH),
        ("chat", finished("CONTINUATION"), pb.FINISH_LENGTH),
        ("chat", finished("eos_token"), pb.FINISH_STOP),
        ("responses", incomplete({"reason": "steered"}), pb.FINISH_LENGTH),
        ("responses", incomplete({"reason": None}), pb.FINISH_LENGTH),
        ("responses", incomplete({"reason": "content_filter"}), pb.FINISH_CONTENT_FILTER),
    ],
)
def test_only_a_whole_answer_has_stopped(protocol, events, finish):
    assert decode(sse(*events) + b"data: [DONE]\n\n", protocol=protocol).finish == finish


def stopped(reason):
    delta = {"stop_reason": reason, "stop_details": {"explanation": "the explanation"}}
    return {"type": "message_delta", "delta": delta}


@pytest.mark.parametrize(
    ("name", "event", "words"),
    [
        ("anthropic/m", stopped("refusal"), "the explanation"),
        ("anthropic/m", stopped("schema_enforcement_failed"), "schema_enforcement_failed"),
        ("scripted/m", {"choices": [{"finish_reason": "content_filter"}]}, "content_filter"),
        ("scripted/m", {"choices": [{"delta": {"refusal": "I will not."}}]}, "I will not."),
        ("responses/m", {"type": "response.refusal.delta", "delta": "I will not."}, "I will not."),
    ],
)
async def test_no_call_of_a_declined_answer_runs(client, model, directory, name, event, words):
    chat = await Chat.create(client, model, directory, model=name)
    chat.script(Reply(sse(event), calls=[TOUCH]), "fine")
    await chat.run()
    assert words in (await chat.settled(pb.STATUS_FAILED)).error.message
    assert not (directory / "ran").exists()
    assert await chat.run() == "fine"


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "reply",
    [Reply(), Reply(" \n"), Reply(reasoning="hm"), Reply("a", finish="length")],
    ids=["nothing", "blank", "reasoning", "cut"],
)
async def test_an_empty_or_cut_answer_is_asked_for_again_and_then_fails(
    client, model, directory, name, reply
):
    chat = await Chat.create(client, model, directory, model=name)
    chat.script(reply, "at last", reply, reply, reply)
    assert (await chat.run()).endswith("at last")
    assert chat.requests[1].texts("user")[-1] in (notes.NO_ANSWER, notes.OUTPUT_LIMIT)
    await chat.settled()
    await chat.run()
    await chat.settled(pb.STATUS_FAILED)
    assert len(chat.requests) == 5


COMMENTARY = {"type": "message", "phase": "commentary", "content": [{"text": "I will look."}]}


@pytest.mark.parametrize(
    "said",
    [
        '<tool_call>{"name": "read"}</tool_call>',
        "Let me see.</think>",
        sse({"type": "response.output_item.done", "output_index": 5, "item": COMMENTARY}),
    ],
)
async def test_text_that_is_no_answer_is_asked_for_again(client, model, directory, said):
    chat = await Chat.create(client, model, directory, model="responses/m")
    chat.script(Reply(said), "Done.")
    assert (await chat.run()).endswith("Done.")


async def test_an_announced_call_that_never_came_is_asked_for_again(chat):
    chat.script(Reply("I will look.", finish="tool_calls"), " Done.")
    assert await chat.run() == "I will look. Done."


@pytest.mark.parametrize("between", [[], [Reply(calls=[Call("glob", pattern="*")])]])
async def test_the_same_failing_call_gets_a_nudge_and_then_a_stop(chat, between):
    chat.script(*[*between, FAILING] * repeats.STOP_AT, FAILING, "fine")
    await chat.run()
    assert "same failing call of read" in (await chat.settled(pb.STATUS_FAILED)).error.message
    assert [added.text for added in await chat.events("synthetic_added")] == [notes.REPEATING]
    assert await chat.run() == "fine"


async def test_a_failure_that_differs_only_in_its_duration_is_a_repeat(chat):
    tests = Reply(calls=[Call("bash", command='echo "1 failed in 0.$RANDOM"s; exit 1')])
    chat.script(*[tests] * repeats.STOP_AT, "too late")
    await chat.run()
    assert "same failing call of bash" in (await chat.settled(pb.STATUS_FAILED)).error.message


async def test_a_failure_between_changes_is_no_repeat(chat):
    changes = [Reply(calls=[Call("write", path="a", content=str(n))]) for n in range(7)]
    chat.script(*[reply for change in changes for reply in (FAILING, change)], "done")
    assert await chat.run() == "done"
    assert await chat.events("synthetic_added") == []


@pytest.mark.parametrize(
    ("said", "reasoning", "text"),
    [
        ("<think>a < b</think>\n\nSo.", "a < b", "So."),
        ("\n<thought>hm</thought>So <think>.", "hm", "So <think>."),
        ("<think>never closed</thi", "never closed</thi", ""),
        ("<thin ice", "", "<thin ice"),
        ("<thi", "", "<thi"),
        ("Use <think>x</think>", "", "Use <think>x</think>"),
    ],
)
def test_think_tags_at_the_start_hold_reasoning(said, reasoning, text):
    for seed, pieces in enumerate(([said], said, said)):
        draft = decode(stream_of(*({"content": piece} for piece in pieces)), seed)
        parts = [(part.reasoning, part.text) for part in draft.parts(with_calls=True)]
        assert parts == [each for each in ((reasoning, ""), ("", text)) if any(each)]


@pytest.mark.parametrize("name", MODELS)
async def test_think_tags_reach_neither_the_answer_nor_a_summary(client, model, directory, name):
    settings = pb.CompactionSettings(keep_tokens=0)
    chat = await Chat.create(client, model, directory, model=name, compaction=settings)
    chat.script(Reply("<thi", "nk>hm</think>", "Yes."))
    chat.script_summaries(f"<think>hm</think>{FIRST}")
    assert await chat.run() == "Yes."
    await compact(chat)
    assert (await chat.context())[0].compaction.summary == FIRST


@pytest.mark.parametrize(
    ("usage", "output"),
    [
        ({"completion_tokens": 5, "total_tokens": 115}, 105),
        ({"completion_tokens": 5}, 105),
        ({"completion_tokens": 105, "total_tokens": 115}, 105),
    ],
)
def test_reasoning_is_counted_once_whether_or_not_the_server_includes_it(usage, output):
    usage |= {"prompt_tokens": 10, "completion_tokens_details": {"reasoning_tokens": 100}}
    assert decode(sse({"usage": usage}) + b"data: [DONE]\n\n").usage.output_tokens == output


@pytest.mark.parametrize("protocol", ["anthropic", "responses"])
async def test_pings_keep_hidden_thinking_alive_but_not_for_ever(
    new_cluster, model, directory, protocol
):
    config = (
        f'protocol = "{protocol}"\nmax_attempts = 1\nidle_timeout_s = 1\nping_timeout_s = 2.5\n'
    )
    async with new_cluster(config=config).client() as client:
        replies = [
            Reply("ok", reasoning="hm", thinking_s=1.3),
            Reply("ok", reasoning="hm", thinking_s=100),
            Reply(Gate(), reasoning="hm"),
        ]
        chats = [await Chat.create(client, model, directory) for _ in replies]
        for chat, reply in zip(chats, replies, strict=True):
            chat.script(reply)
            await chat.prompt()
        await chats[0].settled()
        for chat in chats[1:]:
            assert "deadline" in (await chat.settled(pb.STATUS_FAILED)).error.message


async def test_a_summary_gets_low_effort_and_room_to_think(client, model, directory):
    settings = pb.CompactionSettings(keep_tokens=0)
    name = "anthropic/claude-sonnet-5-6"
    chat = await Chat.create(client, model, directory, model=name, compaction=settings)
    await fill(chat, 100)
    await compact(chat)
    turn, summary = (request.body for request in model.requests_of(chat.id))
    assert (turn["max_tokens"], summary["max_tokens"]) == (32_000, 32_000)
    assert turn["thinking"] == {"type": "adaptive", "display": "summarized"}
    assert (turn.get("output_config"), summary["output_config"]) == (None, {"effort": "low"})


def test_what_each_fragment_of_reasoning_repeats_counts_once_towards_the_limit():
    detail = {"type": "reasoning.text", "text": "a", "format": "f" * 1000, "index": 0}
    draft = decode(stream_of(*[{"reasoning_details": [detail]}] * 2200, {"content": "ok"}))
    assert not draft.too_large


@pytest.mark.parametrize(
    "item", [{"arguments": "a" * limits.ANSWER_BYTES}, {"name": "a" * limits.ANSWER_BYTES}]
)
def test_a_call_counts_towards_the_limit_however_it_arrives(item):
    kind = "done" if "arguments" in item else "added"
    events = [
        {"type": "response.function_call_arguments.delta", "delta": "{"},
        {"type": f"response.output_item.{kind}", "item": {"type": "function_call", **item}},
    ]
    draft = Draft()
    PROTOCOLS["responses"].decoder(draft).feed(sse(*events))
    assert draft.too_large
