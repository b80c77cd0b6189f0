"""Turning a request's body into its model, within limits, and saying which field is at fault."""

import asyncio
import itertools
import json
import math
import re
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from foredraft.server.api.census import Census
from foredraft.server.api.uploads import Upload
from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig

_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_ERRORS = 100
_MOST_KEYS = 10_000  # pydantic stops at a list's first fault, but reports every unknown key of an object
_LARGE_BODY_BYTES = 1 << 15  # beyond it, checking would hold up the streams
_BYTES_PER_VALUE = 48  # of a number, with its place in the parsed list and in the model's
_JSON_IN_STRINGS = ("guided_json", "json", "arguments")  # keys of strings that are parsed in their turn


class JsonRoute(APIRoute):
    """Takes any body for JSON, whatever its content type, once it has passed the limits."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        if model := get_type_hints(endpoint).get("body"):  # a server builds its validators before any request waits
            model.model_config["defer_build"] = False
            model.model_rebuild()
        super().__init__(path, endpoint, **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler, model = super().get_route_handler(), get_type_hints(self.endpoint).get("body")
        if model is None:
            return handler

        async def guarded(request: Request) -> Response:
            return await handler(_Parsed(request, await _read(request, model)))

        return guarded


class _Parsed(Request):
    def __init__(self, request: Request, value: BaseModel) -> None:
        super().__init__({**request.scope, "headers": [(b"content-type", b"application/json")]}, request.receive)
        self._value = value

    async def body(self) -> bytes:
        return b"{}"  # FastAPI asks only whether there is one

    async def json(self) -> Any:
        return self._value


async def _read(request: Request, model: type[BaseModel]) -> BaseModel:
    config: ServerConfig = request.app.state.config
    upload: Upload = request.scope["upload"]
    ready = request.app.state.link.ready or request.app.state.link.require_ready()
    census = Census(config, ready.max_model_len)
    raw, upload.content = upload.content, bytearray()
    if len(raw) > _LARGE_BODY_BYTES:
        body = await asyncio.to_thread(read_body, raw, model, census, config)
    else:
        body = read_body(raw, model, census, config)
    upload.hold(_BYTES_PER_VALUE * (census.num_values + census.num_token_ids))
    return body


def read_body(raw: bytes | bytearray, model: type[BaseModel], census: Census, config: ServerConfig) -> BaseModel:
    value = _parse(raw, census, config)
    _check(value, (), census, config.max_json_depth)
    try:
        return model.model_validate(value)
    except ValidationError as error:
        errors = error.errors(include_url=False, include_context=False, include_input=False)
        raise _validation_error(errors, value) from None


def _parse(raw: bytes | bytearray, census: Census, config: ServerConfig) -> dict[str, Any]:
    counter = itertools.count(1)

    def counted(value: dict[str, Any]) -> dict[str, Any]:
        if next(counter) > config.max_json_objects:  # each is translated on the event loop, which the streams share
            raise ApiError(f"the body has more than {config.max_json_objects} objects (--max-json-objects)")
        return value

    try:
        if not (encoding := json.detect_encoding(raw)).startswith("utf-8"):  # the census must read what the parser will
            raw = raw.decode(encoding).encode()
        census.count(raw)
        value = json.loads(raw.decode("utf-8-sig"), object_hook=counted)
    except RecursionError:
        raise ApiError(f"the body is nested more than {config.max_json_depth} deep (--max-json-depth)") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object")
    return value


def _check(value: dict[str, Any] | list[Any], path: tuple[str | int, ...], census: Census, max_depth: int) -> None:
    """Python's parser lets through what JSON has no place for, even inside schemas and other free-form fields."""
    if len(path) >= max_depth:
        raise ApiError(f"it is nested more than {max_depth} deep (--max-json-depth)", _spelled(path[:1]))
    if isinstance(value, dict) and len(value) > _MOST_KEYS and path != ("logit_bias",):
        raise ApiError(f"an object may have at most {_MOST_KEYS} keys", _spelled(path) or None)
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if (isinstance(key, str) and _is_broken(key)) or (isinstance(item, str) and _is_broken(item)):
            raise ApiError("it is not valid Unicode", _spelled((*path, key)))
        if isinstance(item, (dict, list)):
            _check(item, (*path, key), census, max_depth)
        elif isinstance(item, float) and not math.isfinite(item):
            raise ApiError("it must be a finite number", _spelled((*path, key)))
        elif isinstance(item, str) and key in _JSON_IN_STRINGS:
            census.count(item.encode(), _spelled((*path, key)))


def _is_broken(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def _validation_error(errors: Sequence[Any], body: Any) -> ApiError:
    """A field that may have several types fails once for each. The attempt that got the furthest is the one meant."""

    def path_of(error: Any) -> list[str | int]:
        path, value = [], body
        for step in error["loc"][: -1 if error["type"] == "missing" else None]:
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
