"""A mistake in one field of a task."""

from collections.abc import Iterator
from contextlib import contextmanager

from foredraft.core.errors import ForedraftError, OptionError

_PROMPT_FIELDS = ("messages", "prompt")


class FieldError(ForedraftError):
    """No `OptionError`, which a caller may pass over to try a simpler grammar."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param


@contextmanager
def naming(param: str) -> Iterator[None]:
    """Blames a field for a user's mistake, unless one is blamed already."""
    try:
        yield
    except FieldError:
        raise
    except ForedraftError as error:
        raise FieldError(str(error), param) from error


@contextmanager
def in_one_line() -> Iterator[None]:
    """For a caller who sees only the message. A prompt's error needs no field, and so keeps its own type."""
    try:
        yield
    except FieldError as error:
        if error.param in _PROMPT_FIELDS and error.__cause__:
            raise error.__cause__ from None
        raise OptionError(str(error) if str(error).startswith(error.param) else f"{error.param}: {error}") from None
