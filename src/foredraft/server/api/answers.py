"""Responses in JSON, and errors in the shape of the API that was called."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Scope

from foredraft.server.api.anthropic import errors as anthropic
from foredraft.server.api.ollama import errors as ollama
from foredraft.server.api.openai import errors as openai
from foredraft.server.errors import ApiError

Json = dict[str, Any]

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def dumps(value: object) -> str:
    """In ASCII, so that no text can be taken for the end of an event's line."""
    return json.dumps(value, separators=(",", ":"))


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(value), status, headers, "application/json")


def error_response(error: ApiError, scope: Scope, headers: Mapping[str, str] | None = None) -> Response:
    HTTPConnection(scope).state.refusal = error
    return json_response(_error_shape(scope)(error), error.status, headers or _ERROR_HEADERS.get(error.status))


def is_for_anthropic(scope: Scope) -> bool:
    """Two APIs have `/v1/models`."""
    path: str = scope["path"]
    lists_models = path.startswith("/v1/models") and "anthropic-version" in Headers(scope=scope)
    return lists_models or path.startswith("/v1/messages")


def _error_shape(scope: Scope) -> Callable[[ApiError], Json]:
    if scope["path"].startswith("/api/"):
        return ollama.error_body
    return anthropic.error_body if is_for_anthropic(scope) else openai.error_body
