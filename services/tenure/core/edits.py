"""The bytes that `edit` and `write` leave in a file."""

import io
import itertools
import re
from bisect import bisect_left
from collections.abc import Iterator

from tenure.core import limits
from tenure.core.encoding import TextFile, with_newline

EDITED_BYTES = 32 * limits.MIB
LISTED_LINES = 10
BOM = "\ufeff"
WORD = re.compile(r"[\w\x80-\U0010ffff]+")
NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


class EditRefused(ValueError):
    """The message says why, for the model."""


class NoMatch(EditRefused):
    """The text to replace is not in the file."""


def rewritten(file: TextFile, content: str) -> bytes | None:
    """The content with the file's encoding, mark and line ends. None if its encoding won't do."""
    content = in_style_of(file, content)
    if file.is_guessed:
        words = _non_ascii_words(content)
        added = words - _non_ascii_words(file.text)
        if added and added != words:  # Neither encoding is sure to be right for both kinds.
            raise _only_a_guess(file, min(added))
        if added or file.bom:
            return None
    try:
        return file.encode(content)
    except UnicodeEncodeError:
        return None


def in_style_of(file: TextFile, content: str) -> str:
    """Models write line feeds, whatever the file has."""
    content = content.removeprefix(BOM) if file.bom else content
    return content if file.newline == "\n" else with_newline(content, file.newline)


def edited(file: TextFile, old: str, new: str, *, every: bool) -> tuple[bytes, int]:
    """The file with `old` replaced, and how many times it was. LF and CRLF match each other."""
    text, plain_old, plain_new = file.text, with_newline(old, "\n"), with_newline(new, "\n")
    # An edit that is about line ends, or that cuts one in half, means them as they are written.
    literal = plain_old == plain_new or plain_old.endswith("\r")
    if not literal:
        text, old, new = with_newline(file.lines_text, "\n"), plain_old, plain_new

    if (first := text.find(old)) < 0:
        raise NoMatch("`old` does not occur")
    count = text.count(old)
    if not every and text.find(old, first + 1) >= 0:  # Unlike `count`, this sees overlaps.
        raise EditRefused(
            f"`old` occurs {max(count, 2)} times, at lines {_lines_of(old, text)}; "
            "give more of it, or `all`"
        )
    if len(text) + count * (len(new) - len(old)) > 2 * EDITED_BYTES:
        raise EditRefused("the edit would make it larger than 64 MiB")
    _check_encodable(file, old, new)

    if file.newline == "\r" and not literal:
        return file.encode(text.replace(old, new).replace("\n", "\r")), count
    if len(text) == len(file.text):
        return file.encode(text.replace(old, new)), count
    return file.encode(_replace_among_crlf(file, text, old, new)), count


def _check_encodable(file: TextFile, old: str, new: str) -> None:
    try:
        file.encode(new)
    except UnicodeEncodeError as error:
        raise EditRefused(
            f"it is in {file.encoding}, which has no {new[error.start]!r}; "
            "use an escape, or convert the file to UTF-8 first"
        ) from None
    added = "".join(set(new) - set(old))
    if not added.isascii() and file.mixes_encodings:
        raise EditRefused("its encoding is mixed or unknown, so only ASCII can be added to it")
    if not file.is_guessed:
        return
    # In Shift JIS, GBK and Big5, the second byte of a character can look like one of these.
    may_cut = "@" <= old[0] <= "~" and new[:1] != old[0]
    if may_cut and re.search(rf"(?<=[^\x00-\x7f]){re.escape(old.splitlines()[0])}", file.text):
        raise EditRefused(
            f"{file.encoding} is only a guess at its encoding, so `old` may begin in the middle of "
            "a character; begin it earlier"
        )
    if not new.isascii():
        # What is copied from the file goes back as the same bytes, whatever they stand for.
        kept = set(NOT_ASCII.findall(old))
        for word in sorted(_non_ascii_words(new) - _non_ascii_words(file.text)):
            if not kept.issuperset(NOT_ASCII.findall(word)):
                raise _only_a_guess(file, word)


def _non_ascii_words(text: str) -> set[str]:
    return {word[0] for word in WORD.finditer(text) if not word[0].isascii()}


def _only_a_guess(file: TextFile, word: str) -> EditRefused:
    return EditRefused(
        f"it is not UTF-8, and {file.encoding} is only a guess at its encoding, so {word[:40]!r} "
        "might be saved as other characters; use an escape, or convert the file to UTF-8 first"
    )


def _replace_among_crlf(file: TextFile, plain: str, old: str, new: str) -> str:
    """`plain` is the file's text with LF for CRLF. Added lines end like the line that they join."""
    crlfs = [match.start() - n for n, match in enumerate(re.finditer("\r\n", file.text))]

    def in_file(position: int) -> int:
        return position + bisect_left(crlfs, position)

    # What `old` and `new` share at either end stays untouched, along with its line ends.
    head = _shared_start(old, new)
    tail = _shared_start(old[head:][::-1], new[head:][::-1])
    middle = new[head : len(new) - tail]
    result, copied, line_end, newline = io.StringIO(newline=""), 0, -1, file.newline
    for position in occurrences(old, plain, step=len(old)):
        start, end = in_file(position + head), in_file(position + len(old) - tail)
        if line_end < start:
            if (line_end := file.text.find("\n", start)) < 0:
                line_end = len(file.text)  # The last line has no end to go by.
            else:
                newline = "\r\n" if file.text.endswith("\r", 0, line_end) else "\n"
        result.write(file.text[copied:start] + middle.replace("\n", newline))
        copied = end
    return result.getvalue() + file.text[copied:]


def _shared_start(one: str, other: str) -> int:
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def occurrences(old: str, text: str, step: int) -> Iterator[int]:
    position = -step
    while (position := text.find(old, position + step)) >= 0:
        yield position


def _lines_of(old: str, text: str) -> str:
    positions = list(itertools.islice(occurrences(old, text, step=1), LISTED_LINES + 1))
    lines = [str(text.count("\n", 0, position) + 1) for position in positions[:LISTED_LINES]]
    return ", ".join(lines) + ", …" * (len(positions) > LISTED_LINES)
