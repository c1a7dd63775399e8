"""From the result of an MCP call to the text and the files that the model gets."""

import json
from base64 import b64decode
from collections.abc import Callable, Mapping
from typing import Any

from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.core.text import well_formed
from tenure.runner.tools.base import ToolError

Attach = Callable[[str, bytes], None]  # Takes a file's name and its bytes.


def output_of(result: Mapping[str, Any], attach: Attach) -> str:
    """Nothing is dropped in silence: what cannot be shown is named, with the reason."""
    blocks = result.get("content") or []
    shown = (_show(block, attach) for block in (blocks if isinstance(blocks, list) else [blocks]))
    texts = [text for text in shown if text]
    structured = result.get("structuredContent")
    if structured is not None and not _is_repeated(structured, texts):
        texts.append(_json(structured))
    output = "\n".join(texts)
    if len(output) > limits.STORED_OUTPUT_BYTES:
        output = output[: limits.STORED_OUTPUT_BYTES] + "\n[The rest is over the limit of 32 MiB.]"
    if result.get("isError"):
        raise ToolError("The tool reported an error.", well_formed(output))
    return well_formed(output)


def _show(block: object, attach: Attach) -> str:
    match block:
        case {"type": "text", "text": str(text)} | str(text):
            return text
        case {"type": "resource", "resource": {"text": str(text), **about}}:
            return f"[Resource {about.get('uri', '')}]\n{text}"
        case {"type": "resource", "resource": {"blob": str(encoded), **about}}:
            return _attach(encoded, about, attach)
        case {"type": "image" | "audio", "data": str(encoded), **about}:
            return _attach(encoded, about, attach)
    return _json(block)  # A link to a resource, or a kind of block that is newer than this code.


def _attach(encoded: str, about: Mapping[object, object], attach: Attach) -> str:
    name = well_formed(str(about.get("uri", "")))
    try:
        attach(name, b64decode(encoded.rpartition(",")[2]))  # Some servers send a `data:` URL.
    except (TenureError, ValueError) as error:
        return f"[A file of type {about.get('mimeType', 'unknown')} is not shown: {error}]"
    return ""


def _is_repeated(structured: object, texts: list[str]) -> bool:
    """Servers are asked to give a structured result as text too. Many give only a summary."""
    forms = [structured]
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        forms.append(structured["result"])  # How the Python SDK wraps what is not an object.
    values = list(map(_parsed, texts))
    return bool(texts) and any(
        form in (texts, values) or form in texts or form in values for form in forms
    )


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
