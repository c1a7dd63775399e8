"""A command's output reads as a terminal would have left it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenure.core.terminal_output import render


@pytest.mark.parametrize(
    ("output", "left"),
    [
        ("plain\ttext\0\n", "plain\ttext\0\n"),
        ("a\r\nb\r\r\n", "a\nb\n"),
        ("10%\r50%\r100%\ndone\n", "100%\ndone\n"),
        ("loading\rok\n", "okading\n"),
        ("loading\r\x1b[Kok\n", "ok\n"),
        ("loading\x1b[2K\x1b[1Gok", "ok"),
        ("1/2\r        \rok\n", "ok\n"),
        ("left over\r", "left over"),
        ("\x1b[1;31mred\x1b(B\x1b[m \x1b[38:5:2mgreen\x1b[0m", "red green"),
        ("\x1b[?25l|\x08/\x08-\x08done\x1b[?25h\x07", "done"),
        ("\x1b]0;title\x07\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("a: 1%\nb: 1%\n\x1b[2Aa: done\n\x1b[2Kb: done\n", "a: done\nb: done\n"),
        ("kept\none\ntwo\n\x1b[2F\x1b[Jall done\n", "kept\nall done\n"),
        ("a\x1b[3Cb\x1b7 wait\x1b8 done", "a   b done"),
        ("before\n\x1b[2J\x1b[Hafter", "before\nafter"),
        ("\x1b]an unended title\nnext", "an unended title\nnext"),
        ("a\rb\n" + "line\n" * 1000 + "\x1b[ALAST\n", "b\n" + "line\n" * 999 + "LAST\n"),
    ],
    ids=range(17),
)
def test_only_what_a_terminal_would_show_is_left(output, left):
    assert render(output) == left


PIECES = ["a", "é", "\n", "\r", "\x08", "\x1b7", "\x1b8", "\x1b[31m", "\n" * 201]
PIECES += [f"\x1b[{number}{code}" for number in ("", 1, 2, 10**12) for code in "ABCDEFGJK"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=40))
def test_any_codes_leave_plain_text_of_a_bounded_size(pieces):
    left = render(output := "".join(pieces))
    assert set(left) <= set("aé \n")
    assert len(left) <= len(output) + 200 * len(pieces)
