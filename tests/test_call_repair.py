"""Calls that are slightly wrong: which are taken, and that everyone sees them as they run."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.call_repair import repair_arguments, repair_name
from tenure.core.tool_schemas import portable_schema
from tenure.core.tool_sets import client_tools
from tenure.runner.tools.mcp_pool import SessionServers
from tenure.runner.tools.offer import BUILT_IN, BUILT_IN_SCHEMAS, Offer
from tenure.testing import Call, Reply
from tests.support.chat import Chat
from tests.support.prose import english
from tests.test_permissions import permissions, rules

ORDER = {
    "type": "object",
    "properties": {
        "order_id": {"type": "string"},
        "path": {"type": "string"},
        "speed": {"type": "string", "enum": ["slow", "fast"]},
        "code": {"type": ["string", "integer"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
    },
    "required": ["order_id"],
    "$defs": {"Item": {"type": "object", "properties": {"count": {"type": "integer"}}}},
}
SCHEMAS = BUILT_IN_SCHEMAS | {"order": ORDER, "open": ORDER | {"additionalProperties": True}}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Read", "read"),
        (" functions.grep", "grep"),
        ("bash<|channel|>commentary", "bash"),
        ("WriteFile", "write"),
        ("mcp__tickets__getIssue", "tickets__get_issue"),
        ("shell", "shell"),
        ("Shell", "shell"),
        ("apply_patch", "apply_patch"),
        ("a-b", "a-b"),
    ],
)
def test_a_name_is_taken_if_it_can_mean_only_one_tool(written, meant):
    assert repair_name(written, [*BUILT_IN, "tickets__get_issue", "shell", "a_b", "ab"]) == meant


@pytest.mark.parametrize(
    ("tool", "written", "meant"),
    [
        ("read", {"filePath": "f", "Limit": "5", "offset": ""}, {"path": "f", "limit": 5}),
        ("read", {"path": "f", "file_path": "f", "encoding": None}, {"path": "f"}),
        ("read", '{"path": "f"}', {"path": "f"}),
        ("read", [{"arguments": '{"path": "f", "limit": 2.0}'}], {"path": "f", "limit": 2}),
        ("write", {"file": "f", "content": 42}, {"path": "f", "content": "42"}),
        (
            "edit",
            {"path": "f", "old_str": "1", "newString": "", "replace_all": "False"},
            {"path": "f", "old": "1", "new": "", "all": False},
        ),
        ("bash", {"cmd": "ls", "description": "Lists"}, {"command": "ls"}),
        ("bash", {"command": "ls", "timeout": "30"}, {"command": "ls", "timeout_s": 30}),
        ("bash", {"command": "ls", "timeout": 120_000}, {"command": "ls", "timeout_s": 120.0}),
        ("glob", {"glob": "*.py"}, {"pattern": "*.py"}),
        (
            "grep",
            {"pattern": "x", "glob": "*.py", "-i": True},
            {"pattern": "x", "include": "*.py", "ignore_case": True},
        ),
        (
            "order",
            {"orderId": 7, "speed": "FAST", "path": None, "items": '[{"Count": "2"}]'},
            {"order_id": "7", "speed": "fast", "items": [{"count": 2}]},
        ),
    ],
)
def test_what_the_schema_makes_plain_is_taken(tool, written, meant):
    assert repair_arguments(json.dumps(written), SCHEMAS[tool]) == json.dumps(meant)


def test_raw_line_feeds_in_a_string_are_taken():
    repaired = repair_arguments('{"command": "a\nb"}', SCHEMAS["bash"])
    assert json.loads(repaired) == {"command": "a\nb"}


@pytest.mark.parametrize(
    ("tool", "written"),
    [
        ("read", '{\n  "path":"f" }'),
        ("read", '{"path":"f","file_path":"g"}'),
        ("read", '{"path":"f","limit":true}'),
        ("write", '{"path":"f","content":"{\\"a\\": 1}"}'),
        ("write", '{"path":"f","content":"x","append":true}'),
        ("write", '{"path":"f","content":"cut sho'),
        ("bash", '{"command":"rm *","workdir":"build"}'),
        ("order", '{"order_id":"007","code":"12","note":null,"file":"f","reason":"late"}'),
        ("open", '{"orderId":"7"}'),
    ],
)
def test_what_is_right_or_in_doubt_is_left_as_it_was_written(tool, written):
    assert repair_arguments(written, SCHEMAS[tool]) == written


WORDS = st.sampled_from(
    ["type", "properties", "$ref", "#", "anyOf", "items", "enum", "object", "a"]
)
ANY_JSON = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(ANY_JSON, ANY_JSON)
def test_any_schema_and_value_give_an_object_or_what_was_written(schema, value):
    written = json.dumps({"a": value})
    repaired = repair_arguments(written, {"type": "object", "properties": {"a": schema}})
    assert repaired == written or isinstance(json.loads(repaired), dict)


async def test_a_repaired_call_is_stored_approved_and_run_as_one(chat, client, directory):
    chat.script(Reply(calls=[Call("Write", file_path="f", contents="text")]), "done")
    await chat.run(auto_approve=False)
    [approval] = (await chat.get()).approvals
    assert (approval.tool, approval.subject) == ("write", str(directory / "f"))
    [call] = (part.tool for part in (await chat.events("answer_ended"))[0].parts)
    assert (call.name, json.loads(call.arguments)) == ("write", {"path": "f", "content": "text"})

    await client.approve(chat.id, approval.id)
    assert (await client.wait(chat.id)).status == pb.STATUS_IDLE
    assert (directory / "f").read_text() == "text"


async def test_a_subagent_starts_from_a_repaired_call(chat):
    chat.model.script(None, "found")
    call = Call("Task", subagent_type="Default", prompt="look", description="Looks")
    assert await chat.call(call) == ["found"]


async def test_a_key_that_may_matter_fails_the_call_and_the_right_ones_are_named(chat, directory):
    [result] = await chat.call(Call("bash", command="touch f", workdir="sub"))
    assert "workdir" in result
    assert result.endswith("bash takes command, timeout_s.")
    assert not (directory / "f").exists()


async def test_a_checkpoint_lists_the_file_that_a_repaired_call_changed(client, model, directory):
    settings = pb.CompactionSettings(keep_tokens=1)
    chat = await Chat.create(client, model, directory, compaction=settings)
    await chat.call(Call("write_file", filePath="made.py", content=english(2000)))
    await client.compact(chat.id)
    await chat.settled()
    assert list((await chat.context())[0].compaction.changed_files) == ["made.py"]


async def test_a_repaired_call_is_held_to_the_rules(client, model, directory):
    chat = await Chat.create(client, model, directory, agent="ruled")
    calls = [Call("Shell", cmd="rm x"), Call("read_file", file_path="private/key")]
    assert await chat.call(*calls) == [f"Error: {notes.FORBIDDEN}"] * 2


def test_a_call_that_would_take_long_to_repair_is_left_as_it_is():
    def call(remarks):
        return json.dumps({"cmd": "ls"} | {f"empty{n}": "" for n in range(remarks)})

    assert repair_arguments(call(10), BUILT_IN_SCHEMAS["bash"]) == '{"command": "ls"}'
    assert repair_arguments(call(10_000), BUILT_IN_SCHEMAS["bash"]) == call(10_000)


def offer_of(schemas, deny=()):
    declared = [pb.ToolDefinition(name=n, parameters=json.dumps(s)) for n, s in schemas.items()]
    return Offer(permissions(rules(deny=deny)), {}, SessionServers(), client_tools(declared))


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"type": "object"}, {"input": {"a": 1}}),
        ({"properties": {"path": {}}, "additionalProperties": True}, {"PATH": "/bin"}),
        ({"properties": {"size": {"enum": ["auto", 5]}}}, {"size": 5}),
        ({"properties": {"owner": {"enum": ["me", None]}}}, {"owner": None}),
    ],
)
def test_what_a_tools_own_schema_takes_is_not_repaired(schema, arguments):
    written = json.dumps(arguments)
    assert repair_arguments(written, offer_of({"own": schema}).schema_of("own")) == written


def test_a_renamed_argument_is_repaired_under_the_name_that_the_model_sees():
    schema = portable_schema({"properties": {"$top": {"type": "integer"}}}).exact
    assert repair_arguments('{"_top": "5"}', schema) == '{"_top": 5}'


def test_a_call_of_a_denied_tool_is_not_given_to_one_with_a_like_name():
    offer = offer_of({"delete_all": {}, "deleteAll": {}}, deny=["delete_all"])
    assert repair_name("delete_all", offer.known_names) == "delete_all"


def test_an_enum_of_several_types_is_offered_with_each():
    offered = json.loads(portable_schema({"properties": {"n": {"enum": ["auto", 5]}}}).text)
    assert [each["type"] for each in offered["properties"]["n"]["anyOf"]] == ["string", "integer"]
