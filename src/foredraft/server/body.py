"""Reading a request's body within limits, and saying which field is at fault."""

import asyncio
import itertools
import json
import math
import re
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig

_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_ERRORS = 100
_LARGE_BODY_BYTES = 1 << 18  # beyond it, checking would hold up the streams


class JsonRoute(APIRoute):
    """Takes any body for JSON, whatever its content type, once it has passed the limits."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            if request.method != "POST":
                return await handler(request)
            config: ServerConfig = request.app.state.config
            raw = await _read(request, config.max_body_bytes)
            large = len(raw) > _LARGE_BODY_BYTES
            value = await asyncio.to_thread(_parse, raw, config) if large else _parse(raw, config)
            return await handler(_Parsed(request, value))

        return guarded


class _Parsed(Request):
    def __init__(self, request: Request, value: Any) -> None:
        super().__init__({**request.scope, "headers": [(b"content-type", b"application/json")]}, request.receive)
        self._value = value

    async def body(self) -> bytes:
        return b"{}"  # FastAPI asks only whether there is one

    async def json(self) -> Any:
        return self._value


async def _read(request: Request, limit: int) -> bytes:
    too_large = ApiError(f"the body is larger than {limit} bytes (--max-body-bytes)", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    received = bytearray()
    try:
        async for chunk in request.stream():
            received += chunk
            if len(received) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError("the body was cut off") from None
    return bytes(received)


def _parse(raw: bytes, config: ServerConfig) -> Any:
    counter, max_depth = itertools.count(1), config.max_json_depth

    def counted(value: dict[str, Any]) -> dict[str, Any]:
        if next(counter) > config.max_json_objects:  # each is validated on the event loop, which the streams share
            raise ApiError(f"the body has more than {config.max_json_objects} objects (--max-json-objects)")
        return value

    try:
        value = json.loads(raw, object_hook=counted)
    except RecursionError:
        raise ApiError(f"the body is nested more than {max_depth} deep (--max-json-depth)") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object")
    _check(value, (), max_depth)
    return value


def _check(value: dict[str, Any] | list[Any], path: tuple[str | int, ...], max_depth: int) -> None:
    """Python's parser lets through what JSON has no place for, even inside schemas and other free-form fields."""
    if len(path) >= max_depth:
        raise ApiError(f"it is nested more than {max_depth} deep (--max-json-depth)", _spelled(path[:1]))
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            _check(item, (*path, key), max_depth)
        elif isinstance(item, float) and not math.isfinite(item):
            raise ApiError("it must be a finite number", _spelled((*path, key)))
        if any(isinstance(text, str) and not text.isascii() and _SURROGATE.search(text) for text in (key, item)):
            raise ApiError("it is not valid Unicode", _spelled((*path, key)))


def validation_error(errors: Sequence[Any], body: Any) -> ApiError:
    """A field that may have several types fails once for each. The attempt that got the furthest is the one meant."""

    def path_of(error: Any) -> list[str | int]:
        path, value = [], body
        for step in error["loc"][1 : -1 if error["type"] == "missing" else None]:
            if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
                path.append(step)
                value = value[step]
        return [*path, error["loc"][-1]] if error["type"] == "missing" else path

    first = path_of(errors[0])
    error = max(
        (each for each in errors[:_MOST_ERRORS] if path_of(each)[: len(first)] == first),
        key=lambda each: len(path_of(each)),
    )
    message = "it is not supported; leave it out" if error["type"] == "extra_forbidden" else error["msg"]
    return ApiError(message, _spelled(path_of(error)) or None)


def _spelled(path: Sequence[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
