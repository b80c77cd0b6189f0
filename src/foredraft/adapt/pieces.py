"""Long work as a generator that pauses after each short piece, so that whoever drives it can stop at any time."""

import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from typing import TypeVar

_Result = TypeVar("_Result")

Pieces = Generator[None, None, _Result]

_WAITING_SECONDS = 0.02


def finished(pieces: Pieces[_Result]) -> _Result:
    while True:
        try:
            next(pieces)
        except StopIteration as end:
            result: _Result = end.value
            return result


def within(seconds: float, pieces: Pieces[_Result]) -> Pieces[_Result | None]:
    """None if the pieces take longer than that. The pauses between them do not count."""
    with closing(pieces):
        while seconds > 0:
            started = time.monotonic()
            try:
                next(pieces)
            except StopIteration as end:
                result: _Result = end.value
                return result
            seconds -= time.monotonic() - started
            yield
    return None


def in_background(write: Callable[[], object]) -> Pieces[None]:
    """For a wait on the disk, which may be long and which a request need not share."""
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while wait([writing], _WAITING_SECONDS).not_done:
            yield
    writing.result()
