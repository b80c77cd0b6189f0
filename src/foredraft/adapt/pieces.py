"""Long work as a generator that pauses after each short piece, so that whoever drives it can stop at any time."""

from collections.abc import Generator
from typing import TypeVar

_Result = TypeVar("_Result")

Pieces = Generator[None, None, _Result]


def finished(pieces: Pieces[_Result]) -> _Result:
    while True:
        try:
            next(pieces)
        except StopIteration as end:
            result: _Result = end.value
            return result
