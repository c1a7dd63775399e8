"""What is approved is what was shown, and only an answer to the question approves it."""

import pytest

from tenure import v1 as pb
from tenure.runner.tools.previews import CHANGED_SINCE
from tenure.testing import Call, Reply
from tests.support.shell import Shell
from tests.support.waiting import pid_in
from tests.test_approvals import asks

FIFTY = "".join(f"line {n}\n" for n in range(1, 51))


@pytest.fixture
def tenure(cluster, tmp_path, directory):
    """Its own directory is not the sessions', so that it cannot be reading their files."""
    address = cluster.runners[0].address
    return Shell(tmp_path / "home", tmp_path, TENURE_ADDRESS=address, TENURE_TOKEN=cluster.token)


async def changes(chat, approval):
    """The diff's lines, without its header and its context."""
    lines = (await chat.client.diff(chat.id, approval)).splitlines()[2:]
    return [line for line in lines if not line.startswith((" ", "@@ -"))]


@pytest.mark.parametrize("early", ["yes\n", "a\nyes"])
async def test_what_is_typed_before_a_question_does_not_answer_it(tenure, model, directory, early):
    name = f"ahead-{early[0]}"
    slow = Call("bash", command="echo $$ > pid; until [ -e go ]; do sleep 0.01; done")
    model.script(name, Reply(calls=[slow]), Reply(calls=[Call("bash", command="touch x")]), "bye")
    with tenure.in_terminal("run", "go", "--session", name, "--dir", directory) as terminal:
        terminal.expect("why not: ")
        terminal.type("y")
        await pid_in(directory / "pid")
        terminal.type(early, end="")
        terminal.expect(early[-3:].replace("\n", "\r\n"))  # The terminal has taken it.
        (directory / "go").touch()
        terminal.expect("why not: ")
        terminal.type("")
        terminal.expect("why not: ")
        terminal.type("not that")
        terminal.expect("bye")
    assert not (directory / "x").exists()
    assert model.requests[-1].texts("tool")[-1].endswith(" not that")


def test_a_terminal_shows_the_whole_diff_of_a_subagents_subagent(tenure, model, directory):
    (directory / "f").write_text(FIFTY)
    edit = Call("edit", path="f", old=FIFTY, new=FIFTY.replace("line 45", "changed"))
    write = Call("write", path="f", content="".join(f"new {n}\n" for n in range(100)))
    task = Reply(calls=[Call("task", agent="default", prompt="go")])
    model.script("deep", task, "bye")
    model.script(None, task, Reply(calls=[edit, write]), "done", "done")
    with tenure.in_terminal("run", "go", "--session", "deep", "--dir", directory) as terminal:
        shown = terminal.expect("Allow it?")
        assert "-line 45" in shown and "+changed" in shown and "line 40" not in shown
        terminal.type("y")
        shown = terminal.expect("Allow it?")
        assert all(text in shown for text in ("-line 1", "-changed", "+new 99", "scroll up"))
        assert "-changed" in tenure("show", "deep").stdout
        terminal.type("n")
        terminal.expect("bye")
    assert (directory / "f").read_text() == FIFTY.replace("line 45", "changed")


def test_a_command_that_wraps_off_the_screen_is_said_to(tenure, model, directory):
    model.script("wide", Reply(calls=[Call("bash", command=f"touch x;{' ' * 20_000}ls")]), "bye")
    with tenure.in_terminal("run", "go", "--session", "wide", "--dir", directory) as terminal:
        assert "scroll up" in terminal.expect("Allow it?")
        terminal.type("n")
        terminal.expect("bye")


def test_without_a_terminal_the_diff_comes_with_the_question(tenure, model, directory):
    (directory / "f").write_text("old\n")
    model.script("piped", Reply(calls=[Call("write", path="f", content="new\n")]))
    told = tenure("run", "go", "--session", "piped", "--dir", directory, code=3).stderr
    assert "  -old\n  +new\n" in told
    with tenure.in_terminal("watch", "piped") as terminal:
        assert "-old" in terminal.expect("+new")


async def test_a_file_that_changes_after_the_question_is_not_written(chat, client, directory):
    (directory / "f").write_text("old\n")
    [approval] = await asks(chat, Call("write", path="f", content="new\n"))
    (directory / "f").write_text("old\nmy own work\n")
    await client.approve(chat.id, approval.id)
    await chat.settled()
    assert (directory / "f").read_text() == "old\nmy own work\n"
    assert chat.requests[-1].texts("tool") == [f"Error: {CHANGED_SINCE}"]


async def test_a_diff_is_of_the_text_in_any_encoding_and_of_every_occurrence(chat, directory):
    (directory / "a").write_bytes("café\r\nx\r\ncafé\r\n".encode("cp1252"))
    (directory / "b").write_bytes("one\n".encode("utf-16"))
    edit, write = await asks(
        chat,
        Call("edit", path="a", old="café", new="thé", all=True),
        Call("write", path="b", content="two\n"),
    )
    assert await changes(chat, edit) == ["-café", "+thé"] * 2
    assert await changes(chat, write) == ["-one", "+two"]


async def test_a_file_that_cannot_be_shown_gets_the_calls_own_words(chat, client, directory):
    (directory / ".env").write_text("A=1 # hunter2\n")
    (directory / "binary").write_bytes(bytes(100))
    (directory / "large").write_text("line\n" * 2**21)
    approvals = await asks(
        chat,
        Call("edit", path=".env", old="A=1", new="A=2"),
        *(Call("write", path=name, content="new\n") for name in ("binary", "large")),
        Call("edit", path="missing", old="a", new="b"),
    )
    secret, binary, large, missing = [await changes(chat, each) for each in approvals]
    assert "is private" in secret[0] and {"-A=1", "+A=2"} < set(secret)
    assert "hunter2" not in str(secret)
    assert "replaces all" in binary[0] and "binary" in binary[0] and binary[1:] == ["+new"]
    assert "over 8 MiB" in large[0] and large[1:] == ["+new"]
    assert "No such file" in missing[0]
    await client.approve(chat.id, approvals[0].id)
    await chat.settled(pb.STATUS_WAITING)
    assert (directory / ".env").read_text() == "A=2 # hunter2\n"


async def test_diffs_stay_out_of_the_summary_and_go_with_a_fork(chat, client):
    text = "line\n" * 10_000
    approvals = await asks(chat, *(Call("write", path=f"f{n}", content=text) for n in range(20)))
    assert [each.subject.rpartition("/f")[2] for each in approvals] == list(map(str, range(20)))
    assert (await chat.get()).ByteSize() < len(text)
    fork = await client.fork(chat.id)
    assert (await client.diff(fork.id, approvals[-1])).count("+line\n") == 10_000


def test_a_run_shows_the_end_of_a_commands_output_and_its_own_cost(tenure, model, directory):
    model.script("told", Reply(calls=[Call("bash", command="seq 5000; false")]), "one", "two")
    run = ["run", "go", "--session", "told", "--dir", directory, "--model", "scripted/priced"]
    _, *output, status, first = tenure(*run, "--yes").stderr.splitlines()
    assert output == [f"  │ {line}" for line in ["…", *range(4991, 5001)]]
    assert status == "  The command exited with status 1."

    [second] = tenure(*run).stderr.splitlines()
    [session] = tenure.json("show", "told")
    tokens = [int(line.split()[1]) for line in (first, second)]
    assert sum(tokens) == int(session["usage"]["inputTokens"])
    dollars = [float(line.rpartition("$")[2]) for line in (first, second)]
    assert min(dollars) > 0
    assert sum(dollars) == pytest.approx(session["usage"]["costUsd"], abs=0.0001)
