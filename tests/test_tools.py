"""The built-in tools, called by a model through the real services."""

import os
import shutil
import signal

import pytest

from tenure.core import limits
from tenure.testing import Call
from tests.conftest import KEY
from tests.support.waiting import eventually, is_gone, pid_in


def bash(command, **options):
    return Call("bash", command=command, **options)


def make(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)


async def test_bash_gives_both_streams_and_the_exit_status(chat, directory):
    ok, failed = await chat.call(bash("pwd; echo err >&2"), bash("echo out; exit 3"))
    assert ok == f"{directory}\nerr\n"
    assert failed == "Error: The command exited with status 3.\nout"


async def test_a_timeout_ends_the_whole_pipeline(chat, directory):
    [result] = await chat.call(
        bash("echo so far; sh -c 'echo $$ > pid; exec sleep 600' | cat", timeout_s=1)
    )
    assert result == "Error: The command timed out after 1 s.\nso far"
    pid = await pid_in(directory / "pid")
    await eventually(lambda: is_gone(pid))


@pytest.mark.skipif(not shutil.which("setsid"), reason="needs setsid")
async def test_a_daemon_that_keeps_the_pipe_open_does_not_hold_the_call(chat, directory):
    start = "setsid sh -c 'echo $$ > pid; exec sleep 600' &"
    [result] = await chat.call(bash(f"{start} until [ -s pid ]; do :; done; echo started"))
    os.kill(await pid_in(directory / "pid"), signal.SIGKILL)
    assert result == "started\n"


async def test_a_background_job_ends_with_its_call_even_in_a_group_of_its_own(chat):
    [result] = await chat.call(bash("set -m; sleep 600 & echo $!"))
    await eventually(lambda: is_gone(int(result)))


async def test_commands_have_no_input_and_may_signal_their_own_group(chat):
    results = await chat.call(bash("cat; echo end"), bash("sleep 0 & wait"), bash("kill -9 0"))
    assert results == ["end\n", "(no output)", "Error: The command was killed."]


async def test_endless_and_binary_output_is_bounded_and_valid(chat):
    endless, binary = await chat.call(bash("yes"), bash("head -c 200000 /dev/urandom"))
    assert endless.startswith("Error: The command was ended when its output passed 32 MiB.\ny\ny")
    assert endless.count("\n") <= limits.SHOWN_OUTPUT_LINES
    assert len(binary.encode()) <= limits.SHOWN_OUTPUT_BYTES


async def test_a_long_output_is_shown_by_its_ends_and_is_readable_in_full(chat, client):
    [shown] = await chat.call(bash("seq 1 800000"))
    whole = "".join(f"{number}\n" for number in range(1, 800_001))
    assert len(whole) > 5 * limits.MIB
    assert shown.startswith("1\n2\n")
    assert shown.endswith("799999\n800000\n")
    assert shown.count("\n") <= limits.SHOWN_OUTPUT_LINES

    [ended] = await chat.events("tool_ended")
    stored = ended.result.full_output
    assert stored.hash in shown
    assert (
        b"".join([piece async for piece in client.content(chat.id, stored.hash)]) == whole.encode()
    )


async def test_a_small_window_gets_less_output(chat, client, directory):
    await client.switch_model(chat.id, "scripted/small")
    make(directory, {"long": "a line of text\n" * 1500})
    for shown in await chat.call(bash("cat long"), Call("read", path="long")):
        assert 7000 < len(shown) <= 8000


async def test_commands_see_none_of_the_secrets(chat, cluster):
    [environment] = await chat.call(bash("env"))
    assert "PATH=" in environment
    for secret in (KEY, cluster.database_url, "TENURE_"):
        assert secret not in environment


async def test_read_gives_a_long_file_in_parts(chat, directory):
    make(directory, {"f": "".join(f"{n}\n" for n in range(1, 3001)), "wide": "é" * 60_000 + "\nz"})
    first, rest, some, past, wide = await chat.call(
        Call("read", path="f"),
        Call("read", path="f", offset=2000),
        Call("read", path="f", offset=7, limit=2),
        Call("read", path="f", offset=3001),
        Call("read", path="wide"),
    )
    assert first.endswith("\n1999\n[The file goes on at offset=2000.]")
    assert rest == "".join(f"{n}\n" for n in range(2000, 3001))
    assert some == "7\n8\n[The file goes on at offset=9.]"
    assert past == "Error: f has fewer than 3001 lines"
    assert wide.endswith(f"éé\n[The line goes on at offset=1, column={wide.count('é') + 1}.]")


async def test_read_of_a_huge_file_a_pipe_a_binary_and_a_folder(chat, directory):
    make(directory, {"huge": "text\n" * 20_000, "image": bytes(range(8)) * 100, "d/f": ""})
    os.truncate(directory / "huge", 2**30)
    os.mkfifo(directory / "pipe")
    huge, pipe, image, folder, missing, written = await chat.call(
        *(Call("read", path=name) for name in ("huge", "pipe", "image", "d", "missing")),
        Call("write", path="pipe", content="x"),
    )
    assert huge.endswith("text\n[The file goes on at offset=2000.]")
    assert "not a regular file" in pipe
    assert "not UTF-8 text" in image
    assert "is a directory" in folder
    assert "No such file" in missing
    assert "not a regular file" in written


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"\xef\xbb\xbfx\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", "a", "a\nmore", b"a\r\nmore\r\nb\r\n"),
        (b"a\r\nb\r\n", "a\r\nb", "c\r\nd", b"c\r\nd\r\n"),
        (b"a\r\nb\r\n", "\nb", "\nc", b"a\r\nc\r\n"),
        (b"a\nb\nc\r\nd\n", "b", "x\ny", b"a\nx\ny\nc\r\nd\n"),
        (b"caf\xe9\nb", "b", "café", b"caf\xe9\ncaf\xe9"),
    ],
)
async def test_edit_leaves_the_other_bytes_as_they_were(chat, directory, before, old, new, after):
    make(directory, {"f": before})
    (directory / "f").chmod(0o751)
    await chat.call(Call("edit", path="f", old=old, new=new))
    assert (directory / "f").read_bytes() == after
    assert (directory / "f").stat().st_mode & 0o777 == 0o751


async def test_edit_needs_one_match_unless_all_are_meant(chat, directory):
    make(directory, {"f": "a a"})
    none, two, every = await chat.call(
        Call("edit", path="f", old="b", new="c"),
        Call("edit", path="f", old="a", new="c"),
        Call("edit", path="f", old="a", new="c", all=True),
    )
    assert "does not occur" in none
    assert "occurs 2 times" in two
    assert (every, (directory / "f").read_text()) == ("Made 2 replacements in f.", "c c")


async def test_write_makes_folders_and_keeps_links(chat, directory):
    make(directory, {"target": "old"})
    (directory / "link").symlink_to("target")
    await chat.call(
        Call("write", path="a/b/c", content="x"), Call("write", path="link", content="y")
    )
    assert (directory / "a/b/c").read_text() == "x"
    assert (directory / "link").is_symlink()
    assert (directory / "target").read_text() == "y"


async def test_glob_matches_at_any_depth_and_skips_what_git_ignores(chat, directory):
    names = ["a.py", "src/b.py", "src/c.ts", "src/made/d.py", "build/e.py", ".git/f.py"]
    make(directory, dict.fromkeys(names, "") | {".gitignore": "\ufeffbuild/\r\nmade\r\n"})
    results = await chat.call(
        Call("glob", pattern="*.py"),
        Call("glob", pattern="src/**/*.{py,ts}"),
        Call("glob", pattern="./*.py"),
        Call("glob", pattern="*.py", path="src"),
        Call("glob", pattern="*.py", path="build"),
        Call("glob", pattern="*.go"),
    )
    assert results == [
        "a.py\nsrc/b.py",
        "src/b.py\nsrc/c.ts",
        "a.py",
        "src/b.py",
        "build/e.py",
        "No files match.\n[Not searched, ignored by git: build/, src/made/]\n"
        "[To search a link or what git ignores, give it as `path`.]",
    ]


async def test_grep_numbers_lines_and_takes_any_pattern_in_linear_time(chat, directory):
    files = {"a": "\ufeffone\r\ntwo\r\n\r\nthree", "b/c": "Two two\n", "bin": b"two" + bytes(99)}
    make(directory, files | {"slow": "a" * 100_000 + "!"})
    os.mkfifo(directory / "pipe")
    some, ends, blank, nested, bad = await chat.call(
        Call("grep", pattern="(?i)two"),
        Call("grep", pattern="^(one|three)$", path="a"),
        Call("grep", pattern="^$"),
        Call("grep", pattern="(a+)+$", path="slow"),
        Call("grep", pattern="("),
    )
    assert some == "a:2:two\nb/c:1:Two two"
    assert ends == "a:1:one\na:4:three"
    assert blank == "a:3:"
    assert nested == "No lines match."
    assert "not valid" in bad
