"""The session commands, against a running server."""

import re
import signal

import pytest

from tenure.cli.stack.ports import free_addresses
from tenure.testing import Call, Gate, Refusal, Reply
from tests.support.chat import PNG
from tests.support.prose import english
from tests.support.shell import Shell


@pytest.fixture
def tenure(cluster, tmp_path, directory):
    address = cluster.runners[0].address
    return Shell(tmp_path / "home", directory, TENURE_ADDRESS=address, TENURE_TOKEN=cluster.token)


def test_the_answer_goes_to_stdout_and_the_rest_to_stderr(tenure, model):
    model.script("plain", Reply("Trying.", calls=[Call("bash", command="exit 4")]), "No luck.")
    done = tenure("run", "-", "--session", "plain", "--yes", input="\ufefffrom stdin")
    assert done.stdout == "Trying.\nNo luck.\n"
    *told, cost = done.stderr.splitlines()
    assert told == ["→ bash exit 4", "  The command exited with status 4."]
    assert re.fullmatch(r"tokens: \d+ in \(0 cached\), \d+ out; cost: no known price", cost)
    assert model.requests[0].texts("user") == ["from stdin"]


def test_without_a_terminal_an_approval_waits(tenure, model, directory):
    model.script("ask", Reply(calls=[Call("bash", command=f"touch {n}") for n in "abc"]), "x", "y")
    assert "tenure approve ask" in tenure("run", "go", "--session", "ask", code=3).stderr
    assert "bash: touch a" in tenure("show", "ask").stdout
    tenure("approve", "ask")
    [waiting] = tenure.json("wait", "ask", code=3)
    tenure("deny", "ask", waiting["approvals"][1]["id"], "--reason", "no need")
    assert tenure("run", "go on", "--session", "ask", "--yes").stdout == "x\n"
    assert sorted(path.name for path in directory.iterdir()) == ["a", "b"]
    assert "no open approval" in tenure.refuses("approve", "ask")


def test_a_terminal_asks_and_shows_control_characters_as_text(tenure, model, directory):
    write = Call("write", path="f", content="new line")
    model.script("tty", Reply("\x1b[2J", calls=[write, Call("bash", command="rm f #\rls")]), "bye")
    with tenure.in_terminal("run", "go", "--session", "tty") as terminal:
        shown = terminal.expect("Allow it?")
        assert "\\x1b[2J" in shown
        assert "+new line" in shown
        terminal.type("y")
        assert "rm f #\\rls" in terminal.expect("Allow it?")
        terminal.type("keep it")
        terminal.expect("bye")
        assert terminal.process.wait() == 0
    assert (directory / "f").exists()
    assert model.requests[-1].texts("tool")[1].endswith("keep it")


def test_an_answer_from_elsewhere_ends_the_terminals_question(tenure, model):
    model.script("both", Reply(calls=[Call("bash", command="true")]), "bye")
    with tenure.in_terminal("run", "go", "--session", "both") as terminal:
        terminal.expect("Allow it?")
        tenure("approve", "both")
        terminal.expect("bye")
        assert terminal.process.wait() == 0


def test_ctrl_c_interrupts_a_run_and_resume_goes_on(tenure, model):
    model.script("stop", Reply("so far", Gate()), "the rest")
    with tenure.in_terminal("run", "go", "--session", "stop") as terminal:
        terminal.expect("so far")
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("interrupted")
        assert terminal.process.wait() == 1
    tenure("wait", "stop", code=1)
    tenure("resume", "stop")
    tenure("wait", "stop")


def test_detach_watch_and_interrupt(tenure, model):
    model.script("far", Reply("working", Gate()))
    assert tenure("run", "go", "--session", "far", "--detach").stdout == "far\n"
    with tenure.in_terminal("watch", "far") as terminal:
        assert "> go" in terminal.expect("working")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.process.wait() == 130
    tenure("run", "and then", "--session", "far", "--queue", "--detach")
    [shown] = tenure.json("show", "far")
    assert (shown["status"], shown["ownerId"][:7]) == ("STATUS_BUSY", "runner_")
    assert "and then" in tenure("show", "far").stdout
    assert tenure("interrupt", "far").stderr == "interrupted\n"


def test_continue_a_repeated_id_and_a_model_switch(tenure, model):
    assert "no session to continue" in tenure.refuses("run", "hi", "--continue")
    model.script("last", "one", "two")
    for _ in range(2):
        assert tenure("run", "hi", "--session", "last", "--id", "first").stdout == "one\n"
    assert tenure("run", "more", "--continue", "--model", "scripted/other").stdout == "two\n"
    assert [request.body["model"] for request in model.requests] == ["model", "other"]


def test_ls_log_output_and_rm(tenure, model):
    model.script("kept", Reply(calls=[Call("bash", command="seq 5000")]), "ok")
    followed = tenure.json("run", "a\ttitle\x1b", "--session", "kept", "--yes")
    events = tenure.json("log", "kept")
    assert [int(event["seq"]) for event in events] == list(range(len(events)))
    assert followed == events[2:]
    assert len(tenure("log", "kept").stdout.splitlines()) == len(events)

    [stored] = [e["toolEnded"]["result"]["fullOutput"] for e in events if "toolEnded" in e]
    assert tenure("output", "kept", stored["hash"]).stdout.split() == list(map(str, range(1, 5001)))
    session_id, status, _, title = tenure("ls").stdout.splitlines()[0].split("\t")
    assert (session_id, status, title) == ("kept", "idle", "a title\\x1b")
    tenure("rm", "kept")
    assert "kept" not in [session["id"] for session in tenure.json("ls")]


def test_a_failed_run_exits_with_1(tenure, model):
    model.script("sad", Refusal(410, "no"))
    line = tenure.refuses("run", "go", "--session", "sad", code=1)
    assert line == "failed: scripted/model: HTTP 410: no"


@pytest.mark.parametrize("command", ["show", "log", "wait", "watch", "interrupt", "resume", "rm"])
def test_an_unknown_session_is_one_line(tenure, command):
    assert tenure.refuses(command, "nope") == "tenure: there is no session 'nope'"


def test_bad_usage_is_one_line_and_makes_no_session(tenure):
    before = tenure.json("ls")
    assert "over the limit of 1 MiB" in tenure.refuses("run", "-", input="x" * 5_000_000)
    assert "empty" in tenure.refuses("run", "")
    assert "--session must be" in tenure.refuses("run", "x", "--session", "a b")
    assert "not a directory" in tenure.refuses("run", "x", "--dir", "missing")
    assert "[providers.who]" in tenure.refuses("run", "x", "--model", "who/what")
    assert "--nope" in tenure.refuses("run", "x", "--nope")
    assert "token" in tenure.refuses("ls", TENURE_TOKEN="wrong")
    assert tenure.json("ls") == before


def test_an_unreachable_server_is_one_line(tenure):
    [nowhere] = free_addresses(1)
    assert (
        tenure.refuses("ls", code=1, TENURE_ADDRESS=nowhere) == f"tenure: no answer from {nowhere}"
    )


def test_pin_compact_and_the_window(tenure, model):
    model.script("full", english(10_000), "ok")
    tenure("run", "never push", "--session", "full", "--pin", "--model", "scripted/small")

    def fullness():
        return int(re.search(r"window +(\d+)% full.* of 8000", tenure("show", "full").stdout)[1])

    before = fullness()
    assert tenure("compact", "full").stderr == "compacted\n"
    assert 0 < fullness() < before / 2
    assert "nothing to compact" in tenure.refuses("compact", "full", code=1)
    tenure("run", "and now?", "--session", "full")
    assert "never push" in model.requests[-1].texts("user")[0]


def test_a_session_with_files_an_agent_and_a_budget(tenure, model, directory):
    (directory / "a.png").write_bytes(PNG)
    (directory / "a.zip").write_bytes(b"PK\xff")
    model.script("rich", "seen", "again")
    start = ["run", "look", "--session", "rich", "--model", "scripted/priced"]
    assert "a.zip is not a PNG" in tenure.refuses(*start, "--file", "a.zip")
    assert "No such file" in tenure.refuses(*start, "--file", "b.png")
    assert "no agent 'x'" in tenure.refuses(*start, "--agent", "x")
    tenure(*start, "--file", "a.png", "--agent", "reader", "--max-tokens", "10")
    assert model.requests[0].files == [("image/png", PNG)]
    assert re.search(
        r"agent +reader.*cost +\$0.0.*budget +10 tokens", tenure("show", "rich").stdout, re.S
    )
    assert "budget of 10 tokens" in tenure(*start, "--id", "over", code=1).stderr
    tenure("cancel", "rich", "over")
    assert tenure(*start, "--max-tokens", "0").stdout == "again\n"
    assert tenure("explain", "rich", "--turn", "1").stdout == model.requests[0].raw.decode() + "\n"


def test_shell_revert_and_fork(tenure, model, directory):
    model.script("back", Reply(calls=[Call("write", path="a", content="text")]), "written")
    tenure("run", "go", "--session", "back", "--id", "first", "--yes")
    assert tenure("shell", "back", "cat a; false", code=1).stdout == "text\n"
    assert tenure("revert", "back").stdout == "removed a\n"
    assert tenure("fork", "back", "--at", "first", "--as", "forth").stdout == "forth\n"
    assert "turn_started" not in tenure("log", "forth").stdout


def test_a_terminal_shows_what_a_subagent_would_write(tenure, model):
    write = Reply(calls=[Call("write", path="f", content="new line")])
    model.script("boss", Reply(calls=[Call("task", agent="default", prompt="write")]), "bye")
    model.script(None, write, write, "written")
    with tenure.in_terminal("run", "go", "--session", "boss") as terminal:
        assert "+new line" in terminal.expect("Allow it?")
        terminal.type("a")
        assert "Allow it?" not in terminal.expect("bye")
