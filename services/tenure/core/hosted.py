"""The work of a tool that a provider ran, as text that any model can read."""

import json
from contextlib import suppress
from typing import Any

from tenure import v1 as pb

CHARACTERS = 4000
OPAQUE = ("id", "tool_use_id", "type", "status")


def hosted_text(part: pb.Part, most: int | None = CHARACTERS) -> str:
    details = ""
    with suppress(ValueError, RecursionError):
        readable = json.loads(part.provider_metadata, object_hook=_readable)
        details = json.dumps(readable, ensure_ascii=False)[:most] if readable else ""
    return f"[The provider ran {part.hosted_tool}] {details}".rstrip()


def _readable(fields: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in fields.items() if k not in OPAQUE and not k.startswith("encrypted")}
