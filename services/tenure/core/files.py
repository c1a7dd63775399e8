"""Content that is stored beside the log: naming it, finding it in events, and weighing files."""

import hashlib
import re
from collections.abc import Iterator

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError

TEXT = "text/plain"
PDF = "application/pdf"
# The media that providers take, by how their bytes begin.
MEDIA = {
    "image/png": re.compile(rb"\x89PNG\r\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    PDF: re.compile(rb"%PDF-\d"),
}
NAME_WIDTH = 256

# Guesses, which the provider's next count replaces.
IMAGE_TOKENS = 1600
PDF_BYTES_PER_TOKEN = 50
TEXT_BYTES_PER_TOKEN = 3


def content_of(data: bytes) -> pb.Content:
    return pb.Content(hash=hashlib.sha256(data).hexdigest(), size_bytes=len(data))


def media_type(start: bytes) -> str | None:
    return next((kind for kind, magic in MEDIA.items() if magic.match(start)), None)


def file_of(name: str, data: bytes, uri: str = "") -> pb.File:
    name, kind = " ".join(name[:NAME_WIDTH].split()), media_type(data)
    if kind is None and (problem := _not_text(data)):
        message = f"{name or uri or 'an attachment'} {problem}"
        raise TenureError(pb.ERROR_REASON_ATTACHMENT_REFUSED, message)
    return pb.File(name=name, mime_type=kind or TEXT, content=content_of(data), uri=uri)


def _not_text(data: bytes) -> str:
    try:
        data.decode()
    except UnicodeDecodeError:
        return "is not a PNG, JPEG, GIF or WebP image, a PDF or UTF-8 text"
    return "is over the limit of 1 MiB for text" if len(data) > limits.ATTACHED_TEXT_BYTES else ""


def stored_by(event: pb.Event) -> Iterator[str]:
    """The hashes of the content that an event refers to."""
    match event.WhichOneof("body"):
        case "turn_started":
            yield event.turn_started.setup_hash.hex()
        case "input_admitted":
            yield from (file.content.hash for file in event.input_admitted.input.files)
        case "approval_requested" if event.approval_requested.approval.HasField("diff"):
            yield event.approval_requested.approval.diff.hash
        case "tool_ended":
            ended = event.tool_ended
            yield from (file.content.hash for file in ended.result.files)
            yield from (each.before.hash for each in ended.changes if each.HasField("before"))
            if ended.result.HasField("full_output"):
                yield ended.result.full_output.hash


def files_in(message: pb.Message) -> Iterator[pb.File]:
    if message.HasField("assistant"):
        for part in message.assistant.parts:
            yield from part.tool.result.files
    else:
        yield from message.user.files or message.compaction.files


def file_label(file: pb.File) -> str:
    name = file.name or file.uri
    return f"[Attached {file.mime_type}: {name}]" if name else f"[Attached {file.mime_type}]"


def file_tokens(file: pb.File) -> int:
    if file.mime_type == TEXT:
        return file.content.size_bytes // TEXT_BYTES_PER_TOKEN
    if file.mime_type == PDF:
        return max(IMAGE_TOKENS, file.content.size_bytes // PDF_BYTES_PER_TOKEN)
    return IMAGE_TOKENS
