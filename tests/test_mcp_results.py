"""What the model gets of an MCP result."""

import json
from base64 import b64encode
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tenure import v1 as pb
from tenure.hosting.config import McpConfig
from tenure.runner.tools import mcp_client
from tenure.runner.tools.base import Effects, ToolError
from tenure.runner.tools.mcp_results import output_of
from tests.support import raw_mcp_server
from tests.support.chat import PDF, PNG


def text(words):
    return {"type": "text", "text": words}


def shown(*blocks, **fields):
    effects = Effects(pb.ToolEnded(), tracks_files=False)
    return output_of({"content": list(blocks), **fields}, effects.attach), effects.contents


@pytest.mark.parametrize(
    ("texts", "structured", "output"),
    [
        (["Found 1."], {"ids": [2**70]}, f'Found 1.\n{{"ids":[{2**70}]}}'),
        ([], {"result": []}, '{"result":[]}'),
        (['{ "a": 1 }'], {"a": 1}, '{ "a": 1 }'),
        (["3"], {"result": 3}, "3"),
        (["3"], {"result": "3"}, "3"),
        (["a", "b"], {"result": ["a", "b"]}, "a\nb"),
    ],
)
def test_structured_content_is_shown_unless_the_text_repeats_it(texts, structured, output):
    assert shown(*map(text, texts), structuredContent=structured) == (output, [])


def test_links_and_resources_keep_their_addresses():
    link = {"type": "resource_link", "uri": "db://7", "name": "row", "description": "The match"}
    output, files = shown(
        link,
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "Inside."}},
        {"type": "resource", "resource": {"uri": "file:///b.pdf", "blob": b64encode(PDF).decode()}},
        {"type": "image", "data": f"data:image/png;base64,{b64encode(PNG).decode()}"},
    )
    assert all(value in output for value in link.values())
    assert output.endswith("[Resource file:///a.txt]\nInside.")
    assert files == [PDF, PNG]


def test_a_file_that_no_model_takes_is_named_with_the_reason():
    output, files = shown({"type": "audio", "mimeType": "audio/wav", "data": "//8="})
    assert ("audio/wav is not shown" in output, "is not a PNG" in output, files) == (True, True, [])


def test_an_error_keeps_all_its_output():
    with pytest.raises(ToolError) as raised:
        shown(text("No."), structuredContent={"code": 7}, isError=True)
    assert raised.value.output == 'No.\n{"code":7}'


async def test_a_large_image_fits_in_one_server_sent_event():
    async def as_event(request):
        if request.method != "POST" or "id" not in (
            asked := json.loads(await request.content.read())
        ):
            return web.Response(status=202 if request.method == "POST" else 405)
        answer = json.dumps({"jsonrpc": "2.0", **raw_mcp_server.reply(asked)})
        return web.Response(text=f"data: {answer}\n\n", content_type="text/event-stream")

    image = PNG.ljust(900_000)
    block = {"type": "image", "mimeType": "image/png", "data": b64encode(image).decode()}
    async with RawTestServer(as_event) as server, AsyncExitStack() as stack:
        config = McpConfig(url=str(server.make_url("/mcp")))
        client = await mcp_client.connect(config, None, stack)
        result = await mcp_client.call_tool(client, "give", {"content": [block]})
    assert shown(**result) == ("", [image])
