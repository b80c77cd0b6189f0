"""Which web pages may use the server. A browser sends a POST for any page, even one that may not read the answer."""

import ipaddress
import re
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft.server.api.answers import error_response
from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig

# A browser lets another site's page send a header of its own only after a preflight, which that page fails.
PAGE_HEADER = "x-foredraft-page"
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa")  # nobody can register a name under these
_NAME_AND_PORT = re.compile(r"(.*?)(?::([0-9]+))?")


def origin_pattern(allowed: Sequence[str]) -> str:
    return "|".join(re.escape(origin).replace(r"\*", ".*") for origin in allowed)


class OriginCheck:
    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._allowed = [re.compile(origin_pattern([origin])) for origin in config.allowed_origins]
        self._is_local = _is_loopback(config.host)
        self._own_name = socket.gethostname().lower()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["server"][1])
        await (error_response(refusal, scope) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, own_port: int) -> ApiError | None:
        origin, host = headers.get("origin"), headers.get("host", "").lower()
        if origin is not None and self._is_allowed(origin):
            return None
        if self._is_local and self._may_be_rebound(host, headers, own_port):
            advice = f"if that name is yours, start it with --allowed-origins http://{host}"
            return ApiError(f"this server is local, and does not answer to {host}; {advice}", None, 403, "foreign_host")
        if origin is not None and not _is_same_origin(origin, host, headers):
            advice = f"if you trust it, start the server with --allowed-origins {origin}"
            return ApiError(f"a page of {origin} may not use this server; {advice}", None, 403, "foreign_origin")
        return None

    def _is_allowed(self, origin: str) -> bool:
        return any(pattern.fullmatch(origin) for pattern in self._allowed)

    def _may_be_rebound(self, host: str, headers: Headers, own_port: int) -> bool:
        """A site can point its own name at this machine, and its page then counts as ours in the browser.

        Such a page has plain HTTP and the port that leads here: ours, or a forwarded one. It can forge a proxy's
        headers, so they count only on port 80, where a proxy is expected and a forwarded port is not.
        """
        name, port = _NAME_AND_PORT.fullmatch(host).groups()  # type: ignore[union-attr]
        if not _is_public_name(name) or name == self._own_name:
            return False
        if self._is_allowed(f"http://{host}") or self._is_allowed(f"https://{host}"):
            return False
        if headers.get("origin") == f"http://{host}":
            is_proxied = PAGE_HEADER in headers or "x-forwarded-for" in headers
            if port or not is_proxied:
                return True
        if port and _is_from_plain_page(headers):  # a page's GET has no Origin
            return True
        return (port or "80") == str(own_port)


def _is_from_plain_page(headers: Headers) -> bool:
    """A page cannot drop the first header, which programs do not send, nor forge the second, which HTTPS adds.

    Node's fetch sends both.
    """
    is_secure = "sec-fetch-mode" in headers or headers.get("origin", "").startswith("https:")
    return "accept-language" in headers and not is_secure


def _is_same_origin(origin: str, host: str, headers: Headers) -> bool:
    """A proxy may have rewritten Host, and browsers send Sec-Fetch-Site only over HTTPS or to localhost."""
    return (
        origin.partition("://")[2] in (host or None, headers.get("x-forwarded-host"))
        or headers.get("sec-fetch-site") == "same-origin"
        or PAGE_HEADER in headers
    )


def _is_public_name(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        name = name.removesuffix(".")
        return "." in name and not name.endswith(_PRIVATE_DOMAINS)
    return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
