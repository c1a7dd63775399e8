"""What the model gets of an MCP result."""

from base64 import b64encode

import pytest

from tenure import v1 as pb
from tenure.runner.tools.base import Effects, ToolError
from tenure.runner.tools.mcp_results import output_of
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
