"""Saying what was left out of a session's requests, to its model and to its user."""

from collections.abc import Iterable, Sequence

from tenure import v1 as pb
from tenure.core.text import one_line, well_formed

# These keep the event that records them small, however many skills or tools are broken.
MAX_LISTED = 32
SUBJECT_CHARACTERS = 8000
REASON_CHARACTERS = 500


def omission(subject: str, reason: str) -> pb.Omission:
    return pb.Omission(
        subject=well_formed(one_line(subject, SUBJECT_CHARACTERS)),
        reason=well_formed(one_line(reason, REASON_CHARACTERS)),
    )


def omitted_tools(reasons: Iterable[tuple[str, str]]) -> list[pb.Omission]:
    """From pairs of a tool's name and why it is left out. Tools with one reason share an entry."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons:
        names.setdefault(reason, []).append(name)
    return [
        omission(f"the {len(some)} tools {', '.join(some)}", reason)
        if len(some) > 1
        else omission(f"the tool {some[0]}", reason)
        for reason, some in names.items()
    ]


def bounded(omissions: Sequence[pb.Omission]) -> list[pb.Omission]:
    listed, rest = omissions[:MAX_LISTED], omissions[MAX_LISTED:]
    if not rest:
        return list(listed)
    subjects = ", ".join(each.subject for each in rest)
    return [*listed, omission(f"{len(rest)} more ({subjects})", "there are too many to explain")]
