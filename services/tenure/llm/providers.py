"""One streamed request to a provider, under deadlines."""

import asyncio
import urllib.request
from contextlib import aclosing, suppress
from functools import lru_cache

import httpx
from httpx_aiohttp import AiohttpTransport

from tenure.core import limits
from tenure.hosting.models import LOOPBACK, Model
from tenure.llm.draft import Draft
from tenure.llm.errors import ModelError, refusal
from tenure.llm.prices import Prices
from tenure.llm.protocols import PROTOCOLS
from tenure.llm.protocols.base import Decoder

CONNECT_TIMEOUT_S = 10
# After the last event, how long to wait for the body's end, so that the connection can be kept.
LINGER_S = 0.2
ERROR_BODY_BYTES = 64 * limits.KIB


class Providers:
    """Calls httpx's transport directly: a client would add cost, and cookies shared by sessions."""

    def __init__(self) -> None:
        self._transports: dict[str | None, AiohttpTransport] = {}
        self.prices = Prices()

    async def stream(self, model: Model, session_id: str, body: bytes, draft: Draft) -> None:
        """Fill `draft` until the answer ends or is too large, or raise `ModelError`."""
        protocol = PROTOCOLS[model.provider.protocol]
        url, proxy = _route(str(model.provider.base_url), protocol.path)
        headers = {
            "content-type": "application/json",
            "accept": "text/event-stream",
            "user-agent": "tenure",
            "x-session-affinity": session_id,
            "X-Session-Id": session_id,
        }
        headers |= protocol.headers(model.key)
        headers |= {name.lower(): value for name, value in model.settings.headers.items()}
        timeouts = {"timeout": {"connect": CONNECT_TIMEOUT_S}}
        request = httpx.Request("POST", url, headers=headers, content=body, extensions=timeouts)
        decoder, price = protocol.decoder(draft), await self.prices.of(model)
        try:
            async with asyncio.timeout(model.provider.first_event_timeout_s) as deadline:
                response = await _send(self._transport(proxy), request)
                async with aclosing(response):
                    await _check(response)
                    await _read(response, decoder, draft, deadline, model.provider.idle_timeout_s)
            if not draft.too_large:
                decoder.end()
        except (TimeoutError, httpx.HTTPError) as error:
            if not decoder.done:
                raise _transport_error(error, url) from None
            decoder.end()
        finally:
            if price:
                draft.usage.cost_usd = price(draft.usage)

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    def _transport(self, proxy: str | None) -> AiohttpTransport:
        if proxy not in self._transports:
            self._transports[proxy] = AiohttpTransport(
                limits=httpx.Limits(max_connections=None, keepalive_expiry=30),
                proxy=httpx.Proxy(proxy) if proxy else None,
            )
        return self._transports[proxy]


@lru_cache
def _route(base_url: str, path: str) -> tuple[httpx.URL, str | None]:
    """The endpoint, and the proxy that the environment names for it."""
    base = httpx.URL(base_url)
    url = base.copy_with(path=base.path.rstrip("/") + path)
    direct = url.host in LOOPBACK or urllib.request.proxy_bypass(url.host)
    return url, None if direct else urllib.request.getproxies().get(url.scheme)


async def _send(transport: AiohttpTransport, request: httpx.Request) -> httpx.Response:
    try:
        return await transport.handle_async_request(request)
    except httpx.ConnectError:  # Most often a kept connection, which the server has since closed.
        return await transport.handle_async_request(request)


async def _check(response: httpx.Response) -> None:
    content_type = response.headers.get("content-type", "")
    if response.status_code == 200 and not content_type.startswith(
        ("application/json", "text/html")
    ):
        return
    body = b""
    with suppress(httpx.HTTPError):
        async for chunk in response.aiter_bytes():
            if len(body := body + chunk) > ERROR_BODY_BYTES:
                break
    if response.status_code == 200:
        start = body[:300].decode(errors="replace")
        raise ModelError(f"the answer is {content_type}, not a stream; check base_url: {start}")
    raise refusal(response.status_code, response.headers, body)


async def _read(
    response: httpx.Response,
    decoder: Decoder,
    draft: Draft,
    deadline: asyncio.Timeout,
    idle_s: float,
) -> None:
    now = asyncio.get_running_loop().time
    moved_at = 0.0
    assert isinstance(response.stream, httpx.AsyncByteStream)
    async for chunk in response.stream:
        if decoder.done:
            continue
        moved = decoder.feed(chunk)
        if draft.too_large:
            return
        if decoder.done:
            deadline.reschedule(now() + LINGER_S)
        # Moving a timer costs more than reading a delta, so it moves in steps.
        elif moved and now() - moved_at > idle_s / 20:
            moved_at = now()
            deadline.reschedule(moved_at + idle_s * 1.05)


def _transport_error(error: Exception, url: httpx.URL) -> ModelError:
    where = url.netloc.decode()
    if isinstance(error, TimeoutError):
        return ModelError(f"{where} sent nothing before the deadline", transient=True)
    return ModelError(f"the connection to {where} failed: {error}", transient=True)
