"""Many slow streams at once, which are read a frame at a time, end as they would alone."""

import asyncio
import json
import ssl

import pytest
import trustme

from tenure import v1 as pb
from tenure.llm.pacing import AFTER_READS, MANY_STREAMS
from tenure.testing import Call, Gate, Reply
from tests.support.chat import Chat

WORDS = [f"{number} " for number in range(3 * AFTER_READS)]
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\nconnection: close\r\n\r\n"
UNTIL_CLOSED = b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n"


async def test_each_goes_on_or_fails_by_itself(client, model, directory):
    slowly, said = [piece for word in WORDS for piece in (word, 0.015)], "".join(WORDS)
    chats = [await Chat.create(client, model, directory) for _ in range(2 * MANY_STREAMS)]
    cut, malformed, interrupted, *whole = chats
    cut.script(Reply(*slowly, cut=True), "end")
    malformed.script(Reply(*slowly, b"data: {\n\n", Gate()), "end")
    interrupted.script(Reply(*slowly * 1000))
    for chat in whole:
        chat.script(Reply(*slowly, calls=[Call("glob", pattern="x")]), Reply(*slowly, "end"))

    async def interrupt():
        await interrupted.prompt()
        await interrupted.until(lambda update: WORDS[-1] in update.delta.text)
        return (await client.interrupt(interrupted.id)).status

    runs = [chat.run() for chat in (cut, malformed, *whole)]
    status, *texts = await asyncio.gather(interrupt(), *runs)
    assert status == pb.STATUS_INTERRUPTED
    assert texts == [f"{said}end"] * 2 + [f"{said}{said}end"] * len(whole)


def event(text):
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}).encode()


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


# By name: the head, the framing of an event, and what follows the last.
ENDINGS = {
    "last-chunk": (CHUNKED, chunk, chunk(b"")),
    "no-last-chunk": (CHUNKED, chunk, b""),
    "no-chunks": (UNTIL_CLOSED, bytes, b""),
}


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_no_text_is_lost_however_the_server_hangs_up(
    new_cluster, model, directory, tmp_path, scheme
):
    together = asyncio.Barrier(len(ENDINGS) * MANY_STREAMS)

    async def answer(reader, writer):
        request = await reader.readuntil(b'"go"}]}')
        head, frame, tail = ENDINGS[json.loads(request.partition(b"\r\n\r\n")[2])["model"]]
        await together.wait()
        writer.write(head)
        for word in WORDS:
            await asyncio.sleep(0.015)  # A model's pace: several deltas to a frame.
            writer.write(frame(event(word)))
        writer.write(frame(b"data: [DONE]\n\n") + tail)
        writer.close()

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    secured = tls if scheme == "https" else None
    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=secured) as server:
        url = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        config = f'[providers.raw]\nbase_url = "{url}"\nmax_attempts = 1\n'
        cluster = new_cluster(config=config, environment={"SSL_CERT_FILE": str(trusted)})
        async with cluster.client() as client:
            names = [*ENDINGS] * MANY_STREAMS
            chats = [await Chat.create(client, model, directory, model=f"raw/{n}") for n in names]
            texts = await asyncio.gather(*(chat.run() for chat in chats))
            assert {
                n for n, text in zip(names, texts, strict=True) if text != "".join(WORDS)
            } == set()
            for chat in chats:
                await chat.settled()
