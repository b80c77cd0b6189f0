"""An error as a client gets it."""

from dataclasses import dataclass
from typing import Any

from foredraft.core.errors import PromptTooLongError
from foredraft.tasks.errors import FieldError

LONGEST_MESSAGE = 1000  # one may quote the request


@dataclass(eq=False)
class ApiError(Exception):
    message: str
    param: str | None = None
    status: int = 400
    code: str | None = None

    @staticmethod
    def of(error: FieldError) -> "ApiError":
        code = "context_length_exceeded" if isinstance(error.__cause__, PromptTooLongError) else None
        return ApiError(str(error), error.param, code=code)

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.message, self.param, self.status, self.code)

    @property
    def sentence(self) -> str:
        """The message, with the field that it is about."""
        is_named = not self.param or self.message.startswith(self.param)
        return (self.message if is_named else f"{self.param}: {self.message}")[:LONGEST_MESSAGE]
