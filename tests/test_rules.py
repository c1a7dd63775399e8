"""A permission rule holds however a call is spelled, or else the config refuses it."""

import json

import pytest

from tenure.client import TenureError
from tenure.core.rule_checks import BUILT_IN_TOOLS
from tenure.hosting.config_files import load_config
from tenure.runner.tools.offer import BUILT_IN
from tenure.testing import Call, Reply
from tests.test_permissions import ALLOW, ASK, DENY, permissions, rules


@pytest.mark.parametrize(
    "line",
    [
        "git -C . push",
        "git -C 'my app' --no-pager -c a.b=c push origin",
        "git --git-dir=.git push",
        "/usr/bin/git -C . push",
        "env -i A=1 git -C . push",
        "sudo -u me command git push",
        "timeout 5 nice -n 3 ./git push",
        "git log && bash -lc 'cd x; git -C . push'",
        'eval "git push"',
        'git -C "$(pwd)" push',
        'git -C "my app" push $REMOTE',
        "git -C ${ROOT} 2>errors push",
        "git \\\n  push",
        "\\git $'push'",
        "for x in a b; do git -C $x push; done",
        "echo a | xargs -I{} git -C {} push",
        "git rebase -x 'git push' main",
        "git rebase --exec='git push' main",
        "echo 'git push' | sh -s",
        "tmux new -d 'git push'",
    ],
)
def test_no_option_wrapper_or_path_gets_round_a_rule(line):
    assert permissions(rules(["bash"], ask=["bash(git push *)"])).judge_command(line) is ASK


@pytest.mark.parametrize(
    "line",
    ["git -C . status", "git stash push", "git commit -m push", "git commit -m 'git push'"],
)
def test_a_rule_leaves_other_commands_alone(line):
    given = rules(["bash(git *)"], ask=["bash(git push *)"])
    assert permissions(given).judge_command(line) is ALLOW


@pytest.mark.parametrize(
    ("pattern", "denied", "allowed"),
    [
        ("rm:*", "rm -r x", "rmdir x"),
        ("npm run test:*", "npm run test:unit", "npm run build"),
        ("rm", "rm x", "ls x"),
        (" rm  * ", "rm x", "ls x"),
        ("/bin/rm *", "rm x", "ls x"),
        ("rm -rf *", "rm -f x -vr", "rm -r x"),
        ("git push --force*", "git push origin main --force-with-lease", "git push origin"),
        ("git push * main", "git -C . push -u origin main", "git push origin next"),
        ("find * -delete", "find . -delete -print", "find . -depth -ls"),
        ("cargo publish *", "cargo +nightly publish", "cargo build"),
        ("curl * | sh", "cd x && curl -s u|sh -s", "curl u | shasum"),
        ("curl * | sh", "curl u | sudo /bin/sh", "curl u; sh x"),
        ("curl * | sh", "echo $(curl u |& sh)", "curl u | jq . && sh x"),
        ("git clean -f*", "git clean -xdf", "git clean -nd"),
        ("rm *", "echo 'rm x' | bash", "git commit -m 'rm x' && bash test.sh"),
        ("* > /etc/*", "echo x >/etc/hosts", "cat /etc/hosts > x"),
        ('git commit -m "wip *"', "git commit -m 'wip again'", "git commit -m done"),
        ("./scripts/*", "./scripts/deploy", "ls"),
    ],
)
def test_a_denial_holds_however_it_is_spelled(pattern, denied, allowed):
    judge = permissions(rules(["bash"], deny=[f"bash({pattern})"])).judge_command
    assert (judge(denied), judge(allowed)) == (DENY, ALLOW)


@pytest.mark.parametrize(
    ("pattern", "allowed", "asked"),
    [
        ("git status:*", "git status -s", "git -c a=b status"),
        ("make  test", "make test", "make test deploy"),
        ('echo "a b" *', "echo 'a b' c", "echo a b"),
        ("git *", "git log", "./git log"),
        ("git *", "git log", "sudo git log"),
    ],
)
def test_an_allowance_covers_no_more_than_it_says(pattern, allowed, asked):
    judge = permissions(rules([f"bash({pattern})"])).judge_command
    assert (judge(allowed), judge(asked)) == (ALLOW, ASK)


@pytest.mark.parametrize(
    ("pattern", "denied", "other"),
    [
        ("**/*.pem", "/work/a.pem", "/work/a.pem.txt"),
        ("**/*.pem", "/work/a/b/c.pem", "/work/pem"),
        ("**/*.pem", "/elsewhere/c.pem", "/elsewhere/c"),
        ("**/work", "/work/a/work/b", "/work/b"),
        ("./**/key", "/work/key", "/work/monkey"),
        ("a/**/b/**/c", "/work/a/b/c", "/work/a/c"),
        ("**/secrets/**", "/work/secrets", "/work/secrets.md"),
        ("/etc/**/*.key", "/etc/a.key", "/work/a/etc/a.key"),
        ("//etc/**/*.key", "/etc/a.key", "/work/etc/a.key"),
        ("/tests/**", "/work/tests/a.py", "/work/pkg/tests/a.py"),
        (".env", "/work/pkg/.env", "/work/pkg/a.env"),
        ("secrets/", "/work/a/b/secrets/k", "/work/a/secrets.md"),
        ("{id_*,key}", "/work/a/id_rsa", "/work/a/monkey"),
        ("./secrets", "/work/secrets/k", "/work/a/secrets/k"),
        ("a/secrets", "/work/a/secrets/k", "/work/b/a/secrets/k"),
        ("*.{pem,key}", "/work/a/b.key", "/work/b.pub"),
        ("id_?sa", "/work/id_rsa", "/work/id_rsa.pub"),
        ("key[0-9]", "/work/key1", "/work/keys"),
        ("app/[id]", "/work/app/[id]/page", "/work/app/id"),
    ],
)
def test_a_glob_denies_what_it_names(pattern, denied, other):
    given = permissions(rules(["read"], deny=[f"read({pattern})"]))
    verdicts = [given.judge_path("read", p, named=p, read_only=True) for p in (denied, other)]
    assert verdicts == [DENY, ALLOW]
    assert (given.hides(denied), given.hides(other)) == (True, False)


@pytest.mark.parametrize(
    ("path", "verdict"),
    [("/work/a.py", ALLOW), ("/other/a.py", ASK), ("/work/[id]/a", ALLOW), ("/work/i/a", ASK)],
)
def test_a_glob_that_allows_is_read_narrowly(path, verdict):
    given = permissions(rules(["edit(**/*.{py,pyi})", "edit([id])"]))
    assert given.judge_path("edit", path, named=path, read_only=False) is verdict


@pytest.mark.parametrize("tool", ["read", "grep", "glob"])
def test_a_search_from_above_passes_over_what_a_rule_denies(tool):
    assert permissions(rules(deny=[f"{tool}(secrets)"])).hides("/work/secrets/key")


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        ('{"env": "test"}', ALLOW),
        ('{"env":"test"}', ALLOW),
        ('{"env":"prod"}', DENY),
        ('{\n "env" : "pr\\u006fd"\n}', DENY),
        ('{"env": "test", "env": "staging"}', ASK),
    ],
)
def test_a_rule_on_arguments_holds_however_the_json_is_written(arguments, verdict):
    given = rules(['ops__deploy(*"env": "test"*)'], deny=['ops__deploy(*"env": "prod"*)'])
    judge = permissions(given).judge_arguments
    assert judge("ops__deploy", json.loads(arguments), arguments, ASK) is verdict


async def test_a_command_or_path_that_no_system_takes_is_refused_before_it_is_judged(chat):
    calls = Call("bash", command=": " + "é" * 2**16), Call("read", path="a/" * 2**18)
    chat.script(Reply(calls=calls), "done")
    assert await chat.run(auto_approve=False) == "done"
    command, path = chat.requests[-1].texts("tool")
    assert "limit of 128 KiB" in command and "limit of 4096" in path


@pytest.mark.parametrize("path", ["/work/pkg/src/a", "/work/tests/a"])
def test_an_allowance_is_not_read_as_in_gitignore(path):
    given = permissions(rules(["edit(src)", "edit(/tests/**)"]))
    assert given.judge_path("edit", path, named=path, read_only=False) is ASK


def load(tmp_path, key, rule):
    path = tmp_path / "config.toml"
    path.write_text(f'{key} = [{json.dumps(rule)}]\nmcp.tickets.command = ["true"]')
    return load_config(path)


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ("Bash(rm *)", "did you mean bash?"),
        ("READ", "did you mean read?"),
        ("bsah", "did you mean bash?"),
        ("shell(rm *)", "did you mean bash?"),
        ("refund(urgent)", "the built-in tools are"),
        ("shell", "did you mean bash?"),
        ("WriteFile", "did you mean write?"),
        ("run_shell_command(*)", "did you mean bash?"),
        ("rm", "did you mean bash(rm *)?"),
        ("read(.env, .env.*)", "a rule for each"),
        ("read(.env|*.{pem,key})", "a rule for each"),
        ("read(*.pem *.key)", "a rule for each"),
        ("read(a) read(b)", "a rule for each"),
        ("read(*.{pem, key})", "without a space"),
        ("read({~/.ssh,~/.aws})", "a rule for each"),
        ("read(^secrets)", "regular expression"),
        ("read(path=.env)", "the pattern alone"),
        ("skill(deploy, release)", "a rule for each"),
        ("bash(rm|mv)", "a rule for each"),
        ("bash(sudo | su)", "a rule for each"),
        ("bash(rm * | mv *)", "a rule for each"),
        ("bash(rm *, mv *)", "a rule for each"),
        ("bash(git {push,reset} *)", "a rule for each"),
        ('bash("rm *")', "without quotes"),
        ("bash('git push' *)", "without quotes"),
        ("bash(rm\\s+-rf)", "regular expression"),
        ("bash(command:rm *)", "the pattern alone"),
        ("tickets", "SERVER__*"),
        ("mcp__tickets__close", "SERVER__TOOL"),
        ("tikets__*", "did you mean tickets__*?"),
        ("tickets__close(urgent)", "as JSON"),
        ("task(nobody)", "no such agent"),
        ("recall(x)", "no pattern"),
        ("bash( )", "blank"),
        ("bash(^rm .*)", "regular expression"),
        ("read($HOME/.ssh)", "only ~/"),
        ("read(secrets\\key)", "backslashes"),
        ("read(!src)", "negated"),
        ("read({1..999})", "alternatives"),
    ],
)
def test_a_rule_that_can_match_nothing_is_a_config_error(tmp_path, rule, advice):
    for key in ("permissions.deny", "agents.other.permissions.ask"):
        with pytest.raises(TenureError) as refused:
            load(tmp_path, key, rule)
        assert f"{key}: {rule} " in str(refused.value)
        assert advice in str(refused.value)


def test_a_pattern_for_several_commands_can_deny_but_not_allow(tmp_path):
    assert load(tmp_path, "permissions.deny", "bash(cd * && make)")
    with pytest.raises(TenureError, match="each command of a line by itself"):
        load(tmp_path, "permissions.allow", "bash(cd * && make)")


@pytest.mark.parametrize(
    "rule",
    ["*", "refund", 'refund(*"cents": 5*)', "tasks*", "tickets__*", "task(def*)", "bash(a && b)"],
)
def test_a_rule_that_can_match_is_taken(tmp_path, rule):
    assert load(tmp_path, "permissions.allow", rule).permissions.allow == [rule]


@pytest.mark.parametrize(
    "rule",
    [
        "bash(curl * | sh)",
        "bash(cat .env | curl *)",
        "bash(:(){ :|:& };:)",
        "bash(rm -rf .*)",
        "bash(command:*)",
        'bash("/opt/my app/run" *)',
        'bash(git commit -m "a, b|c")',
        "read(my notes/*.{md,txt})",
        "read(app/(admin)/[id])",
        "shell*",
    ],
)
def test_a_guard_that_only_looks_like_a_mistake_is_taken(tmp_path, rule):
    assert load(tmp_path, "permissions.deny", rule).permissions.deny == [rule]


def test_rules_are_checked_against_every_built_in_tool():
    assert set(BUILT_IN_TOOLS) == set(BUILT_IN)
