"""One streamed request to a provider, under deadlines."""

import asyncio
import urllib.request
from contextlib import suppress
from functools import lru_cache, partial

import aiohttp
import httpx
from yarl import URL

from tenure.core import limits
from tenure.hosting.config import ProviderConfig
from tenure.hosting.models import LOOPBACK, Model
from tenure.llm.catalogue import listing_of
from tenure.llm.draft import Draft
from tenure.llm.errors import ModelError, NoSuchRoute, refusal
from tenure.llm.pacing import Pacer
from tenure.llm.protocols import PROTOCOLS
from tenure.llm.protocols.base import Decoder

CONNECT_TIMEOUT_S = 10
# After the last event, how long to wait for the body's end, so that the connection can be kept.
LINGER_S = 0.2
ERROR_BODY_BYTES = 64 * limits.KIB


class Providers:
    """On aiohttp itself: httpx would add to each step's cost, and hides the socket from `Pacer`."""

    def __init__(self) -> None:
        self._pacer = Pacer()
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=30, ssl=httpx.create_ssl_context()
            ),
            cookie_jar=aiohttp.DummyCookieJar(),  # Sessions must not share any.
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S),
        )

    async def stream(
        self, model: Model, protocol_name: str, session_id: str, body: bytes, draft: Draft
    ) -> None:
        """Fill `draft` until the answer ends or is too large, or raise `ModelError`."""
        protocol = PROTOCOLS[protocol_name]
        url, proxy = _route(str(model.provider.base_url), protocol.path)
        headers = {
            "content-type": "application/json",
            "accept": "text/event-stream",
            "accept-encoding": "identity",
            "user-agent": "tenure",
            "x-session-affinity": session_id,
            "X-Session-Id": session_id,
        }
        headers |= protocol.headers(model.key)
        headers |= {name.lower(): value for name, value in model.settings.headers.items()}
        decoder, price = protocol.decoder(draft), listing_of(model).price
        try:
            async with (
                asyncio.timeout(model.provider.first_event_timeout_s) as deadline,
                await self._send(url, proxy, headers, body) as response,
            ):
                await _check(response)
                with self._pacer.counting():
                    await self._read(response, decoder, draft, deadline, model.provider)
            if not draft.too_large:
                decoder.end()
        except (TimeoutError, aiohttp.ClientError) as error:
            if not decoder.done:
                raise _transport_error(error, url) from None
            decoder.end()
        finally:
            if price and (model.settings.price or not draft.usage.cost_usd):
                draft.usage.cost_usd = price(draft.usage)

    async def aclose(self) -> None:
        await self._http.close()

    async def _send(
        self, url: URL, proxy: str | None, headers: dict[str, str], body: bytes
    ) -> aiohttp.ClientResponse:
        post = partial(
            self._http.post, url, data=body, headers=headers, proxy=proxy, allow_redirects=False
        )
        try:
            return await post()
        except TimeoutError:
            raise
        except aiohttp.ClientConnectionError:  # Most often a kept one, which the server has closed.
            return await post()

    async def _read(
        self,
        response: aiohttp.ClientResponse,
        decoder: Decoder,
        draft: Draft,
        deadline: asyncio.Timeout,
        provider: ProviderConfig,
    ) -> None:
        now, idle_s = asyncio.get_running_loop().time, provider.idle_timeout_s
        moved_at, reads = 0.0, 0
        while chunk := await response.content.readany():
            if decoder.done:
                continue
            moved, reads = decoder.feed(chunk), reads + 1
            if draft.too_large:
                return
            if decoder.done:
                if not response.content.at_eof():
                    deadline.reschedule(now() + LINGER_S)
                continue
            # Moving a timer costs more than reading a delta, so it moves in steps.
            if moved and now() - moved_at > idle_s / 20:
                moved_at = now()
                deadline.reschedule(moved_at + idle_s * 1.05)
            elif not moved and decoder.at_work:
                latest = moved_at + max(provider.ping_timeout_s, idle_s) * 1.05
                deadline.reschedule(min(now() + idle_s, latest))
            if (
                self._pacer.pays(reads, len(chunk))
                and (held := response.connection)
                and held.transport
            ):
                self._pacer.pause(held.transport)


@lru_cache
def _route(base_url: str, path: str) -> tuple[URL, str | None]:
    """The endpoint, and the proxy that the environment names for it."""
    base = URL(base_url, encoded=True)
    url = base.with_path(base.raw_path.rstrip("/") + path, encoded=True, keep_query=True).with_user(
        None
    )
    direct = url.host in LOOPBACK or urllib.request.proxy_bypass(url.host or "")
    return url, None if direct else urllib.request.getproxies().get(url.scheme)


async def _check(response: aiohttp.ClientResponse) -> None:
    content_type = response.headers.get("content-type", "")
    if response.status == 200 and not content_type.startswith(("application/json", "text/html")):
        return
    body = b""
    with suppress(aiohttp.ClientError):
        async for chunk in response.content.iter_any():
            if len(body := body + chunk) > ERROR_BODY_BYTES:
                break
    if response.status == 200:
        text = body.decode(errors="replace")
        raise NoSuchRoute(f"the answer is {content_type}, not a stream; check base_url: {text}")
    raise refusal(response.status, response.headers, body)


def _transport_error(error: Exception, url: URL) -> ModelError:
    where = url.host_port_subcomponent
    if isinstance(error, TimeoutError):
        return ModelError(f"{where} sent nothing before the deadline", transient=True)
    # The whole of some errors has the URL, whose query may hold a key.
    cause = error.message if isinstance(error, aiohttp.ClientResponseError) else error
    return ModelError(f"the connection to {where} failed: {cause}", transient=True)
