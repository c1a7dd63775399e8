"""What `glob` and `grep` pass over, and how they share a runner."""

import asyncio
import os
import subprocess
import threading

import pytest

from tenure.runner.tools.pools import FILES, SCANS, run_in_slices
from tenure.testing import Call
from tests.support.waiting import eventually
from tests.test_tools import make

ODD_RULES = "*[a-Z].tmp\nbuild\\\n!\n[[:digit:]].py\n\\#*\nspace\\ \n{a,b}.py\nout/*\n!out/keep\n"


def git(directory, *arguments):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout


async def test_a_subfolder_is_searched_as_git_lists_it(chat, directory):
    names = "a.py 1.py x.tmp #x build/f out/f out/keep mine gen/f gen/tracked deep/x.log".split()  # noqa: SIM905
    make(directory, {f"pkg/{name}": "text" for name in [*names, "space "]})
    make(directory, {".gitignore": "/pkg/gen\n*.log\n", "pkg/.gitignore": ODD_RULES})
    git(directory, "init")
    make(directory, {".git/info/exclude": "mine\n"})
    git(directory, "add", "--force", "pkg/gen/tracked")
    listed = git(directory, "ls-files", "--cached", "--others", "--exclude-standard", "pkg").split()
    assert {"pkg/gen/tracked", "pkg/out/keep", "pkg/a.py"} < set(listed)

    [found] = await chat.call(Call("glob", pattern="*", path="pkg"))
    assert sorted(found.split("\n")) == sorted(listed)


async def test_a_session_in_a_subfolder_of_a_worktree_has_its_rules(chat, client, directory):
    main, linked = directory / "main", directory / "linked"
    make(main, {".gitignore": "*.log\n"})
    for command in (["init"], ["add", "."], ["commit", "-m", "."], ["worktree", "add", linked]):
        git(main, *command)
    make(main, {".git/info/exclude": "mine\n"})
    make(linked / "pkg", dict.fromkeys(["a.py", "a.log", "mine"], "text"))
    chat.id = (await client.create_session(linked / "pkg")).id
    assert await chat.call(Call("grep", pattern="text")) == ["a.py:1:text"]


async def test_a_nested_repository_has_its_own_rules_and_runs_nothing(chat, directory):
    make(directory, {".gitignore": "*.a\n", "n/.gitignore": "*.b\n", "n/x.a": "", "n/x.b": ""})
    for folder in (directory, directory / "n"):
        git(folder, "init")
        git(folder, "add", ".gitignore")
        git(folder, "config", "core.fsmonitor", f"touch {directory}/x.ran")
    assert await chat.call(Call("glob", pattern="x.*")) == ["n/x.a"]
    assert not (directory / "x.ran").exists()


async def test_a_search_that_finds_nothing_says_what_it_passed_over(chat, directory):
    files = {".gitignore": "made\n", "made/f": "key", ".env": "key", "bin": b"key" + bytes(99)}
    make(directory, files)
    (directory / "link").symlink_to("made")
    folder, named, binary, lines, missing = await chat.call(
        Call("grep", pattern="key"),
        Call("grep", pattern="KEY", path="made", ignore_case=True, include="f"),
        Call("grep", pattern="key", path="bin"),
        Call("grep", pattern=r"key\nmore", path="made"),
        Call("glob", pattern="*", path="nowhere"),
    )
    assert folder.split("\n")[:5] == [
        "No lines match.",
        "[Not searched, ignored by git: made/]",
        "[Not searched, links: link]",
        "[Not searched, secret: .env]",
        "[Not searched, binary: bin]",
    ]
    assert named == "made/f:1:key"
    assert binary.startswith("Error: bin is not UTF-8 text")
    assert "Each line is searched alone" in lines
    assert missing.endswith("nowhere does not exist")


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads everything")
async def test_what_cannot_be_read_is_named_even_beside_results(chat, directory):
    make(directory, dict.fromkeys(["a", "b", "shut/c"], "key"))
    for name in ("b", "shut"):
        (directory / name).chmod(0)
    [result] = await chat.call(Call("grep", pattern="key"))
    (directory / "shut").chmod(0o700)
    assert result == "a:1:key\n[Not searched, unreadable: b, shut/]"


async def test_a_pattern_that_could_never_match_is_an_error(chat, directory):
    make(directory, {"#a": ""})
    patterns = ["#a", "../*", "/usr/*", "~/*", "!*.py", ".git/*"]
    found, *refused = await chat.call(*(Call("glob", pattern=each) for each in patterns))
    assert found == "#a"
    assert all(each.startswith("Error: ") for each in refused)


async def test_endless_scans_hold_up_neither_a_write_nor_another_scan():
    over, started = threading.Event(), set()

    def endless(session_id):
        started.add(session_id)
        while not over.wait(0.001):
            yield
        return "ended"

    def brief():
        yield
        return "done"

    sessions = [f"busy-{n}" for n in range(10)] * 8
    scans = asyncio.gather(*(run_in_slices(s, endless(s), lambda _: None) for s in sessions))
    try:
        await eventually(lambda: started == set(sessions))
        assert await FILES.run("other", str, "written") == "written"
        assert await run_in_slices("other", brief(), lambda _: None, SCANS) == "done"
    finally:
        over.set()
    assert set(await scans) == {"ended"}
