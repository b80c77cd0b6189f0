"""An error as a client gets it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from foredraft.core.errors import ForedraftError, PromptTooLongError

LONGEST_MESSAGE = 1000  # one may quote the request


@dataclass(eq=False)
class ApiError(Exception):
    message: str
    param: str | None = None
    status: int = 400
    code: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.message, self.param, self.status, self.code)

    @property
    def sentence(self) -> str:
        """The message, with the field that it is about."""
        is_named = not self.param or self.message.startswith(self.param)
        return (self.message if is_named else f"{self.param}: {self.message}")[:LONGEST_MESSAGE]


@contextmanager
def naming(param: str) -> Iterator[None]:
    """Blames a field of the request for a user's mistake."""
    try:
        yield
    except ForedraftError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        raise ApiError(str(error), param, code=code) from error
