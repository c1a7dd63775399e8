"""Turning a user's file into text and back."""

import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenure.core.encoding import NotText, decode

TEXT = "café costs €5\r\n“twice”\r\n"
FORMS = [
    (b"", "utf-8"),
    (b"", "windows-1252"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16le"),
    (codecs.BOM_UTF16_BE, "utf-16be"),
    (codecs.BOM_UTF32_LE, "utf-32le"),
]


@pytest.mark.parametrize(("bom", "encoding"), FORMS)
def test_a_file_is_read_as_it_was_saved(bom, encoding):
    file = decode(bom + TEXT.encode(encoding))
    assert (file.text, file.encoding, file.newline) == (TEXT, encoding, "\r\n")
    assert file.encode("naïve") == bom + "naïve".encode(encoding)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([bom for bom, _ in FORMS]), st.binary(max_size=4))
def test_any_bytes_come_back_unchanged(bom, rest):
    file = decode(bom + rest)
    assert file.encode(file.text) == bom + rest


@pytest.mark.parametrize("data", [b"\x7fELF" + bytes(60), TEXT.encode("utf-16le")])
def test_what_is_not_text_is_refused(data):
    with pytest.raises(NotText, match="binary"):
        decode(data)
