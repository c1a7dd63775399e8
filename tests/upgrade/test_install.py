"""What CI does when the last release cannot be installed."""

import os
import shutil
import subprocess
from pathlib import Path


def run_ci(folder, **scripts):
    """In a checkout with no history, with a `make` that only prints its target."""
    shutil.copytree(Path(__file__).parents[2] / ".ci", ci := folder / ".ci")
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    scripts |= {"make": 'echo "made $1"', "install_clients": "", "install_deployed": ""}
    for name, body in scripts.items():
        (script := ci / name.replace("_", "-")).write_text(f"#!/bin/sh\n{body}\n")
        script.chmod(0o755)
    environment = {"PATH": f"{ci}:{os.environ['PATH']}"}
    return subprocess.run([ci / "run"], env=environment, capture_output=True, text=True)


def test_without_history_ci_passes_and_says_what_it_left_out(tmp_path):
    run = run_ci(tmp_path)
    assert run.returncode == 0
    assert "made test-upgrade" not in run.stdout
    assert run.stdout.splitlines()[-1].startswith("NOT CHECKED: the live upgrade")


def test_any_other_failure_to_install_fails_ci(tmp_path):
    assert run_ci(tmp_path, install_release="exit 2").returncode != 0


def test_once_the_release_is_installed_the_upgrade_is_checked(tmp_path):
    assert run_ci(tmp_path, install_release="").stdout.endswith("made test-upgrade\n")
