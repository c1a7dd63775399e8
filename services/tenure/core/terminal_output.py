"""A command's output as a terminal would have left it: without colours or overwritten progress."""

import io
import re
from collections import deque

# The cursor can go up this far. As on a terminal, the lines above are final.
SCREEN_ROWS = 200
# The cursor can go this far past the end of a line.
MAX_GAP = 200

# Codes that leave no text: colours, titles and links, character sets, modes, and the bell.
_INVISIBLE = re.compile(
    r"\x1b\[[0-?]*+[ -/]*+(?![A-GJK])[@-~]"
    r"|\x1b[\]P^_][^\x07\x1b\n]*+(?:\x07|\x1b\\)"
    r"|\x1b[ -/]*+(?![\[78])[0-~]|\x1b[ -/]++[78]"
    r"|[\x07\x0e\x0f]"
)
# How a program erases a line on a terminal that takes no codes.
_WIPE = re.compile(r"\r ++(?=\r)")
_MOVE = re.compile(r"[\r\x08]|\x1b[78]|\x1b\[([0-?]*+)[ -/]*+([A-GJK])")


def render(output: str) -> str:
    """Time and size grow no faster than the output does."""
    if not any(control in output for control in "\x1b\r\x08\x07\x0e\x0f"):
        return output
    output = _INVISIBLE.sub("", output).replace("\r\n", "\n")
    output = _WIPE.sub("\r\x1b[K", output)
    screen, position = _Screen(blanks=len(output) + 1000 * MAX_GAP), 0
    for move in _MOVE.finditer(output):
        screen.write(output[position : move.start()])
        number = (move[1] or "").partition(";")[0][:9]
        screen.move(move[2] or move[0], int(number) if number.isdigit() else 0)
        position = move.end()
    screen.write(output[position:])
    return screen.text()


class _Screen:
    """Lines of any width. Each is a `StringIO`, which overwrites a part without copying it all."""

    def __init__(self, blanks: int) -> None:
        self._final: list[str] = []
        self._rows = deque([io.StringIO()])
        self._row = self._column = 0
        self._saved = 0, 0  # A line, counted from the first of all, and a column.
        self._blanks_left = blanks  # A short code can ask for many spaces.

    def text(self) -> str:
        while len(self._rows) > self._row + 1 and not self._rows[-1].getvalue():
            self._rows.pop()
        return "\n".join([*self._final, *(row.getvalue() for row in self._rows)])

    def write(self, text: str) -> None:
        first, *lines = text.split("\n")
        self._overwrite(first)
        for number, line in enumerate(lines):
            if self._row == len(self._rows) - 1 and len(lines) - number > SCREEN_ROWS:
                self._scroll_through(lines[number:])
                return
            if self._row == len(self._rows) - 1:
                self._add_row()
            self._row, self._column = self._row + 1, 0
            self._overwrite(line)

    def move(self, code: str, number: int) -> None:
        """`code` is a control character, or the last letter of an escape sequence."""
        count = number or 1
        match code:
            case "\r":
                self._column = 0
            case "\x08" | "D":
                self._column = max(self._column - count, 0)
            case "C":
                self._column += count
            case "G":
                self._column = count - 1
            case "A" | "F":
                self._go_to(self._row - count, self._column if code == "A" else 0)
            case "B" | "E":
                self._go_to(self._row + count, self._column if code == "B" else 0)
            case "K":
                self._erase_in_line(number)
            case "J" if number == 0:  # To clear the whole screen leaves its text in the scrollback.
                self._erase_in_line(0)
                while len(self._rows) > self._row + 1:
                    self._rows.pop()
            case "\x1b7":
                self._saved = len(self._final) + self._row, self._column
            case "\x1b8":
                self._go_to(self._saved[0] - len(self._final), self._saved[1])

    def _go_to(self, row: int, column: int) -> None:
        self._row, self._column = min(max(row, 0), len(self._rows) - 1), column

    def _overwrite(self, text: str) -> None:
        if text:
            row = self._rows[self._row]
            gap = self._column - row.seek(0, io.SEEK_END)
            if gap > 0:
                row.write(self._blanks(min(gap, MAX_GAP)))
            else:
                row.seek(self._column)
            row.write(text)
            self._column = row.tell()

    def _erase_in_line(self, mode: int) -> None:
        """0: from the cursor on. 1: up to the cursor. 2: all."""
        row = self._rows[self._row]
        if mode == 1 and self._column + 1 < row.seek(0, io.SEEK_END):
            row.seek(0)
            row.write(self._blanks(self._column + 1))
        else:
            row.truncate(self._column if mode == 0 else 0)

    def _blanks(self, count: int) -> str:
        count = min(count, self._blanks_left)
        self._blanks_left -= count
        return " " * count

    def _add_row(self) -> None:
        self._rows.append(io.StringIO())
        if len(self._rows) > SCREEN_ROWS:
            self._final.append(self._rows.popleft().getvalue())
            self._row -= 1

    def _scroll_through(self, lines: list[str]) -> None:
        """Add more lines than the screen holds, most of which need never become rows."""
        self._final += [*(row.getvalue() for row in self._rows), *lines[:-SCREEN_ROWS]]
        self._rows = deque(map(io.StringIO, lines[-SCREEN_ROWS:]))
        self._row, self._column = SCREEN_ROWS - 1, len(lines[-1])
