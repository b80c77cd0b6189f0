"""An error in Anthropic's shape."""

from typing import Any

from foredraft.server.errors import ApiError

NO_THREADS = "thread_unsupported_request"  # on which the SDK's tool runner sends whole conversations

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error")
    details = {"details": {"error_code": NO_THREADS}} if error.code == NO_THREADS else {}
    return {"type": "error", "error": {"type": kind, "message": error.sentence, **details}}
