"""Turns the bytes of a user's file into text, and text back into bytes of the same form."""

from dataclasses import dataclass

from bs4.dammit import EncodingDetector, UnicodeDammit

UTF_8 = "utf-8"
# A byte order mark decides the encoding. Without one, it is the first of these that fits. Any bytes
# fit Latin-1, so a file in some other encoding still comes back from `encode` byte for byte.
LEGACY_ENCODINGS = ("windows-1252", "iso-8859-1")
UNMARKED_ENCODINGS = (UTF_8, *LEGACY_ENCODINGS)
BINARY_SAMPLE_CHARACTERS = 8192


class NotText(ValueError):
    """The message reads well after the file's name."""


@dataclass(frozen=True, slots=True)
class TextFile:
    text: str  # Without the byte order mark, and with the line ends that the file has.
    encoding: str = UTF_8
    bom: bytes = b""

    @property
    def newline(self) -> str:
        """How most of its lines end. A lone CR counts only in a file that has no other line end."""
        if "\n" not in self.text and self.text.count("\r") > 1:
            return "\r"
        return "\r\n" if 2 * self.text.count("\r\n") > self.text.count("\n") else "\n"

    @property
    def is_guessed(self) -> bool:
        """Whether its bytes may as well be Shift JIS, Windows-1251 or any other old encoding."""
        return self.encoding in LEGACY_ENCODINGS

    @property
    def mixes_encodings(self) -> bool:
        """Whether it is not UTF-8 as a whole, and yet parts of it are."""
        if not self.is_guessed:
            return False
        return bool(self.bom) or not self.encode(self.text).decode(errors="ignore").isascii()

    @property
    def lines_text(self) -> str:
        """The text, with each line ending in LF or CRLF."""
        return self.text.replace("\r", "\n") if self.newline == "\r" else self.text

    def encode(self, text: str) -> bytes:
        """`text` as this file would hold it. Raises `UnicodeEncodeError` if it cannot."""
        return self.bom + text.encode(self.encoding)


def decode(data: bytes) -> TextFile:
    """Nothing is lost: `file.encode(file.text)` is `data`. Raises `NotText` for binary data."""
    if not data:
        return TextFile("")
    decoded = UnicodeDammit(data, user_encodings=UNMARKED_ENCODINGS)
    text = decoded.unicode_markup or ""
    check_text(text)
    bom = data[: len(data) - len(decoded.markup)]
    return TextFile(text, decoded.original_encoding or UTF_8, bom)


def encoding_of(start: bytes) -> tuple[str, bytes]:
    """The encoding and the byte order mark of a file that is too large to decode at once."""
    rest, marked = EncodingDetector.strip_byte_order_mark(start)
    whole_lines, _, _ = rest.rpartition(b"\n")  # The last line may end within a character.
    return marked or decode(whole_lines).encoding, start[: len(start) - len(rest)]


def check_text(text: str) -> None:
    """Text may hold a stray NUL. Executables, images and unmarked UTF-16 are full of them."""
    sample = text[:BINARY_SAMPLE_CHARACTERS]
    if sample.count("\0") > max(4, len(sample) // 100):
        raise NotText("is not UTF-8 text: it is binary, or UTF-16 without a byte order mark")


def with_newline(text: str, newline: str) -> str:
    """The text with each LF or CRLF made `newline`."""
    return text.replace("\r\n", "\n").replace("\n", newline)
