"""Mistakes that a user can make. Each message is one line that names the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class ForedraftError(Exception):
    """Base class of every error that is caused by input and not by a fault in Foredraft."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(line.strip() for line in message.splitlines()))


class OptionError(ForedraftError):
    """An option has a wrong value, or one that is not supported."""


class CheckpointError(ForedraftError):
    """A model or drafter is missing, damaged or of an unsupported kind."""


class DrafterMismatchError(CheckpointError):
    """A drafter was made for a target of another shape."""


class TensorError(CheckpointError):
    """A checkpoint's tensors are not the ones that its config calls for."""


class PromptError(ForedraftError):
    """A prompt, or a file of prompts, cannot be used."""


class EmptyPromptError(PromptError):
    """A record of a prompt file has nothing to answer."""


class PromptTooLongError(PromptError):
    """It leaves no room for a reply."""


class ReplyError(ForedraftError):
    """A reply is not in the form that was asked for."""


class InsufficientMemoryError(ForedraftError):
    """The weights or the cache do not fit."""


class RankError(ForedraftError):
    """A rank of a tensor-parallel model has ended, and the others with it."""


class JobError(ForedraftError):
    """A batch job's output cannot be begun or continued."""


class TrainingError(ForedraftError):
    """A training run cannot start or go on."""


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Says where a faulty prompt came from."""
    try:
        yield
    except PromptError as error:
        raise type(error)(f"{origin}: {error}" if origin else str(error)) from None
