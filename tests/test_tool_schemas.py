"""The tools of MCP servers and of clients are offered in a form that every provider takes."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenure import v1 as pb
from tenure.client import tool
from tenure.core import notes
from tenure.core.tool_schemas import ANY_VALUE, UnusableSchema, portable_schema
from tenure.core.tool_sets import ToolSet, choose_tools, client_tools, server_tools
from tenure.testing import Call
from tests.support import raw_mcp_server
from tests.support.chat import Chat

TEXT, NUMBER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
BY_ID_OR_NAME = {
    "anyOf": [
        {"properties": {"by": {"const": "id"}, "id": NUMBER}, "required": ["by", "id"]},
        {"properties": {"by": {"const": "name"}, "name": TEXT}, "required": ["by"]},
    ]
}


def assert_portable(schema, root=True):
    if root:
        jsonschema.Draft202012Validator.check_schema(schema)
        assert schema["type"] == "object"
        assert all(re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) for name in schema["properties"])
    own = {"object": {"properties", "required"}, "array": {"items"}, "string": {"enum"}}
    allowed = (
        {"anyOf"} if "anyOf" in schema and not root else {"type", *own.get(schema["type"], ())}
    )
    assert set(schema) <= allowed | {"description"}
    assert ("items" in schema) == (schema.get("type") == "array")
    assert set(schema.get("required", ())) <= set(schema.get("properties", ()))
    assert all(value and "/" not in value for value in schema.get("enum", ()))
    items = [schema["items"]] if "items" in schema else []
    for inner in (*schema.get("properties", {}).values(), *schema.get("anyOf", ()), *items):
        assert_portable(inner, root=False)


def mended(schema):
    result = json.loads(portable_schema(schema).text.encode())
    assert_portable(result)
    return result


@pytest.mark.parametrize(
    ("written", "offered"),
    [
        (
            TEXT | {"description": "Kept.", "title": "A", "x-order": 1},
            TEXT | {"description": "Kept."},
        ),
        (NUMBER | {"maximum": 2**64}, NUMBER | {"description": f'{{"maximum": {2**64}}}'}),
        (
            TEXT | {"description": "A day.", "format": "date"},
            TEXT | {"description": 'A day. {"format": "date"}'},
        ),
        ({"type": ["string", "null"]}, {"anyOf": [TEXT, NULL]}),
        (TEXT | {"nullable": True}, {"anyOf": [TEXT, NULL]}),
        (
            {"oneOf": [NUMBER, NULL], "default": None},
            {"anyOf": [NUMBER, NULL], "description": '{"default": null}'},
        ),
        ({"anyOf": [{"not": {}}, TEXT]}, TEXT),
        ({"type": "int"}, NUMBER),
        ({"enum": ["a", "b"]}, TEXT | {"enum": ["a", "b"]}),
        ({"enum": [1, 2]}, NUMBER | {"description": '{"enum": [1, 2]}'}),
        ({"const": "text/html"}, TEXT | {"description": '{"enum": ["text/html"]}'}),
        ({"type": "array"}, {"type": "array", "items": ANY_VALUE}),
        ({"type": "object", "properties": []}, {"type": "object"}),
        (TEXT | {"properties": {"a": TEXT}, "required": ["a"]}, TEXT),
        (
            {"additionalProperties": {"$ref": "#/$defs/a~1b"}},
            {"type": "object", "description": '{"additionalProperties": {"type": "integer"}}'},
        ),
        (True, ANY_VALUE),
        ({"$ref": "#/$defs/a~1b", "description": "Own."}, NUMBER | {"description": "Own."}),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, NUMBER),
        ({"$ref": "#/$defs/missing"}, ANY_VALUE),
        ({"$ref": "other.json#/$defs/a~1b"}, ANY_VALUE),
    ],
)
def test_an_argument_keeps_its_meaning(written, offered):
    schema = mended({"properties": {"pattern": written}, "$defs": {"a/b": NUMBER}})
    assert schema == {"type": "object", "properties": {"pattern": offered}}


def test_alternatives_at_the_root_become_one_object():
    schema = mended(BY_ID_OR_NAME)
    assert (list(schema["properties"]), schema["required"]) == (["by", "id", "name"], ["by"])
    assert '(by="id", id) or (by="name", name?)' in schema["description"]
    for arguments in ({"by": "id", "id": 1}, {"by": "name"}):
        jsonschema.validate(arguments, schema)


def test_references_that_recur_or_multiply_stay_bounded():
    tree = {"properties": {"name": TEXT, "children": {"items": {"$ref": "#"}}}}
    deep = {"name": "a", "children": [{"children": [{"children": [{"children": [{}]}]}]}]}
    jsonschema.validate(deep, mended(tree))

    levels = {
        str(n): {"properties": {name: {"$ref": f"#/$defs/{n + 1}"} for name in "abcdef"}}
        for n in range(40)
    }
    assert list(mended({"$ref": "#/$defs/0", "$defs": levels})["properties"]) == list("abcdef")


@pytest.mark.parametrize(
    "schema", ["text", TEXT, {"properties": {"a": {"description": "x" * 200_000}}}]
)
def test_what_cannot_be_mended_is_unusable(schema):
    with pytest.raises(UnusableSchema):
        portable_schema(schema)


KEYWORDS = "type properties required items prefixItems enum const anyOf oneOf allOf $ref nullable"
WORDS = st.sampled_from(
    [*KEYWORDS.split(), "description", "object", "array", "string", "#", "#/items", "$a", "\ud800"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=15,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(WORDS, JSON, max_size=4))
def test_any_json_is_mended_or_called_unusable(schema):
    for each in (schema, {"properties": {"a": schema}}):
        try:
            mended(each)
        except UnusableSchema as error:
            assert "not a JSON object" in str(error)


def test_names_are_usable_and_do_not_depend_on_the_order_of_the_list():
    listed = [{"name": name} for name in ("a.b", "a_b", "x" * 80, "x" * 81, "查询")]
    forward, backward = (server_tools("s", each).usable for each in (listed, listed[::-1]))
    assert forward == backward
    assert (len(forward), forward["s__a_b"].own_name) == (5, "a_b")
    assert all(re.fullmatch(r"\w{1,64}", name, re.ASCII) for name in forward)


def test_past_128_tools_the_client_comes_first_and_servers_share_the_rest():
    large, small, shadow = (
        server_tools(server, [{"name": f"t{n:03}"} for n in range(count)])
        for server, count in (("large", 200), ("small", 5), ("small", 1))
    )
    own = client_tools([pb.ToolDefinition(name="own")])
    offered, left_out = choose_tools(
        ["read"], own, [large, small, shadow], lambda name: name != "large__t000"
    )
    assert [each.name for each in offered] == [*list(large.usable)[1:122], *small.usable, "own"]
    assert [name for name, _ in left_out] == ["small__t000", *list(large.usable)[122:]]
    assert choose_tools(["read"], ToolSet(), [small], lambda _: True)[1] == []


async def test_a_clients_tool_is_mended_or_left_out_alone(cluster, model, directory):
    tools = []
    for name, schema in [
        ("find", BY_ID_OR_NAME),
        ("odd", {"properties": {"$top": {}}}),
        ("2fa", {}),
    ]:
        tools.append(tool(lambda: None))
        tools[-1].definition = pb.ToolDefinition(name=name, parameters=json.dumps(schema))
    async with cluster.client(tools=tools) as client:
        chat = await Chat.create(client, model, directory)
        assert "There is no tool 'odd'" in (await chat.call(Call("odd")))[0]
        first, second = await chat.events("turn_started")
    offered = chat.requests[0].body["tools"][-1]["function"]
    assert (offered["name"], offered["parameters"]) == ("find", mended(BY_ID_OR_NAME))
    assert [each.subject for each in first.omissions] == ["the tool odd", "the tool 2fa"]
    assert not second.omissions
    assert "- the tool odd: an argument's name" in chat.requests[0].texts("system")[0]


async def test_a_servers_odd_tools_and_results_spoil_nothing_else(new_cluster, model, directory):
    listed = [
        {"name": "find", "inputSchema": BY_ID_OR_NAME},
        {"name": "big", "inputSchema": {"properties": {"n": NUMBER | {"minimum": -(2**63) - 192}}}},
        {"name": "list.items", "inputSchema": {"properties": {"$top": NUMBER}}, "annotations": 5},
        {"name": "bare", "outputSchema": {"type": "object", "required": ["never"]}},
        {"name": "scalar", "inputSchema": TEXT},
        None,
    ]
    config = raw_mcp_server.config("odd", listed)
    config += raw_mcp_server.config("1many", [{"name": f"z{n:03}"} for n in range(150)])
    config += '[permissions]\ndeny = ["1many__where"]\n'
    async with new_cluster(config=config).client() as client:
        chat = await Chat.create(client, model, directory)
        blocks = [{"type": "text", "text": "Known."}, {"type": "video", "uri": "clip://1"}]
        renamed, bare, padded, denied, given = await chat.call(
            Call("odd__list_items", _top=3),
            Call("odd__bare"),
            Call("_1many__z000"),
            Call("_1many__where"),
            Call("odd__give", content=blocks),
        )
        scalar, surplus = (await chat.events("turn_started"))[0].omissions
    assert json.loads(renamed) == {"name": "list.items", "arguments": {"$top": 3}}
    assert (json.loads(bare)["name"], json.loads(padded)["name"]) == ("bare", "z000")
    assert denied == f"Error: {notes.FORBIDDEN}"
    assert given == 'Known.\n{"type":"video","uri":"clip://1"}'

    offered = {
        each["function"]["name"]: each["function"] for each in chat.requests[0].body["tools"]
    }
    assert len(offered) == 128
    for name in ("odd__find", "odd__big", "odd__list_items", "odd__bare"):
        assert_portable(offered[name]["parameters"])
    assert scalar.subject == "the tool odd__scalar"
    for name in (f"_1many__z{n:03}" for n in range(150)):
        assert (name in offered) != (name in surplus.subject)
    assert surplus.subject in chat.requests[0].texts("system")[0]
