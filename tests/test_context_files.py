"""Instruction files and skills, as people write and save them."""

import asyncio
import os
import threading

import pytest

from tenure.core import limits
from tenure.core.permissions import Permissions
from tenure.core.skills import parse_skill
from tenure.runner import file_cache
from tenure.runner.context_files import read_skills
from tenure.testing import Call, Reply
from tests.support.chat import Chat, compact
from tests.support.prose import english
from tests.support.shell import Shell
from tests.support.waiting import pid_in

RULE = "Pkg uses tabs."
READ = Call("read", path="pkg/src/a.py")


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def times_shown(chat, text=RULE):
    return str(chat.requests[-1].messages).count(text)


@pytest.fixture
def package(directory):
    save(directory, {"pkg/AGENTS.md": RULE, "pkg/src/a.py": "pass"})


@pytest.mark.parametrize(
    ("written", "description"),
    [
        ("description: Cuts a release. Use when: tagging", "Cuts a release. Use when: tagging"),
        ("description: Fixes bug #12, in C#", "Fixes bug #12, in C#"),
        ("description: [beta] `ship` it", "[beta] `ship` it"),
        ('description: "Quoted: \\"so\\""', 'Quoted: "so"'),
        ('description: "Ship" means tag', '"Ship" means tag'),
        ("description: >-\n  Folded: one\n\n  line", "Folded: one line"),
        ("description:\n\tTabbed. Use when:\n\tlate: yes", "Tabbed. Use when: late: yes"),
        ("description: Wrapped\nby hand", "Wrapped by hand"),
        ("hint: [a] [b]\nDescription:Tight\n# A comment\nmeta:\n  description: no", "Tight"),
        ("license: MIT", "Its first line"),
    ],
)
def test_front_matter_need_not_be_yaml(written, description):
    skill = parse_skill("/skills/folder", f"---\nname: ship\n{written}\n---\n# Its first line")
    assert (skill.name, skill.description, skill.text) == ("ship", description, "# Its first line")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "utf-8-sig", "windows-1252"])
async def test_files_are_read_however_they_were_saved(chat, directory, encoding):
    skill = "\r\n---\r\ndescription: Café “menu”\r\n---\r\nServe."
    files = {"AGENTS.md": "Costs €5.\r\nNaïve.", ".agents/skills/cafe/SKILL.md": skill}
    save(directory, {name: text.encode(encoding) for name, text in files.items()})
    assert (await chat.call(Call("skill", name="cafe")))[0].startswith("Serve.")
    [system] = chat.requests[0].texts("system")
    assert "Costs €5.\nNaïve." in system
    assert "- cafe: Café “menu”" in system


async def test_claude_files_count_where_there_are_no_others(client, model, directory):
    files = {
        ".git/HEAD": "",
        "CLAUDE.md": "Root rules.",
        "app/AGENTS.md": "App rules.",
        "app/CLAUDE.md": "SHADOWED",
        ".claude/skills/ship/SKILL.md": "Tag it.",
        ".claude/skills/tidy/SKILL.md": "SHADOWED",
        ".agents/skills/tidy/SKILL.md": "Sweep.",
    }
    save(directory, files)
    chat = await Chat.create(client, model, directory / "app")
    assert (await chat.call(Call("skill", name="ship")))[0].startswith("Tag it.")
    shown = [
        times_shown(chat, each) for each in ("Root rules.", "App rules.", "Sweep.", "SHADOWED")
    ]
    assert shown == [1, 1, 1, 0]


def test_what_is_unreadable_is_skipped_and_each_run_says_so_once(
    cluster, model, directory, tmp_path
):
    skills = directory / ".agents/skills"
    save(skills, {"good/SKILL.md": "Works.", "binary/SKILL.md": bytes(100), "README.md": "Hi."})
    save(skills, {"empty/SKILL.md": "\n"})
    save(tmp_path, {"outside/SKILL.md": "SECRET"})
    (skills / "linked").symlink_to(tmp_path / "outside")
    (skills / "broken").symlink_to("nowhere")
    (skills / "pipe").mkdir()
    os.mkfifo(skills / "pipe/SKILL.md")
    (directory / "CLAUDE.md").symlink_to(tmp_path / "outside/SKILL.md")
    address = cluster.runners[0].address
    tenure = Shell(tmp_path / "home", directory, TENURE_ADDRESS=address, TENURE_TOKEN=cluster.token)
    for _ in range(2):
        model.script("skipping", Reply(calls=[Call("skill", name="good")]), "done")
        lines = tenure("run", "go", "--session", "skipping").stderr.splitlines()
        assert [line.partition(":")[0] for line in lines if line.startswith("left out")] == [
            f"left out {directory}/CLAUDE.md",
            *(
                f"left out the skill {name}"
                for name in ("binary", "broken", "empty", "linked", "pipe")
            ),
        ]
    assert model.requests[-1].texts("tool")[-1].startswith("Works.")
    assert "SECRET" not in str(model.requests[-1].messages)


@pytest.mark.parametrize(
    "call",
    [READ, Call("write", path="pkg/new/b.py", content=""), Call("bash", command="cd pkg && ls")],
)
async def test_nested_instructions_are_shown_once_the_model_works_there(chat, package, call):
    await chat.call(Call("bash", command="true"))
    assert times_shown(chat) == 0
    for _ in range(2):
        await chat.call(call)
        assert times_shown(chat) == 1
    assert RULE not in chat.requests[-1].texts("system")[0]  # The cached start is as it was.


async def test_nested_instructions_outlast_a_checkpoint_and_follow_their_file(
    new_chat, package, directory
):
    chat = await new_chat(keep_tokens=0)
    await chat.call(READ)
    chat = await chat.fork()  # Whoever runs a fork knows only its log.
    await chat.call(READ)
    assert times_shown(chat) == 1
    await compact(chat)
    chat = await chat.fork()
    await chat.call(READ)
    assert [str(request.messages).count(RULE) for request in chat.requests] == [1, 1]

    (directory / "pkg/AGENTS.md").write_text("Now spaces.")
    await chat.call(READ)
    assert times_shown(chat, "Now spaces.") == 1


async def test_nested_instructions_are_not_repeated_by_a_runner_that_takes_over(
    new_cluster, model, directory, package
):
    cluster = new_cluster(runners=2)
    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        slow = Call("bash", command="cd pkg; echo $$ > ../pid; sleep 600")
        chat.script(Reply(calls=[READ]), Reply(calls=[slow]), Reply(calls=[READ]), "done")
        await chat.prompt(auto_approve=True)
        await pid_in(directory / "pid")
        cluster.runner((await chat.get()).owner_id).kill()
        await chat.settled()
    assert [str(request.messages).count(RULE) for request in chat.requests] == [0, 1, 1, 1]


async def test_nested_instructions_are_shown_when_their_call_brings_on_a_checkpoint(
    new_chat, package
):
    chat = await new_chat(keep_tokens=0)
    chat.script(Reply(english(30_000), calls=[READ]), "done")
    await chat.run()
    assert (await chat.settled()).checkpoint_seq
    assert times_shown(chat) == 1


async def test_nested_instructions_cannot_fill_the_window_or_pass_the_rules(
    client, model, directory
):
    files = {f"p{n}/AGENTS.md": f"Rule {n}. {english(5000, seed=n)}" for n in range(8)}
    files |= {"long/AGENTS.md": english(40_000), "bad/AGENTS.md": bytes(100)}
    save(directory, files | {"private/AGENTS.md": "SECRET", "node_modules/a/AGENTS.md": "SECRET"})
    chat = await Chat.create(client, model, directory, model="scripted/small", agent="ruled")
    for n in range(8):
        await chat.call(Call("glob", pattern="*.py", path=f"p{n}"))
        assert times_shown(chat, f"Rule {n}.") == 1
    await chat.call(Call("bash", command="echo long bad private node_modules/a"))
    assert (times_shown(chat, "too long to show"), times_shown(chat, "SECRET")) == (1, 0)
    left_out = {each.subject for each in (await chat.events("turn_started"))[-1].omissions}
    assert left_out == {f"{directory}/long/AGENTS.md", f"{directory}/bad/AGENTS.md"}


async def test_files_are_read_off_the_loop_and_only_after_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(file_cache, "SETTLED_S", 0)
    cache, threads = file_cache.FileCache(), []

    def load(folder, watched):
        threads.append(threading.current_thread())
        found = read_skills(folder, watched, "/", Permissions("/", "/nowhere"))
        return [skill.text for skill in found.skills]

    def without_waiting():
        with pytest.raises(StopIteration) as ended:
            cache.get(load, f"{tmp_path}/skills").send(None)
        return ended.value.value

    assert without_waiting() is None
    (tmp_path / "skills/a").mkdir(parents=True)
    for text in ("One.", "Another."):
        assert await cache.get(load, f"{tmp_path}/skills") != [text]
        save(tmp_path, {"skills/a/SKILL.md": text})
        at_once = await asyncio.gather(*(cache.get(load, f"{tmp_path}/skills") for _ in range(5)))
        assert at_once == [[text]] * 5
        assert without_waiting() == [text]
    assert len(threads) == 3
    assert threading.current_thread() not in threads


async def test_no_number_of_skills_stops_a_run(chat, directory):
    skill = f"---\ndescription: {'word ' * 200}\n---\nDo it."
    save(directory, {f".agents/skills/s{n:04}/SKILL.md": skill for n in range(3000)})
    assert (await chat.call(Call("skill", name="s0000")))[0].startswith("Do it.")
    [system] = chat.requests[0].texts("system")
    assert "- s0000: word" in system and len(system) < 2 * limits.INSTRUCTION_BYTES
    unread, unlisted = (await chat.events("turn_started"))[0].omissions
    assert "from s1000 on" in unread.subject and "256 KiB" in unlisted.reason


@pytest.mark.parametrize(
    "command",
    ['cd "my pkg" && ls', "cd my\\ pkg", "ls 'my pkg'/src", """sh -c 'echo --dir="my pkg"'"""],
)
async def test_a_quoted_folder_in_a_command_gives_its_instructions(chat, directory, command):
    save(directory, {"my pkg/AGENTS.md": RULE})
    await chat.call(Call("bash", command=command))
    assert times_shown(chat) == 1


async def test_a_skill_that_only_a_person_may_start_is_not_offered(chat, directory):
    text = "---\ndescription: Does {}.\ndisable-model-invocation: {}\n---\nSteps."
    save(directory, {".claude/skills/ship/SKILL.md": text.format("shipping", "True # risky")})
    save(directory, {".claude/skills/lint/SKILL.md": text.format("linting", "false")})
    [result] = await chat.call(Call("skill", name="ship"))
    assert "no such skill. On offer: lint." in result
    assert (times_shown(chat, "Does shipping"), times_shown(chat, "Does linting")) == (0, 1)
