"""A diff is true: applied to the old text, it gives the new."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from tenure.cli.approvals import diff_lines
from tenure.core import diffs
from tenure.core.diffs import unified_diff


def applied(diff, before):
    old, new, position = re.findall(r".*\n|.+", before), [], 0
    for line, unended in re.findall(r"(.*\n)(\\ No newline at end\n)?", diff)[2:]:
        sign, text = line[0], line[1:-1] if unended else line[1:]
        if sign == "@":
            start, count = map(int, re.match(r"@@ -(\d+),(\d+)", line).groups())
            new += old[position : (position := start - (count > 0))]
            continue
        if sign != "+":
            assert old[position] == text
            position += 1
        if sign != "-":
            new.append(text)
    return "".join(new + old[position:])


TEXTS = st.lists(st.sampled_from(["a\n", "b\n", "c\r\n", "\n", "-", "\x0c", "\r"]), max_size=40)


@settings(derandomize=True, deadline=None)
@given(TEXTS.map("".join), TEXTS.map("".join))
def test_a_diff_leads_from_the_old_text_to_the_new(before, after):
    assert applied(unified_diff("f", before, after), before) == after


def test_a_diff_is_still_true_when_the_search_gives_up(monkeypatch):
    before = "".join(f"{n}\n" for n in range(1000))
    after = before.replace("5\n", "five\n")
    shortest = unified_diff("f", before, after)
    monkeypatch.setattr(diffs, "SEARCH_STEPS", 5000)
    longer = unified_diff("f", before, after)
    assert len(longer) > len(shortest)
    assert applied(longer, before) == applied(shortest, before) == after


def test_one_edit_among_many_like_lines_shows_as_one():
    diff = unified_diff("f", "x\n" * 20_000, "x\n" * 10_000 + "y\n" + "x\n" * 9_999)
    assert sorted(line for line in diff_lines(diff) if line[0] in "+-") == ["+y", "-x"]


def test_what_has_no_shape_is_shown_as_text():
    def shown(before, after):
        return list(diff_lines(unified_diff("a\nb", before, after)))[1:]

    assert shown("a\r\n", "b\r\n") == ["-a", "+b"]
    assert shown("a\r\n", "a\n") == ["-a\\r", "+a"]
    assert shown(None, "é\u200b\x1b[2K\U000e0041\n") == ["+é\\u200b\\x1b[2K\\U000e0041"]
