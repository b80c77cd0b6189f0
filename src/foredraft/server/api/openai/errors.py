"""An error in OpenAI's shape."""

from typing import Any

from foredraft.server.errors import LONGEST_MESSAGE, ApiError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    param = error.param and error.param[:LONGEST_MESSAGE]
    return {"error": {"message": error.sentence, "type": kind, "param": param, "code": error.code}}
