"""Reads a user's text file of any size, a block at a time."""

import io
from collections.abc import Iterator
from typing import BinaryIO

from tenure.core import limits
from tenure.core.encoding import check_text, decode, encoding_of

BLOCK = 4 * limits.MIB


class TextBlocks:
    """Raises `NotText`, at once or when it comes to the binary part of a file."""

    def __init__(self, file: BinaryIO) -> None:
        # Whether a large file had bytes that do not fit the encoding which it began in.
        self.lossy = False
        start = file.read(BLOCK)
        if len(start) < BLOCK:
            whole = decode(start)
            self.encoding, self.bom = whole.encoding, whole.bom
            self._blocks = iter([whole.text] if whole.text else [])
        else:
            self.encoding, self.bom = encoding_of(start)
            file.seek(len(self.bom))
            self._blocks = self._stream(io.TextIOWrapper(file, self.encoding, "replace", "\n"))

    def __iter__(self) -> Iterator[str]:
        """Each block ends with a line, unless that line is longer than a block."""
        return self._blocks

    def _stream(self, text: io.TextIOWrapper) -> Iterator[str]:
        while block := text.read(BLOCK // 4) + text.readline(BLOCK):
            check_text(block)
            self.lossy |= "\ufffd" in block
            yield block
