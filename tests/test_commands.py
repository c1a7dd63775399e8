"""Commands run as for nobody at a terminal."""

import subprocess

from tenure import environments
from tenure.testing import Call

CONFLICT = """
git init -q -b main . && git config user.name n && git config user.email n@example.com
git config core.editor 'sleep 600;'
echo a > f && git add f && git commit -qm first
git checkout -qb topic && echo b > f && git commit -qam topic
git checkout -q main && echo c > f && git commit -qam main
git checkout -q topic && ! git rebase main && echo d > f && git add f
"""


async def test_no_editor_pager_or_password_prompt_waits(chat, cluster, directory, monkeypatch):
    subprocess.run(CONFLICT, shell=True, cwd=directory, check=True, capture_output=True)
    stuck = directory / "stuck"
    stuck.write_text("#!/bin/sh\nsleep 600\n")
    stuck.chmod(0o755)
    names = ["EDITOR", "VISUAL", "GIT_EDITOR", "KUBE_EDITOR", "PAGER", "GIT_ASKPASS", "SSH_ASKPASS"]
    shell = dict.fromkeys(names, str(stuck)) | {"PATH": cluster.environment["PATH"], "OWN": "yes"}
    monkeypatch.setenv("TENURE_HOME", str(cluster.home))
    environments.save(await chat.get(), shell)

    rebase, password, variables = await chat.call(
        Call("bash", command="git rebase --continue"),
        Call("bash", command="echo url=http://127.0.0.1 | git credential fill"),
        Call("bash", command="env"),
    )
    assert rebase.splitlines()[-1] == "Successfully rebased and updated refs/heads/topic."
    assert "terminal prompts disabled" in password
    assert "OWN=yes" in variables
    assert "stuck" not in variables


async def test_the_model_gets_output_as_a_terminal_would_have_left_it(chat):
    progress = r"printf '%s%%\r' $(seq 20000); printf '\033[K\033[32mdone\033[0m\n'"
    assert await chat.call(Call("bash", command=progress)) == ["done\n"]
