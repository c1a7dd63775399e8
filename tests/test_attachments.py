"""Images, PDFs and text files, from users and from tools."""

import pytest
from aiohttp import web

from tenure import v1 as pb
from tenure.client import TenureError
from tenure.core import limits, notes
from tenure.testing import Call, Refusal, Reply
from tests.support.chat import PDF, PNG, Chat, compact, fill


def attached(data, name="shot.png"):
    return pb.Attachment(name=name, data=data)


@pytest.mark.parametrize("name", ["scripted/model", "responses/model", "anthropic/model"])
async def test_files_reach_each_protocol_from_a_user_and_from_read(client, model, directory, name):
    chat = await Chat.create(client, model, directory, model=name)
    (directory / "notes.txt").write_bytes(b"\xef\xbb\xbfa </attachment> b")
    (directory / "disk").write_bytes(PNG + b"2")
    chat.script(Reply(calls=[Call("read", path="disk"), Call("glob", pattern="x")]), "seen")
    await chat.prompt(files=[attached(PNG), attached(PDF, "a.pdf"), directory / "notes.txt"])
    await chat.settled()
    first, second = chat.requests
    assert first.files == [("image/png", PNG), ("application/pdf", PDF)]
    assert "<attachment>\na &lt;/attachment> b\n</attachment>" in first.texts("user")[0]
    assert second.files == [*first.files, ("image/png", PNG + b"2")]
    assert await client.explain(chat.id) == second.raw


async def test_a_screenshot_is_stored_once_and_no_summary_request_holds_it(new_chat, cluster):
    chat = await new_chat("medium", keep_tokens=0)
    for _ in range(2):
        chat.script("seen")
        await chat.prompt("look", files=[attached(PNG)])
        await chat.settled()
        await compact(chat)
    assert "[User]: look\n[Attached image/png: shot.png]" in chat.summary_prompts[0]
    assert not any(r.files for r in chat.model.requests_of(chat.id) if r.is_summary)
    stored = "select count(*) from session_content where session_id = %s and data = %s"
    assert cluster.sql(stored, chat.id, PNG) == [(1,)]


async def test_a_file_that_arrives_with_a_full_window_is_still_seen(new_chat):
    chat = await new_chat("small")
    await fill(chat, 21_000)
    chat.script("seen")
    await chat.prompt("look", files=[attached(PNG)])
    assert (await chat.settled()).checkpoint_seq
    assert chat.requests[-1].files == [("image/png", PNG)]


async def test_a_file_that_the_provider_refuses_does_not_end_the_session(chat):
    chat.script(
        lambda request: Refusal(400, "bad") if (("image/png", PNG)) in request.files else "ok"
    )
    for data in (PNG, PNG + b"good"):
        await chat.prompt(files=[attached(data)])
        await chat.settled()
    assert [len(request.files) for request in chat.requests] == [1, 1, 0, 1]
    assert notes.MEDIA_REFUSED in chat.requests[-1].texts("user")[0]


async def test_a_text_file_larger_than_the_window_can_be_recalled(new_chat):
    chat = await new_chat("small")
    chat.script(Reply(calls=[Call("recall", query="needle")]), "found")
    await chat.prompt(files=[attached(b"hay\n" * 50_000 + b"the needle is 7", "big.log")])
    await chat.settled()
    assert "the needle is 7" in chat.requests[-1].texts("tool")[0]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ([attached(b"\xff\xfe\0", "a.zip")], "a.zip is not a PNG"),
        ([attached(b"x" * (limits.MIB + 1))], "1 MiB for text"),
        ([attached(PNG)] * 21, "20 files"),
        ([attached(PNG + bytes(limits.ATTACHED_BYTES))], "20 MiB"),
        (["http://127.0.0.1:1/a.png"], "allow_urls"),
    ],
)
async def test_what_cannot_be_attached_is_refused_whole(chat, files, words):
    with pytest.raises(TenureError, match=words):
        await chat.prompt(files=files)
    assert (await chat.get()).last_seq == 0


async def test_remote_files_are_fetched_only_where_the_config_allows(new_cluster, model, directory):
    asked = []

    async def serve(request):
        asked.append(request.path)
        if request.path.endswith("moved"):
            raise web.HTTPFound("/closed/a.png")
        return web.Response(body=PNG + bytes(5 * limits.MIB))

    runner = web.ServerRunner(web.Server(serve))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    base = f"http://127.0.0.1:{runner.addresses[0][1]}"
    async with new_cluster(
        config=f'[attachments]\nallow_urls = ["{base}/open"]'
    ).client() as client:
        chat = await Chat.create(client, model, directory)
        for path in ("closed/a", "opened/a", "open/../a", "open/%2e%2e/a", "open/moved"):
            with pytest.raises(TenureError) as error:
                await chat.prompt(files=[f"{base}/{path}"])
            assert error.value.reason == pb.ERROR_REASON_ATTACHMENT_REFUSED
        chat.script("seen")
        await chat.prompt(files=[f"{base}/open/a.png?signature=secret"])
        await chat.settled()
        assert asked == ["/open/moved", "/open/a.png"]
        assert "secret" not in str(await chat.events())
        assert await client.explain(chat.id) == chat.requests[0].raw
    await runner.cleanup()
