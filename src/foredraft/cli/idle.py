"""For the commands that wait for their user: the switch of idle work, and that work behind a prompt."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from foredraft.cli.options import CachingOptions

if TYPE_CHECKING:
    from foredraft.adapt.idle import IdleWork


@dataclass
class IdleOptions(CachingOptions):
    idle_learning: Annotated[
        bool,
        Option(envvar="FOREDRAFT_IDLE_LEARNING", help="While idle, fit a drafter and let it learn from the replies."),
    ] = True


@contextmanager
def meanwhile(idle: "IdleWork") -> Iterator[None]:
    """The engine is the idle work's until the block ends, which waits for the piece under way."""
    if idle.is_done:
        yield
        return
    is_wanted = threading.Event()
    worker = threading.Thread(target=idle.work, args=(is_wanted.wait,))
    worker.start()
    try:
        yield
    finally:
        is_wanted.set()
        worker.join()
