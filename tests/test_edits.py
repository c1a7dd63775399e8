"""What an edit leaves in a file, and what it says when `old` is not quite there."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tenure.core.edits import EditRefused, edited, rewritten
from tenure.core.encoding import decode
from tenure.core.near_match import describe_near_match


def edit(data, old, new, every=False):
    return edited(decode(data), old, new, every=every)[0]


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nb\nC\nd", b"a\r\nb\nC\r\nd\n"),
        (b"x\r\nx\n", "x", "x\ny", b"x\r\ny\r\nx\ny\n"),
        (b"a\r\nb\r\n", "b\n", "b\nc\n", b"a\r\nb\r\nc\r\n"),
        (b"a\r\nb\r\n", "\r\n", "\n", b"a\nb\n"),
        (b"a\r\nb\r\n", "a\r", "c\r", b"c\r\nb\r\n"),
        (b"a\nb\n", "a\r\nb", "c\r\nd", b"c\nd\n"),
        (b"a\rb\r", "a\nb", "a\nc\nd", b"a\rc\rd\r"),
        ("# 日本語\nx\n".encode("shift_jis"), "x", "y", "# 日本語\ny\n".encode("shift_jis")),
    ],
)
def test_only_what_was_asked_for_changes(before, old, new, after):
    assert edit(before, old, new, every=True) == after


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", "b", "\n", "\r\n"])), st.text("ab\n", min_size=1, max_size=3))
def test_an_edit_does_to_mixed_line_ends_what_it_does_to_plain_ones(pieces, old):
    text = "".join(pieces)
    assume(old in (plain := text.replace("\r\n", "\n")))
    after = edit(text.encode(), old, f"{old}é\n", every=True).decode()
    assert after.replace("\r\n", "\n") == plain.replace(old, f"{old}é\n")
    assert after.replace("é\r\n", "").replace("é\n", "") == text


@pytest.mark.parametrize(
    ("before", "old", "new", "why"),
    [
        (b"caf\xe9 x", "x", "→", "windows-1252, which has no '→'"),
        (b"caf\xe9 caf\xc3\xa9 x", "x", "ü", "mixed"),
        (b"\xef\xbb\xbfcaf\xe9 x", "x", "ü", "mixed"),
        ("# 日本語\nx".encode("shift_jis"), "x", "25°C", "only a guess"),
        ("# ｰ\nx".encode("shift_jis"), "x", "25°C", "only a guess"),
        ("# 表示".encode("shift_jis"), "\\", "/", "middle of a character"),
        ("# для\nx".encode("cp1251"), "x", "señor", "only a guess"),
        (b"x\ny\nx\n", "x", "z", "2 times, at lines 1, 3;"),
        (b"}\n}\n}\n", "}\n}", "z", "2 times, at lines 1, 2;"),
    ],
)
def test_an_edit_that_could_do_harm_is_refused(before, old, new, why):
    with pytest.raises(EditRefused, match=why):
        edit(before, old, new)


def test_under_a_guessed_encoding_only_the_files_own_text_is_saved_in_it():
    data = "# 日本語\nx\n".encode("shift_jis")
    file = decode(data)
    comment = file.text.partition("\n")[0]
    assert edit(data, "x", comment).decode("shift_jis") == "# 日本語\n# 日本語\n"
    assert rewritten(file, f"{comment}\ny\n").decode("shift_jis") == "# 日本語\ny\n"
    assert rewritten(file, "25°C") is None  # Nothing of the old text stays, so UTF-8 is right.
    with pytest.raises(EditRefused, match="only a guess"):
        rewritten(file, f"{comment}\n25°C\n")


def test_a_rewrite_has_one_mark_and_one_encoding():
    assert rewritten(decode(b"\xef\xbb\xbfa\r\n"), "\ufeffb\r\nc\n") == b"\xef\xbb\xbfb\r\nc\r\n"
    assert rewritten(decode(b"caf\xe9 caf\xc3\xa9"), "é") is None


FILLER = "".join(f"def other_{n}(items):\n\treturn len(items) + {n}\n" for n in range(300))
MEANT = 'def total(items):\n\tlabel = "café’s sum"\n\treturn sum(items)'  # noqa: RUF001


@pytest.mark.parametrize(
    ("old", "line"),
    [
        (MEANT.replace("\t", "    "), 602),
        (MEANT.replace(":\n", ": \n"), 601),
        (MEANT.replace("\u2019", "'"), 602),
        (MEANT.replace("é", "e\u0301"), 602),
        (MEANT.replace(" = ", "\u00a0= "), 602),
        (MEANT.replace("total", "Total"), 601),
        (MEANT.replace("sum(", "smu("), 603),
        (MEANT.replace('"', '\\"'), 602),
        (MEANT.replace(":\n", ":\n\n"), 602),
        ("\n".join(f"{n}: {line}" for n, line in enumerate(MEANT.split("\n"), 601)), 601),
    ],
)
def test_a_near_miss_shows_the_text_and_the_first_difference(old, line):
    said = describe_near_match(f"{FILLER}{MEANT}\n{FILLER}".replace("\n", "\r\n"), old)
    assert f"begins at line 601:\n{MEANT}\n" in said
    assert f"first difference is in line {line}." in said


def test_among_many_like_lines_the_right_one_is_found():
    text = "".join(f"\tcall({n})\n" for n in range(80_000))
    assert "begins at line 70001:" in describe_near_match(text, "    call(70000)\n    call(70001)")


def test_what_cannot_be_seen_is_escaped():
    said = describe_near_match("\tx\u200b = 1\n", "    x = 1")
    assert said.endswith("The file has: '\\tx\\u200b = 1'\n`old` has:    '    x = 1'")


def test_of_a_very_long_line_only_the_near_part_is_shown():
    said = describe_near_match(
        "f(1);" * 30_000 + "var total=price*2;" + "g();" * 9000, "total = price"
    )
    assert "var total=price*2;" in said
    assert len(said) < 2000


@pytest.mark.parametrize("old", ["import numpy as np", " ", "\n"])
def test_nothing_is_shown_if_nothing_is_near(old):
    assert describe_near_match(MEANT, old) == ""
