"""Keeping a model up to date with its system context, without changing how its requests begin."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from google.protobuf.message import DecodeError

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.history import History
from tenure.core.ids import new_id

# A history full of one directory's paths cannot be put right by a note.
NOT_UPDATABLE = frozenset({"environment"})


@dataclass(frozen=True)
class Unreadable:
    why: str


# By name, in the order in which they are shown. A source with nothing to say is empty.
# One that is absent is left as the model knows it, until the next epoch.
Sources = Mapping[str, str | Unreadable]


def prepare_context(history: History, sources: Sources, latest_seq: int) -> pb.Event | None:
    """The event, if any, that brings the epoch up to date before a turn."""
    readable = {name: text for name, text in sources.items() if isinstance(text, str)}
    unreadable = [text for text in sources.values() if isinstance(text, Unreadable)]
    if history.epoch is None:
        if unreadable:
            raise TenureError(pb.ERROR_REASON_CONTEXT_INITIALIZATION_BLOCKED, unreadable[0].why)
        return _start(readable, latest_seq)

    known = _decode(history.epoch.snapshot)
    changed = {
        name: text for name, text in readable.items() if _digest(text) != known.get(name, b"")
    }
    if not unreadable:
        if history.checkpoint_seq > max(history.epoch.baseline_seq, 0):
            return _start(readable, history.checkpoint_seq)
        if not NOT_UPDATABLE.isdisjoint(changed):
            return _start(readable, latest_seq)
    if not (told := {name: text for name, text in changed.items() if name not in NOT_UPDATABLE}):
        return None
    update = pb.ContextUpdated(
        message_id=new_id("msg"),
        text="\n\n".join(_describe(name, text, name in known) for name, text in told.items()),
        snapshot=_encode(known | {name: _digest(text) for name, text in told.items()}),
    )
    return pb.Event(context_updated=update)


def _start(sources: Mapping[str, str], baseline_seq: int) -> pb.Event:
    epoch = pb.Epoch(
        baseline="\n\n".join(filter(None, sources.values())),
        snapshot=_encode({name: _digest(text) for name, text in sources.items()}),
        baseline_seq=baseline_seq,
    )
    return pb.Event(context_started=pb.ContextStarted(epoch=epoch))


def _describe(name: str, text: str, was_told: bool) -> str:
    if not was_told:
        return text
    if not text:
        return f"What you were told of the {name} no longer holds: there are none now."
    return f"This replaces what you were told of the {name}:\n{text}"


@lru_cache(256)
def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16] if text else b""


def _encode(digests: Mapping[str, bytes]) -> bytes:
    present = {name: digest for name, digest in digests.items() if digest}
    return pb.ContextSnapshot(digests=present).SerializeToString(deterministic=True)


def _decode(snapshot: bytes) -> dict[str, bytes]:
    try:
        return dict(pb.ContextSnapshot.FromString(snapshot).digests)
    except DecodeError:
        message = (
            "the snapshot of the system context cannot be decoded; the next run takes a new one"
        )
        raise TenureError(pb.ERROR_REASON_CONTEXT_SNAPSHOT_UNDECODABLE, message) from None
