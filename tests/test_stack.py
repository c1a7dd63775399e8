"""The local stack, and the commands for deployments."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from tenure.cli.stack.ports import free_addresses
from tenure.testing import Call, Reply
from tests.support.shell import Shell
from tests.support.waiting import eventually, is_gone, pid_in

ROOT = Path(__file__).parent.parent


@pytest.fixture
def tenure(tmp_path, directory, model):
    shell = Shell(tmp_path / "home", directory)
    shell.configure(model.config())
    yield shell
    shell("down")


def services(tenure):
    [status] = tenure.json("status")
    return {service["role"]: service for service in status["services"]}


def all_pids(tenure):
    supervisor = psutil.Process(services(tenure)["runner"]["pid"]).parent()
    return [process.pid for process in (supervisor, *supervisor.children(recursive=True))]


async def test_run_starts_the_stack_and_down_keeps_the_log_and_leaves_no_process(
    tenure, model, directory
):
    assert "tenure up" in tenure.refuses("ls", code=1)
    daemon = "setsid sh -c 'echo $$ > daemon; exec sleep 600' & until [ -s daemon ]; do :; done"
    model.script("done", Reply(calls=[Call("bash", command=daemon)]), "Hello.")
    assert tenure("run", "hi", "--session", "done", "--yes").stdout == "Hello.\n"
    model.script("cut", Reply(calls=[Call("bash", command="echo $$ > pid; sleep 600")]), "Back.")
    tenure("run", "hi", "--session", "cut", "--yes", "--detach")
    tools = [await pid_in(directory / name) for name in ("daemon", "pid")]
    log, pids = tenure.json("log", "done"), all_pids(tenure)
    for private in ("token", "endpoint.json", "stack.json", "postgres"):
        assert (tenure.home / private).stat().st_mode & 0o077 == 0

    tenure("down")
    assert [pid for pid in pids + tools if not is_gone(pid)] == []
    assert tenure.json("status", code=1) == [{"databaseUrl": "", "services": []}]
    tenure("up")
    assert tenure.json("log", "done") == log
    tenure("wait", "cut")
    assert "its runner shut down" in model.requests_of("cut")[-1].texts("tool")[0]
    assert "postgres: " in tenure("logs").stdout


async def test_whatever_dies_is_started_again(tenure, model):
    tenure("up", "--runners", "2")
    [status] = tenure.json("status")
    assert [s["role"] for s in status["services"]] == [
        "postgres",
        "ownership",
        "compaction",
        "sync",
        "runner",
        "runner",
    ]
    old = {service["pid"] for service in status["services"]}
    for pid in old:
        os.kill(pid, signal.SIGKILL)

    def replaced():
        return len({service["pid"] for service in tenure.json("status")[0]["services"]} - old) == 6

    await eventually(replaced)
    model.script("after", "Still here.")
    assert tenure("run", "hi", "--session", "after").stdout == "Still here.\n"

    supervisor, *others = all_pids(tenure)
    os.kill(supervisor, signal.SIGKILL)
    tenure("down")
    assert [pid for pid in others if not is_gone(pid)] == []


def test_a_changed_config_or_key_reaches_the_next_run_and_other_settings_say_how(tenure, model):
    config = model.config() + 'api_key_env = "MY_KEY"\n'
    tenure.configure(config)
    model.script("s", "a", "b", "c")
    tenure("run", "hi", "--session", "s", MY_KEY="old")
    tenure.configure(config.replace("scripted/model", "scripted/newer"))
    tenure("run", "hi", "--session", "s")

    assert "OTEL_X has changed" in tenure.refuses("run", "hi", OTEL_X="1")
    tenure("run", "hi", "--session", "s", MY_KEY="new")
    assert [(r.body["model"], r.headers["authorization"]) for r in model.requests] == [
        ("model", "Bearer old"),
        ("newer", "Bearer old"),
        ("newer", "Bearer new"),
    ]


def test_a_key_alone_is_enough_and_the_home_may_have_any_name(tmp_path, directory, model):
    home = tmp_path / ("a long, long name é " * 5)
    tenure = Shell(home, directory, OPENAI_API_KEY="k", OPENAI_BASE_URL=model.url)
    model.script("s", "Hello.")
    try:
        assert tenure("run", "hi", "--session", "s").stdout == "Hello.\n"
        sockets = Path(services(tenure)["postgres"]["address"])
    finally:
        tenure("down")
    assert not sockets.exists()


def test_bad_config_and_a_missing_key_are_one_line_and_start_nothing(tenure, model):
    tenure.configure("modle = 'a/b'")
    expected = f"tenure: {tenure.home}/config.toml: unknown key modle; did you mean model?"
    assert tenure.refuses("run", "hi") == tenure.refuses("up") == expected
    tenure.configure(model.config() + 'api_key_env = "UNSET_KEY"')
    assert "UNSET_KEY is not set" in tenure.refuses("run", "hi")
    assert "UNSET_KEY is not set" in tenure.refuses("run", "hi", "--session", "new")
    tenure.configure("")
    assert "no model is configured" in tenure.refuses("run", "hi")
    tenure("status", code=1)


def test_an_unreachable_database_is_one_line_without_its_password(tenure):
    url = f"postgresql://me:hunter2@{free_addresses(1)[0]}/db"
    for command in (["up"], ["run", "hi"], ["migrate"], ["serve", "runner"]):
        line = tenure.refuses(*command, code=1, TENURE_DATABASE_URL=url)
        assert line.startswith("tenure: cannot reach the database: ")
        assert "hunter2" not in line
    assert "hunter2" not in tenure.refuses("migrate", TENURE_DATABASE_URL="me:hunter2@host")
    assert "TENURE_DATABASE_URL" in tenure.refuses("serve", "runner")


def test_an_unreachable_model_loses_nothing(tenure, model, postgres):
    tenure.environment["TENURE_DATABASE_URL"] = postgres.new_database("template0")
    [nowhere] = free_addresses(1)
    tenure.configure(model.config().replace(model.url, f"http://{nowhere}") + "max_attempts = 1")
    line = tenure.refuses("run", "remember me", "--session", "s", code=1)
    assert line.startswith(f"failed: scripted/model: the connection to {nowhere} failed")
    assert "postgres" not in services(tenure)

    tenure.configure(model.config())
    model.script("s", "Hello.")
    tenure("resume", "s")
    tenure("wait", "s")
    assert model.requests[0].texts("user") == ["remember me"]


def test_serve_runs_both_roles_on_loopback_and_under_its_roots(tenure, model, postgres, tmp_path):
    tenure.environment["TENURE_DATABASE_URL"] = postgres.new_database("template0")
    assert "loopback" in tenure.refuses("serve", "runner", "--listen", "0.0.0.0:7441")
    runner, ownership = free_addresses(2)
    command = [
        *tenure.command,
        "serve",
        "runner",
        "ownership",
        f"--listen={runner}",
        f"--ownership={ownership}",
    ]
    with subprocess.Popen(
        command, cwd=tenure.directory, env=tenure.environment, stdout=subprocess.PIPE
    ) as server:
        try:
            roles = {json.loads(server.stdout.readline())["role"] for _ in range(2)}
            assert roles == {"runner", "ownership"}
            assert "in use" in tenure.refuses("serve", "runner", "--listen", runner)
            remote = {"TENURE_ADDRESS": runner, "TENURE_TOKEN": tenure("token").stdout}
            model.script("s", "Hello.")
            assert tenure("run", "hi", "--session", "s", **remote).stdout == "Hello.\n"
            (tenure.directory / "out").symlink_to(tmp_path)
            assert "roots" in tenure.refuses("run", "hi", "--dir", "out", **remote)
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="only for root")
def test_as_root_postgres_also_runs_without_user_namespaces(tenure, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "unshare").symlink_to(shutil.which("false"))
    tenure("up", PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    assert psutil.Process(services(tenure)["postgres"]["pid"]).uids().real == 65534
    tenure("ls")


def test_the_wheel_is_one_package_that_does_the_main_job(tenure, model, tmp_path, directory):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    names = sorted(path.name for path in (tmp_path / "site").iterdir())
    assert names[0] == "tenure"
    assert [name.endswith(".dist-info") for name in names[1:]] == [True]
    for needed in ("v1/event_pb2.py", "migrations/env.py", "store/routines/append.sql", "py.typed"):
        assert (tmp_path / "site" / "tenure" / needed).exists()

    model.script("s", Reply(calls=[Call("write", path="f", content="x")]), "Written.")
    done = tenure("run", "write it", "--session", "s", "--yes", PYTHONPATH=str(tmp_path / "site"))
    assert (done.stdout, (directory / "f").read_text()) == ("Written.\n", "x")


def test_the_demo_says_that_its_model_is_scripted_and_survives_a_kill(tenure):
    tenure.configure("")
    told = tenure("demo").stderr
    for line in (
        "scripted model",
        "Killed runner_",
        "took over",
        "was compacted",
        "the test passes",
    ):
        assert line in told
