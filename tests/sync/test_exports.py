"""`tenure sync export` and `import`."""

import json

import pytest

from tenure.client import TenureError, exports
from tenure.testing import Call


@pytest.fixture
async def lines(laptop, chat):
    await chat.call(Call("bash", command=r"printf 'é\0\342\200\250'; seq 20000"))
    frames = [frame async for frame in laptop.syncing.history()]
    return [*(line for frame in frames for line in exports.lines_of(frame)), exports.END]


def events_in(data):
    frames = exports.frames_in(data.splitlines())
    return [event for frame in frames for batch in frame.batches for event in batch.events]


async def test_importing_again_adds_only_what_is_new(laptop, cloud, chat, tmp_path):
    here, there, file = laptop.shell(tmp_path), cloud.shell(tmp_path), tmp_path / "export.jsonl"
    for _ in range(2):
        await chat.call(Call("bash", command="seq 300000"))
        file.write_text(here("sync", "export", chat.id).stdout)
        assert there("sync", "import", str(file)).stdout == f"{chat.id}\n"
    moved = chat.through(cloud.sessions)
    assert await moved.events() == await chat.events()
    exported = map(json.loads, file.read_text().splitlines())
    assert [line for line in exported if "seq" in line] == here.json("log", chat.id)

    there("sync", "steal", chat.id, "--force")
    assert await moved.call(Call("recall", query="299999"))
    assert "299999" in chat.requests[-1].texts("tool")[-1]
    assert "no session" in here.refuses("sync", "export", "unknown")


async def test_a_cut_off_export_changes_nothing(cloud, lines, tmp_path):
    text = b"".join(lines[:-1]).decode()
    refusal = cloud.shell(tmp_path).refuses("sync", "import", "-", input=text)
    assert f"line {len(lines)}: the export is cut off" in refusal
    assert not cloud.cluster.sql("select 1 from session")


async def test_an_export_is_read_however_it_is_saved_and_damage_has_its_line(chat, lines):
    respaced = [json.dumps(json.loads(line), sort_keys=True).encode() for line in lines]
    assert events_in(b"\xef\xbb\xbf" + b"\r\n\r\n".join(respaced)) == await chat.events()

    for index, line in enumerate(lines[:-2]):
        changed = line.replace(b'":"', b'":"x', 1)
        for damage in ([line[:-20] + b"\n"], [changed], [], [b"[]\n"], [b"\xff\n"]):
            with pytest.raises(TenureError, match=f"line {index + 1}:"):
                events_in(b"".join([*lines[:index], *damage, *lines[index + 1 :]]))
    with pytest.raises(TenureError, match="empty"):
        events_in(b"")
