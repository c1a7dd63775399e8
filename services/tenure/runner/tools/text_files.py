"""Reads a user's text file of any size, a block at a time."""

import io
from collections.abc import Iterator
from typing import BinaryIO

from tenure.core import limits
from tenure.core.encoding import TextFile, check_text, decode, encoding_of

BLOCK = 4 * limits.MIB


class TextBlocks:
    """Raises `NotText`, at once or when it comes to the binary part of a file."""

    start: TextFile  # Enough of the file to show how it is saved.

    def __init__(self, file: BinaryIO) -> None:
        # Whether a large file had bytes that do not fit the encoding which it began in.
        self.lossy = False
        start = file.read(BLOCK)
        if len(start) < BLOCK:
            self.start = decode(start)
            self._blocks = iter([self.start.lines_text])
        else:
            encoding, bom = encoding_of(start)
            self.start = TextFile(start[len(bom) :].decode(encoding, "ignore"), encoding, bom)
            check_text(self.start.text)
            file.seek(len(bom))
            newline = None if self.start.newline == "\r" else "\n"  # None makes each CR an LF.
            self._blocks = self._stream(io.TextIOWrapper(file, encoding, "replace", newline))

    def __iter__(self) -> Iterator[str]:
        """Each block ends with a line, unless that line is longer than a block."""
        return self._blocks

    def _stream(self, text: io.TextIOWrapper) -> Iterator[str]:
        while block := text.read(BLOCK // 4) + text.readline(BLOCK):
            check_text(block)
            self.lossy |= "\ufffd" in block
            yield block
