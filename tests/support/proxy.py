"""A TCP proxy on loopback whose connections a test can cut."""

import asyncio
from contextlib import suppress


class Proxy:
    """`target` is `host:port` or the path of a socket."""

    def __init__(self, target):
        self._target = target
        self._writers = set()
        self._flowing = asyncio.Event()
        self._flowing.set()
        self.refusing = False
        self.lose_answer_to = None  # Cut the next connection that sends these bytes, at its answer.

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        self.mend()

    def cut(self):
        """Close every connection, and refuse new ones until `mend`."""
        self.refusing = True
        for writer in self._writers:
            writer.transport.abort()

    def stall(self):
        """Pass nothing on until `mend`, and close nothing."""
        self._flowing.clear()

    def mend(self):
        self.refusing = False
        self._flowing.set()

    async def _serve(self, down_reader, down_writer):
        writers, doomed = {down_writer}, False

        async def pump(reader, writer):
            nonlocal doomed
            with suppress(OSError):
                while data := await reader.read(2**16):
                    await self._flowing.wait()
                    if writer is down_writer and doomed:
                        break
                    if (
                        writer is not down_writer
                        and self.lose_answer_to
                        and self.lose_answer_to in data
                    ):
                        doomed, self.lose_answer_to = True, None
                    if writer.is_closing():
                        break
                    writer.write(data)
                    await writer.drain()
            for each in writers:
                each.transport.abort()

        with suppress(OSError, asyncio.CancelledError):
            if self._target.startswith("/"):
                up_reader, up_writer = await asyncio.open_unix_connection(self._target)
            else:
                up_reader, up_writer = await asyncio.open_connection(*self._target.split(":"))
            writers.add(up_writer)
            self._writers |= writers
            if not self.refusing:
                await asyncio.gather(pump(down_reader, up_writer), pump(up_reader, down_writer))
        self._writers -= writers
        for writer in writers:
            writer.transport.abort()


def through(proxy, database_url):
    """The same database, reached by way of the proxy."""
    return f"postgresql://tenure@{proxy.address}/{database_url.split('?')[0].rpartition('/')[2]}"
