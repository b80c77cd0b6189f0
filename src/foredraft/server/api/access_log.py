"""One line for each request. Every word in it is ours or a number, so it holds no text or key, and cannot be forged."""

import ipaddress
import logging
import time
from collections.abc import Collection
from http import HTTPMethod, HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.server.api.generation import Generation
from foredraft.server.api.origins import PAGE_HEADER

_log = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # nginx's status for it

_Fields = dict[str, object]


class AccessLog:
    """Finds in a request's state the `refusal` or the `generation` that it led to."""

    def __init__(self, app: ASGIApp, polled_paths: Collection[str]) -> None:
        self._app = app
        self._polled_paths = polled_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(receive, send)
        scope.setdefault("state", {})  # which copies of the scope share
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            self._write(scope, exchange)

    def _write(self, scope: Scope, exchange: "_Exchange") -> None:
        generation: Generation | None = scope["state"].get("generation")
        status = _status(exchange, generation)
        level = self._level(scope, status)
        if not _log.isEnabledFor(level):
            return
        refusal = scope["state"].get("refusal")
        fields = _request_fields(scope) | {"status": status, "error": refusal and refusal.code}
        if generation:
            fields |= _reply_fields(generation, exchange.began_at)
        fields["seconds"] = f"{time.monotonic() - exchange.began_at:.3f}"
        _log.log(level, " ".join(f"{name}={value}" for name, value in fields.items() if value is not None))

    def _level(self, scope: Scope, status: int) -> int:
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return logging.ERROR
        headers = Headers(scope=scope)
        is_pages_poll = scope["path"] == "/v1/models" and PAGE_HEADER in headers
        if is_pages_poll and "authorization" not in headers and "x-api-key" not in headers:
            return logging.DEBUG  # a page that waits for its key is refused every two seconds
        if status >= HTTPStatus.BAD_REQUEST and status != _CLIENT_LEFT:
            return logging.WARNING
        return logging.DEBUG if is_pages_poll or scope["path"] in self._polled_paths else logging.INFO


class _Exchange:
    """Watches one request's messages."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.began_at = time.monotonic()
        self.status = int(HTTPStatus.INTERNAL_SERVER_ERROR)  # the answer to an exception is sent from further out
        self.is_answered = False
        self.is_abandoned = False
        self._receive = receive
        self._send = send

    async def receive(self) -> Message:
        message = await self._receive()
        self.is_abandoned |= message["type"] == "http.disconnect" and not self.is_answered
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        else:
            self.is_answered = not message.get("more_body")
        await self._send(message)


def _status(exchange: _Exchange, generation: Generation | None) -> int:
    """A stream has sent its 200 by the time that it fails. And a client may leave as soon as it has the last token."""
    if generation and generation.failure:
        return generation.failure.status
    if exchange.is_abandoned and not (generation and generation.is_over):
        return _CLIENT_LEFT
    return exchange.status if exchange.is_answered or exchange.is_abandoned else int(HTTPStatus.INTERNAL_SERVER_ERROR)


def _request_fields(scope: Scope) -> _Fields:
    """A route's pattern stands for its path, which could hold anything."""
    routes = (route.path_format for route in scope["app"].routes if route.path_regex.fullmatch(scope["path"]))
    caller = scope.get("user")
    return {
        "client": _address(scope),
        "key": caller and caller.key_number,
        "method": scope["method"] if scope["method"] in HTTPMethod.__members__ else "unknown",
        "route": next(routes, "unknown"),
    }


def _address(scope: Scope) -> str:
    """It may come from `X-Forwarded-For`, and an IPv6 address may end in any text after a percent sign."""
    host, _ = scope["client"] or ("", 0)
    try:
        return str(ipaddress.ip_address(host.partition("%")[0]))
    except ValueError:
        return "unknown"


def _reply_fields(generation: Generation, began_at: float) -> _Fields:
    usage = generation.usage
    fields: _Fields = {"prompt_tokens": usage.prompt, "output_tokens": usage.completion}
    if generation.first_token_at is not None:
        fields["cached"] = f"{usage.cached / max(1, usage.prompt):.0%}"
        fields["accept_length"] = f"{generation.accept_length:.2f}"
        fields["finish"] = ",".join(sorted(generation.finish_reasons)) or None
        fields["first_token_seconds"] = f"{generation.first_token_at - began_at:.3f}"
    return fields
