"""Images by URL, from the hosts that the server's owner has named and no others."""

import asyncio
import base64
import http.client
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig
from foredraft.tasks.task import Chat

_SECONDS = 15
_CHUNK_BYTES = 1 << 16
_FETCHERS = ThreadPoolExecutor(8)  # of their own, or a slow host would hold up the parsing of large bodies


async def inline_images(chat: Chat, config: ServerConfig, hold: Callable[[int], None]) -> None:
    """Replaces each http(s) URL with a data: URL. Together they may be as large as a body, and `hold` counts them."""
    loop = asyncio.get_running_loop()
    bytes_left, deadline = config.max_body_bytes, time.monotonic() + _SECONDS
    for number, part in enumerate(chat.image_parts, 1):
        if isinstance(part["image_url"], str):
            part["image_url"] = {"url": part["image_url"]}
        if (url := part["image_url"]["url"]).lower().startswith(("http:", "https:")):
            try:
                content = await loop.run_in_executor(_FETCHERS, _fetch, url, config, bytes_left, deadline)
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise ApiError(f"image {number} cannot be fetched: {error}", "messages") from error
            hold(len(content))
            bytes_left -= len(content)
            part["image_url"]["url"] = f"data:;base64,{base64.b64encode(content).decode()}"


def _fetch(url: str, config: ServerConfig, most_bytes: int, deadline: float) -> bytes:
    """A redirect is not followed, as it could lead anywhere."""
    parts = urlsplit(url)
    if parts.netloc.lower() not in map(str.lower, config.allowed_media_domains) or not parts.hostname:
        raise ValueError("its host is not in --allowed-media-domains; send it as a data: URL")
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection, content = kind(parts.netloc, timeout=_SECONDS), bytearray()
    try:
        connection.request("GET", parts._replace(scheme="", netloc="", fragment="").geturl() or "/")
        response = connection.getresponse()
        if response.status != http.client.OK:
            raise ValueError(f"its host answered {response.status}")
        while chunk := response.read1(_CHUNK_BYTES):
            content += chunk
            if len(content) > most_bytes:
                raise ValueError("it is larger than --max-body-bytes allows")
            if time.monotonic() > deadline:
                raise ValueError(f"it took more than {_SECONDS} seconds")
    finally:
        connection.close()
    return bytes(content)
