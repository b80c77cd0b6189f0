"""An error in Ollama's shape."""

from typing import Any

from foredraft.server.errors import ApiError


def error_body(error: ApiError) -> dict[str, Any]:
    return {"error": error.sentence}
