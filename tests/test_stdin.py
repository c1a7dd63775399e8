"""`tenure run` in pipelines and loops."""

import os
import shlex
import subprocess

import pytest

from tenure.testing import Call, Reply
from tests.support.shell import Shell, Terminal

NOTICE = "standard input is not read"


@pytest.fixture
def tenure(cluster, tmp_path, directory):
    address = cluster.runners[0].address
    return Shell(tmp_path / "home", directory, TENURE_ADDRESS=address, TENURE_TOKEN=cluster.token)


def test_piped_input_is_attached_when_asked_for(tenure, model):
    model.script("stdin-file", "Fine.")
    done = tenure("run", "review", "--session", "stdin-file", "--file", "-", input="return total")
    assert NOTICE not in done.stderr
    assert "return total" in str(model.requests_of("stdin-file")[0].messages)
    assert "read once" in tenure.refuses("run", "-", "--file", "-", input="x")


@pytest.mark.parametrize("waiting", [b"", b"the loop's next line\n"])
def test_an_open_pipe_is_neither_awaited_nor_emptied(tenure, model, waiting):
    model.script(name := f"open-{len(waiting)}", "Fine.")
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe:
        with open(writer, "wb", buffering=0) as source:
            source.write(waiting)
            command = [*tenure.command, "run", "go", "--session", name]
            options = {"cwd": tenure.directory, "env": tenure.environment, "timeout": 60}
            done = subprocess.run(command, stdin=pipe, capture_output=True, text=True, **options)
        assert pipe.read() == waiting
    assert (done.returncode, done.stderr.count(NOTICE)) == (0, 1 if waiting else 0)


def test_a_person_is_asked_although_the_prompt_was_piped(tenure, model, directory):
    model.script("stdin-asked", Reply(calls=[Call("bash", command="touch made")]), "Done.")
    # A session's leader that opens a terminal gets it as its controlling one, as at a login.
    run = shlex.join([*map(str, tenure.command), "run", "-", "--session", "stdin-asked"])
    line = f': <"$(tty)"; echo go | {run}'
    with Terminal(["setsid", "bash", "-c", line], directory, tenure.environment) as terminal:
        terminal.expect("Allow it?")
        terminal.type("y")
        terminal.expect("Done.")
        assert terminal.process.wait() == 0
    assert (directory / "made").exists()
