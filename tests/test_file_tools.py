"""`read`, `write`, `edit` and `grep` on files as users save them."""

import codecs
import errno
import os
import re

import pytest

from tenure.runner.tools import page_cache
from tenure.runner.tools.text_files import BLOCK
from tenure.testing import Call
from tests.test_encoding import FORMS
from tests.test_tools import make


async def test_each_tool_keeps_a_file_in_the_form_that_it_was_saved_in(chat, directory):
    def saved(text):
        text = text.replace("\n", "\r\n")
        return {str(n): bom + text.encode(encoding) for n, (bom, encoding) in enumerate(FORMS)}

    def on_disk():
        return {name: (directory / name).read_bytes() for name in names}

    make(directory, names := saved("café\nprice €5\n"))
    found, *texts = await chat.call(
        Call("grep", pattern="^price €.$"), *(Call("read", path=name) for name in names)
    )
    assert found == "\n".join(f"{name}:2:price €5" for name in names)
    assert texts.pop(1).endswith(
        "€5\r\n\n[The file is not valid UTF-8, and is shown as windows-1252.]"
    )
    assert set(texts) == {"café\r\nprice €5\r\n"}

    await chat.call(*(Call("edit", path=name, old="é\nprice", new="és\n\ncafé") for name in names))
    assert on_disk() == saved("cafés\n\ncafé €5\n")
    await chat.call(*(Call("write", path=name, content="€5\n") for name in names))
    assert on_disk() == saved("€5\n")


async def test_text_that_an_encoding_lacks_never_leaves_a_file_in_two(chat, directory):
    make(directory, dict.fromkeys("ab", b"caf\xe9\r\n"))
    edited, written = await chat.call(
        Call("edit", path="a", old="caf", new="→"), Call("write", path="b", content="é→\n")
    )
    assert edited.startswith("Error: a was not changed: it is in windows-1252")
    assert (directory / "a").read_bytes() == b"caf\xe9\r\n"
    assert "now UTF-8" in written
    assert (directory / "b").read_bytes() == "é→\r\n".encode()


async def test_a_path_that_names_a_folder_makes_no_file(chat, directory):
    results = await chat.call(*(Call("write", path=path, content="") for path in ("a/", "b/.")))
    assert all("names a folder" in result for result in results)
    assert not (directory / "a").exists()
    assert not (directory / "b").exists()


async def test_a_file_of_many_blocks_is_read_in_its_encoding(chat, directory):
    line = "é" * 999 + "\n"
    lines = BLOCK // len(line) + 1
    text = line * lines + "naïve\n"
    files = {"wide": codecs.BOM_UTF16_LE + text.encode("utf-16le"), "old": text.encode("cp1252")}
    make(directory, files | {"late": text.encode() + b"na\xefve\n"})
    found, wide, late = await chat.call(
        Call("grep", pattern="naïve"),
        Call("read", path="wide", offset=lines + 1),
        Call("read", path="late", offset=lines + 2),
    )
    assert found.split("\n") == [
        *(f"{name}:{lines + 1}:naïve" for name in ("late", "old", "wide")),
        "[Not searched, bytes that do not fit the file's encoding: late]",
    ]
    assert wide == "naïve\n"
    assert late.endswith("stands for bytes that are not utf-8.]")


async def test_a_very_long_line_is_read_to_its_end(chat, directory):
    line = "".join(f"{n}é," for n in range(17_000))
    make(directory, {"f": f"first\n{line}"})
    parts, place = [], {"offset": 2}
    while place:
        [result] = await chat.call(Call("read", path="f", **place))
        part, _, notice = result.partition("\n")
        parts.append(part)
        place = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", notice)}
    assert "".join(parts) == line
    [past] = await chat.call(Call("read", path="f", column=9))
    assert past == "Error: line 1 of f has fewer than 9 characters"


async def test_a_near_miss_reaches_the_model_with_its_white_space(chat, directory):
    make(directory, {"f": "if ready:\n\tstart()\n"})
    [result] = await chat.call(Call("edit", path="f", old="if ready:\n    start()", new=""))
    assert result.startswith("Error: `old` does not occur in f.")
    assert "line 1:\nif ready:\n\tstart()\n" in result


async def test_lines_that_end_in_a_lone_carriage_return_are_lines(chat, directory):
    make(directory, {"f": "one\rtwo\r"})
    results = await chat.call(Call("grep", pattern="^two$"), Call("read", path="f", offset=2))
    assert results == ["f:2:two", "two\n"]
    await chat.call(Call("write", path="f", content="a\nb\n"))
    assert (directory / "f").read_bytes() == b"a\rb\r"


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="only Linux reads without waiting")
def test_only_a_small_file_that_is_all_in_memory_is_read_on_the_loop(tmp_path, monkeypatch):
    # The kernel's answers are scripted, because no test can be sure of what it has in memory.
    answers = [4, 2, OSError(errno.EAGAIN, ""), 4, OSError(errno.EOPNOTSUPP, ""), 4]

    def preadv(descriptor, buffers, offset, flags):
        assert flags == os.RWF_NOWAIT
        if isinstance(answer := answers.pop(0), OSError):
            raise answer
        return os.readv(descriptor, [memoryview(buffers[0])[:answer]])

    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(page_cache, "_unsupported_devices", set())
    make(tmp_path, {"small": "text", "large": bytes(page_cache.SMALL_BYTES + 1)})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("small")
    for name in ("large", "pipe", "link", "missing"):
        assert page_cache.read_if_cached(str(tmp_path / name)) is None
    read = [page_cache.read_if_cached(str(tmp_path / "small")) for _ in range(6)]
    assert read == [b"text", None, None, b"text", None, None]
    assert answers == [4]  # A file system that has no such reads is not tried again.
