"""From what a client attaches to files that can be stored."""

import asyncio
from collections.abc import Sequence
from urllib.parse import unquote

import httpx

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.core.files import file_of
from tenure.core.permissions import is_within
from tenure.hosting.config import AttachmentsConfig

FETCH_S = 20


async def take_attachments(
    attachments: Sequence[pb.Attachment], config: AttachmentsConfig
) -> tuple[list[pb.File], list[bytes]]:
    """A remote file is fetched now and stored, so that the log alone rebuilds each request."""
    limits.check_attachments([len(attachment.data) for attachment in attachments])
    files: list[pb.File] = []
    contents: list[bytes] = []
    for attachment in attachments:
        data, uri = attachment.data, ""
        if attachment.HasField("uri"):
            url = _allowed(attachment.uri, config)
            uri = _public(url)
            data = await _fetch(url, [len(content) for content in contents])
        files.append(await asyncio.to_thread(file_of, attachment.name, data, uri))
        contents.append(data)
    limits.check_attachments([len(content) for content in contents])
    return files, contents


def _allowed(uri: str, config: AttachmentsConfig) -> httpx.URL:
    try:
        url = httpx.URL(uri)
    except httpx.InvalidURL:
        raise _refused("an attachment's uri is not a URL") from None
    path = unquote(url.path)  # Twice in all, as some servers decode twice.
    for prefix in (httpx.URL(str(each)) for each in config.allow_urls):
        same_server = (url.scheme, url.netloc) == (prefix.scheme, prefix.netloc)
        if same_server and is_within(path, prefix.path) and ".." not in path:
            return url
    raise _refused(f"{_public(url)} is not under any of attachments.allow_urls")


async def _fetch(url: httpx.URL, sizes_so_far: list[int]) -> bytes:
    """It follows no redirect, which could lead anywhere."""
    data = bytearray()
    try:
        async with (
            asyncio.timeout(FETCH_S),
            httpx.AsyncClient(timeout=None, headers={"accept-encoding": "identity"}) as client,
            client.stream("GET", url) as response,
        ):
            if response.status_code != httpx.codes.OK:
                raise _refused(f"{_public(url)} answered with HTTP {response.status_code}")
            async for chunk in response.aiter_raw():
                data += chunk
                limits.check_attachments([*sizes_so_far, len(data)])
    except (httpx.HTTPError, TimeoutError) as error:
        raise _refused(f"{_public(url)} could not be fetched: {type(error).__name__}") from None
    return bytes(data)


def _public(url: httpx.URL) -> str:
    """A query or a user name may be a credential."""
    return str(url.copy_with(query=None, fragment=None, userinfo=b""))[:1000]


def _refused(message: str) -> TenureError:
    return TenureError(pb.ERROR_REASON_ATTACHMENT_REFUSED, message)
