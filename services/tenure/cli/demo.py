"""`tenure demo`: an agent fixes a test, though its runner is killed and its window fills up."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from tenure import v1 as pb
from tenure.cli.common import FAILED
from tenure.cli.describe import describe_status
from tenure.cli.stack import control
from tenure.cli.stack.state import State
from tenure.cli.terminal import say
from tenure.cli.transcript import Transcript
from tenure.client import Client, TenureError
from tenure.core.permissions import is_within
from tenure.home import home
from tenure.hosting.config_files import load_config
from tenure.hosting.models import resolve_model
from tenure.testing import Call, Reply, Request, ScriptedModel

FILES = {
    "prices.py": "def discounted(price, percent):\n    return price * percent / 100\n",
    "CHANGES.md": "".join(f"- Release {n}: prices are in cents.\n" for n in range(400, 0, -1)),
    "test_prices.py": (
        "import unittest\n\nfrom prices import discounted\n\n\n"
        "class Prices(unittest.TestCase):\n"
        "    def test_ten_percent_off(self):\n"
        "        self.assertEqual(discounted(200, 10), 180)\n"
    ),
}
SESSION_ID = "demo"
TEST = "python3 -B -m unittest -q"
PROMPT = f"Fix the failing test. Run it with exactly `{TEST}`."
TURNS = [
    ("I will run the test first.", Call("bash", command=TEST)),
    ("It gives 20 where 180 is wanted. Let me read the code.", Call("read", path="prices.py")),
    (
        "It returns the discount, and not the price after it. I will correct that.",
        Call("edit", path="prices.py", old="* percent", new="* (100 - percent)"),
    ),
    ("Let me see whether the changelog mentions discounts.", Call("read", path="CHANGES.md")),
    ("It does not. Now the test again.", Call("bash", command=TEST)),
    ("The test passes: `discounted` now takes the discount off the price.", None),
]
KILLED_TURN = 3
SUMMARY = f"## Objective\n- Fix the failing test.\n### Active\n- {TURNS[3][0]}"
# Small enough that reading the changelog fills it.
WINDOW = """
models.model.context = 4000
[compaction]
buffer = 1900
background = false
"""


@click.command()
@click.option("--scripted", is_flag=True, help="Use the scripted model even if one is configured.")
def demo(scripted: bool) -> None:
    """Watch an agent fix a test and outlive its runner, on a stack of its own."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tenure-"))).resolve()
        config = stack.enter_context(_model_config(scripted))
        project = folder / "project"
        project.mkdir()
        for name, text in FILES.items():
            (project / name).write_text(text)
        for name in [name for name in os.environ if name.startswith("TENURE_")]:
            del os.environ[name]
        os.environ["TENURE_HOME"] = str(folder / "home")
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        home().mkdir(mode=0o700)
        (home() / "config.toml").write_text(config)

        _tell("Starting Postgres, the ownership and compaction services, and two runners.")
        stack.callback(control.down)
        session = asyncio.run(_story(control.up(2, say), project))
        _tell(f"The session is {describe_status(session)}.")
        passed = subprocess.run(TEST.split(), cwd=project, capture_output=True).returncode == 0
        _tell(f"Run again from outside, the test {'passes' if passed else 'fails'}.")
    raise click.exceptions.Exit(0 if passed and session.status == pb.STATUS_IDLE else FAILED)


@contextmanager
def _model_config(scripted: bool) -> Iterator[str]:
    path = home() / "config.toml"
    try:
        name = None if scripted else resolve_model(load_config(path)).name
    except TenureError as error:
        if error.reason != pb.ERROR_REASON_MODEL_NOT_RESOLVED:
            raise
        name = None
    if name:
        _tell(f"Using your model, {name}. It may edit the demo's files and run its test.")
        yield path.read_text(encoding="utf-8-sig") if path.exists() else ""
        return
    _tell(f"{'Using' if scripted else 'No model is configured, so this uses'} the scripted model.")
    with ScriptedModel(_scripted_turn) as model:
        model.script_summaries(SESSION_ID, lambda _: SUMMARY)
        yield model.config() + WINDOW


def _scripted_turn(request: Request) -> Reply:
    # The turn after the last one that it can see itself take, whole or in a checkpoint.
    seen = "".join(request.texts("user") + request.texts("assistant"))
    taken = max((n + 1 for n, (text, _) in enumerate(TURNS) if text in seen), default=0)
    text, call = TURNS[taken]
    paced = [piece for word in re.findall(r"\S+\s*", text) for piece in (word, 0.06)]
    return Reply(*paced, calls=[call] if call else [])


async def _story(stack: State, project: Path) -> pb.Session:
    async with Client() as client:
        session = await client.create_session(project, session_id=SESSION_ID)
        _tell(f"> {PROMPT}")
        receipt = await client.prompt(session.id, PROMPT)
        transcript, turns, said, killed_at = Transcript(), 0, "", 0.0
        async for update in client.watch(session.id, receipt.seq):
            transcript.show(update)
            event, said = update.event, said + update.delta.text
            if event.HasField("turn_started"):
                turns, said = turns + 1, ""
                if turns == KILLED_TURN + 1 and killed_at:
                    owner_id = (await client.get_session(session.id)).owner_id
                    _tell(f"{owner_id} took over, {time.monotonic() - killed_at:.1f} s later.")
            elif turns == KILLED_TURN and len(said) > 20 and not killed_at:
                owner_id = (await client.get_session(session.id)).owner_id
                for runner in (service for service in stack.services if service.id == owner_id):
                    os.kill(runner.pid, signal.SIGKILL)
                    killed_at = time.monotonic()
                    transcript.note(f"* Killed {owner_id} in the middle of that turn.", "magenta")
            elif event.HasField("approval_requested"):
                await _answer(client, session, event.approval_requested.approval)
            elif event.status_changed.status in (pb.STATUS_IDLE, pb.STATUS_FAILED):
                break
        return await client.get_session(session.id)


async def _answer(client: Client, session: pb.Session, approval: pb.Approval) -> None:
    is_command = approval.tool == "bash"
    if approval.subject == TEST if is_command else is_within(approval.subject, session.directory):
        say("  approved by the demo")
        await client.approve(session.id, approval.id)
    else:
        reason = f"Only `{TEST}` and changes to this directory's files are allowed."
        await client.deny(session.id, approval.id, reason)


def _tell(text: str) -> None:
    say(f"* {text}", "magenta")
