"""What a change to a file looks like to the person who is asked to approve it."""

import difflib
from collections.abc import Iterator, Sequence

CONTEXT_LINES = 3
# How many pairs of lines the search for matches may look at: a few seconds' worth.
SEARCH_STEPS = 5_000_000


def unified_diff(path: str, before: str | None, after: str) -> str:
    """`before` is None for a new file. Lines keep their carriage returns."""
    header = f"--- {'/dev/null' if before is None else _quoted(path)}\n+++ {_quoted(path)}\n"
    old, new = _lines(before or ""), _lines(after)
    hunks = _Matcher(old, new).get_grouped_opcodes(CONTEXT_LINES)
    return header + "".join(line for hunk in hunks for line in _hunk(hunk, old, new))


def replacement(path: str, what: str, old: str, new: str) -> str:
    """A change in the model's own words, for a file whose text cannot be shown."""
    lines = [*_marked("-", _lines(old)), *_marked("+", _lines(new))]
    return f"--- {_quoted(path)}\n+++ {_quoted(path)}\n@@ {what} @@\n{''.join(lines)}"


class _Matcher(difflib.SequenceMatcher[str]):
    """difflib can take cubic time. This gives up when its steps are spent, so that what is left
    shows as removed and added again: a longer diff, and still a true one."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        self._old, self._new, self._steps_left = old, new, SEARCH_STEPS

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        assert ahi is not None and bhi is not None
        # What both parts begin or end with needs no search, and that is all of a single edit.
        if size := self._equal_run(range(alo, ahi), range(blo, bhi)):
            return difflib.Match(alo, blo, size)
        if size := self._equal_run(range(alo, ahi)[::-1], range(blo, bhi)[::-1]):
            return difflib.Match(ahi - size, bhi - size, size)
        if self._steps_left > 0:
            places = vars(self)["b2j"]  # Where each line is in the new text.
            self._steps_left -= sum(1 + len(places.get(line, ())) for line in self._old[alo:ahi])
        if self._steps_left <= 0:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)

    def _equal_run(self, old: range, new: range) -> int:
        pairs = enumerate(zip(old, new, strict=False))
        different = (count for count, (i, j) in pairs if self._old[i] != self._new[j])
        return next(different, min(len(old), len(new)))


def _hunk(
    steps: Sequence[tuple[str, int, int, int, int]], old: list[str], new: list[str]
) -> Iterator[str]:
    first, last = steps[0], steps[-1]
    yield f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@\n"
    for kind, old_start, old_end, new_start, new_end in steps:
        if kind == "equal":
            yield from _marked(" ", old[old_start:old_end])
        else:
            yield from _marked("-", old[old_start:old_end])
            yield from _marked("+", new[new_start:new_end])


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _marked(sign: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield sign + line if line.endswith("\n") else f"{sign}{line}\n\\ No newline at end\n"


def _lines(text: str) -> list[str]:
    """Unlike `splitlines`, only a line feed ends a line."""
    *whole, rest = text.split("\n")
    return [f"{line}\n" for line in whole] + ([rest] if rest else [])


def _quoted(path: str) -> str:
    return path if path.isprintable() else ascii(path)
