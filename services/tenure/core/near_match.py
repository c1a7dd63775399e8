"""Finds the part of a file that a model probably meant, when its `old` is not quite there.

Comparing `old` with every place would take too long in a large file. So its rarest fragments are
looked up, and only the places where they occur are compared.
"""

import itertools
import re
import unicodedata
from difflib import SequenceMatcher
from typing import NamedTuple

from tenure.core.edits import occurrences
from tenure.core.encoding import with_newline

# Whole words are the rarest, and any four characters of a word survive a typing error in it.
FRAGMENT_KINDS = (re.compile(r"(\S+)"), re.compile(r"(?=(\S{4}))"))
FRAGMENTS_PER_KIND = 24
PLACES_COMPARED = 60
PLACES_PER_FRAGMENT = 20
COMPARED_CHARACTERS = 600
MIN_LIKENESS = 0.5
MARGIN_CHARACTERS = 200  # How much more than `old` is shown of a very long line.
SHOWN_CHARACTERS = 4000


class Place(NamedTuple):
    start: int
    end: int


def describe_near_match(text: str, old: str) -> str:
    """The nearest text and how it differs, for the model. Empty if nothing is near."""
    text, old = with_newline(text, "\n"), with_newline(old, "\n").strip("\n")
    places = _places(text, old)
    likeness = {place: _likeness(old, text[place.start : place.end]) for place in places}
    best = max(likeness, key=likeness.__getitem__, default=None)
    if best is None or likeness[best] < MIN_LIKENESS:
        return ""
    near, line = text[best.start : best.end], text.count("\n", 0, best.start) + 1
    shown = near if len(near) <= SHOWN_CHARACTERS else f"{near[:SHOWN_CHARACTERS]}…"
    return f"The nearest text begins at line {line}:\n{shown}\n\n{_difference(old, near, line)}"


def _places(text: str, old: str) -> list[Place]:
    """Where `old` would lie, if one of its rarest fragments is where it belongs."""
    # Lowering this one letter would make it two, and shift every position after it.
    lowered, wanted = (each.replace("İ", "i").lower() for each in (text, old))
    fragments: dict[str, int] = {}
    for kind in FRAGMENT_KINDS:
        found = {match[1]: match.start() for match in kind.finditer(wanted, 0, SHOWN_CHARACTERS)}
        fragments.update(list(found.items())[:: len(found) // FRAGMENTS_PER_KIND + 1])
    hits = (
        (position, fragments[fragment])
        for fragment in sorted(fragments, key=lowered.count)
        for position in itertools.islice(occurrences(fragment, lowered, 1), PLACES_PER_FRAGMENT)
    )
    places: dict[Place, None] = {}
    for position, offset in hits:
        places[_lines_around(text, position, old[:offset], old[offset:])] = None
        if len(places) == PLACES_COMPARED:
            break
    return list(places)


def _lines_around(text: str, position: int, before: str, after: str) -> Place:
    """As many lines on each side of the position as `old` has on each side of its fragment."""
    earliest = max(0, position - 2 * len(before) - MARGIN_CHARACTERS)
    latest = position + 2 * len(after) + MARGIN_CHARACTERS
    lines_before = text[earliest:position].split("\n")[-1 - before.count("\n") :]
    lines_after = text[position:latest].split("\n")[: 1 + after.count("\n")]
    return Place(position - len("\n".join(lines_before)), position + len("\n".join(lines_after)))


def _likeness(old: str, near: str) -> float:
    """The share of `old` that is in `near`. Of two that hold as much, the shorter wins."""
    wanted, found = _essence(old)[:COMPARED_CHARACTERS], _essence(near)[: 2 * COMPARED_CHARACTERS]
    blocks = SequenceMatcher(None, wanted, found, autojunk=False).get_matching_blocks()
    shared = sum(block.size for block in blocks if block.size > 1)
    return shared / (len(wanted) + len(found) / 100 + 0.01)


def _essence(text: str) -> str:
    """Without what models most often get wrong: white space, case and the form of accents."""
    return "".join(unicodedata.normalize("NFKD", text[:SHOWN_CHARACTERS]).casefold().split())


def _difference(old: str, near: str, first_line: int) -> str:
    """With escapes, because the difference is often one that cannot be seen."""
    wanted_lines = old.split("\n")
    for index, (wanted, found) in enumerate(zip(wanted_lines, near.split("\n"), strict=False)):
        # `old` may begin and end within a line.
        before = found if index else found[max(0, found.rfind(wanted)) :]
        if before != wanted and not (index == len(wanted_lines) - 1 and before.startswith(wanted)):
            width = 2 * MARGIN_CHARACTERS
            return (
                f"The first difference is in line {first_line + index}.\n"
                f"The file has: {found[:width]!a}\n`old` has:    {wanted[:width]!a}"
            )
    return "The difference is in the line breaks or lines at the start or the end of `old`."
