"""The docs say what the code does."""

import ast
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from tenure.cli.main import tenure
from tenure.core import phases
from tenure.hosting.config_files import load_config
from tenure.testing import Call, Reply

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def phase_table():
    rows = ["| phase | leads to | if the owner is gone |", "| --- | --- | --- |"]
    for phase, rule in phases.RULES.items():
        onward = ", ".join(f"`{phases.NAMES[each]}`" for each in sorted(rule.leads_to - {phase}))
        rows.append(
            f"| `{phases.NAMES[phase]}` | {onward or 'the end'} | {rule.succession.value} |"
        )
    return "\n".join(rows)


def test_the_phase_table_is_the_codes():
    assert phase_table() in (ROOT / "docs/ownership.md").read_text()


def test_the_tests_and_files_that_the_docs_name_exist():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for page in PAGES:
        for name in re.findall(r"`(test_\w+)`", page.read_text()):
            assert f"def {name}(" in tests, name
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), link


def examples(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.mark.parametrize("block", examples("toml"))
def test_a_config_in_the_docs_is_valid(block, tmp_path):
    (tmp_path / "config.toml").write_text(block)
    assert load_config(tmp_path / "config.toml") != load_config(tmp_path / "none.toml")


def test_the_commands_in_the_docs_have_those_options():
    text = "\n".join(each.values[0] for each in examples("sh"))
    lines = re.findall(r"(?:^|(?<!-n)[ (])tenure ([^#&>|)\n]+)", text, re.M)
    assert lines
    for line in lines:
        command, words = tenure, shlex.split(line.rstrip("\\"))
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        known = {name for parameter in command.params for name in parameter.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


@pytest.mark.parametrize("block", examples("python"))
async def test_python_in_the_docs_runs(block, new_cluster, model, directory, monkeypatch, capsys):
    async def refund(order, cents, idempotency_key):
        print(f"refunded {cents}")
        return "refunded"

    cluster = new_cluster()
    monkeypatch.setenv("TENURE_ADDRESS", cluster.runners[0].address)
    monkeypatch.setenv("TENURE_TOKEN", cluster.token)
    monkeypatch.chdir(directory)
    model.script(None, Reply(calls=[Call("refund", order="7", cents=5)]), "an answer")
    names = {"home": cluster.home, "payments": SimpleNamespace(refund=refund)}
    await eval(compile(block, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    model.forget(None)
    assert cluster.sql("select status from session") == [("idle",)]
    printed = "refunded 5\n" if "refund" in block else "an answer" * ("print" in block)
    assert capsys.readouterr().out == printed
