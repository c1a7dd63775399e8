"""One local stack serves many shells, and outlasts restarts, new keys and a full disk."""

import asyncio
import json
import os
import resource
import signal

import psutil
import pytest

from tenure.cli.stack.settings import RELEASE, Changes, changes_since, start_settings
from tenure.client import Client
from tenure.client.sync import SyncClient
from tenure.hosting.config import Config
from tenure.testing import Call, Reply
from tests.support.shell import Shell
from tests.support.waiting import eventually, pid_in
from tests.test_stack import services


@pytest.fixture
def tenure(tmp_path, directory, model, monkeypatch):
    shell = Shell(tmp_path / "home", directory)
    shell.configure(model.config() + 'api_key_env = "MY_KEY"\n')
    monkeypatch.setenv("TENURE_HOME", str(shell.home))
    for name in ("TENURE_ADDRESS", "TENURE_SYNC_ADDRESS", "TENURE_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    yield shell
    shell("down")


async def test_commands_get_the_environment_of_their_own_run(tenure, model, directory):
    tenure.configure('bash.pass_env = ["JAVA_*"]\n' + model.config() + 'api_key_env = "MY_KEY"\n')
    tenure("up", MY_KEY="sk-key", DATABASE_URL="of-a", VIRTUAL_ENV="/a", JAVA_HOME="/java")
    report = "echo ${DATABASE_URL:0:4}/${VIRTUAL_ENV}/${MY_KEY}/${COPY}/${JAVA_HOME}"
    command = Reply(calls=[Call("bash", command=report)])
    model.script("b", command, Reply(calls=[Call("task", agent="default", prompt="go")]), "ok")
    model.script(None, command, "done")
    tenure.environment.pop("VIRTUAL_ENV", None)
    of_b = {"DATABASE_URL": "of-b-with-a-password", "MY_KEY": "sk-key", "COPY": "sk-key"}
    tenure("run", "hi", "--session", "b", "--yes", **of_b)
    [of_child] = [r for r in model.requests if r.texts("user") == ["go"] and r.texts("tool")]
    assert model.requests_of("b")[-1].texts("tool")[0] == "of-b/////java\n"
    assert of_child.texts("tool") == ["of-b/////java\n"]

    assert "with-a-password" not in tenure("sync", "export", "b").stdout
    [saved] = (tenure.home / "environments").iterdir()
    assert saved.stat().st_mode & 0o077 == 0
    assert "sk-key" not in saved.read_text()
    async with Client() as client:  # Another session under the same id has had no run.
        await client.delete_session("b")
        await client.create_session(directory, session_id="b")
        assert (await client.shell("b", report)).output == "/////java\n"
    tenure("rm", "b")
    assert not saved.exists()


async def test_a_new_key_restarts_the_stack_and_loses_no_command_client_or_other_key(
    tenure, model, directory
):
    slow = "echo $$ > pid; until [ -e go ]; do sleep 0.02; done; echo finished"
    model.script("busy", Reply(calls=[Call("bash", command=slow)]), "done")
    model.script("next", "Hello.")
    tenure("run", "hi", "--session", "busy", "--yes", "--detach", MY_KEY="old", XAI_API_KEY="x")
    await pid_in(directory / "pid")
    async with Client(patience_s=100) as client, SyncClient() as sync:
        await sync.status()
        waiting = asyncio.create_task(client.wait("busy"))
        run = asyncio.create_task(
            asyncio.to_thread(tenure, "run", "hi", "--session", "next", MY_KEY="new")
        )
        await eventually(lambda: not (tenure.home / "endpoint.json").exists())
        (directory / "go").touch()
        assert "MY_KEY has changed" in (await run).stderr
        await waiting
        assert (await client.get_session("next")).title == "hi"
        assert (await sync.status()).workspace

    assert model.requests_of("next")[0].headers["authorization"] == "Bearer new"
    assert model.requests_of("busy")[-1].texts("tool") == ["finished\n"]
    assert psutil.Process(services(tenure)["runner"]["pid"]).environ()["XAI_API_KEY"] == "x"


@pytest.mark.parametrize(("recorded", "command"), [({RELEASE: "x"}, ["up"]), ({}, ["run", "hi"])])
def test_a_stack_of_another_release_is_restarted(tenure, model, recorded, command):
    model.script(None, "Hello.")
    tenure("up", MY_KEY="key")
    assert "another release" not in tenure("status").stderr
    state = json.loads((file := tenure.home / "stack.json").read_text())
    del state["settings"][RELEASE]  # Release 0.1.0 recorded none.
    state["settings"] |= recorded
    file.write_text(json.dumps(state))
    assert "another release" in tenure("status").stderr
    assert f"{RELEASE} has changed" in tenure(*command).stderr
    assert "another release" not in tenure("status").stderr
    assert psutil.Process(services(tenure)["runner"]["pid"]).environ()["MY_KEY"] == "key"


def test_the_release_is_told_by_its_files(monkeypatch, tmp_path):
    monkeypatch.setattr("tenure.cli.stack.settings.PACKAGE", tmp_path)
    (tmp_path / "core").mkdir()
    (tmp_path / "core/rules.py").write_text("old")
    started = start_settings(Config())
    (tmp_path / "core/__pycache__").mkdir()
    assert not changes_since(started, Config()).release
    (tmp_path / "core/rules.py").write_text("newer")
    assert changes_since(started, Config()) == Changes([], [], [], release=True)


KEY, URL, OTHER = "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "OPENAI_API_KEY"


@pytest.mark.parametrize(
    ("shell", "changes"),
    [
        ({}, Changes([], [], [KEY, URL])),
        ({KEY: "k", URL: "u", "DATABASE_URL": "d"}, Changes([], [], [])),
        ({KEY: "k", URL: "u", "APP_BASE_URL": "a"}, Changes([], [], [])),
        ({OTHER: "o"}, Changes([OTHER], [], [KEY, URL])),
        ({KEY: "new"}, Changes([KEY, URL], [], [])),  # It must not go to the old address,
        ({URL: "new"}, Changes([URL], [], [])),  # nor the old key to this one.
        ({"AZURE_OPENAI_ENDPOINT": "e"}, Changes(["AZURE_OPENAI_ENDPOINT"], [], [KEY, URL])),
        ({"TENURE_DATABASE_URL": "d"}, Changes([], ["TENURE_DATABASE_URL"], [KEY, URL])),
    ],
)
def test_a_key_and_its_address_change_together(monkeypatch, shell, changes):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {KEY: "k", URL: "u"})
        started = start_settings(Config())
        patch.setattr(os, "environ", shell)
        found = changes_since(started, Config())
    assert found == changes


async def test_the_supervisor_outlasts_a_disk_that_takes_no_writes(tenure):
    tenure("up")
    old = services(tenure)["compaction"]["pid"]
    supervisor = psutil.Process(old).parent()
    before = {child.pid for child in supervisor.children()}
    usual = supervisor.rlimit(resource.RLIMIT_FSIZE)
    supervisor.rlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    os.kill(old, signal.SIGKILL)
    await eventually(lambda: {child.pid for child in supervisor.children()} - before)

    supervisor.rlimit(resource.RLIMIT_FSIZE, usual)
    await eventually(lambda: services(tenure).get("compaction", {"pid": old})["pid"] != old)
