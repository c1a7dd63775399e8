"""Files, as a caller names them."""

import os
from collections.abc import Iterable
from pathlib import Path

from tenure import v1 as pb
from tenure.core import limits

Attachable = str | os.PathLike[str] | pb.Attachment


def attachments_of(files: Iterable[Attachable]) -> list[pb.Attachment]:
    """A path is read here. An `http` or `https` URL is fetched by the runner."""
    attachments = [each if isinstance(each, pb.Attachment) else _named(each) for each in files]
    limits.check_attachments([len(attachment.data) for attachment in attachments])
    return attachments


def _named(name: str | os.PathLike[str]) -> pb.Attachment:
    if isinstance(name, str) and name.startswith(("http://", "https://")):
        return pb.Attachment(uri=name)
    with Path(name).open("rb") as file:
        shown = os.fsencode(Path(name).name).decode(errors="replace")
        return pb.Attachment(name=shown, data=file.read(limits.ATTACHED_BYTES + 1))
