"""For our own programs, which may decide how Python collects garbage."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_engine() -> Iterator[None]:
    """It makes a million objects that stay for good. Searching them for garbage would add a tenth to a start."""
    if "torch" in sys.modules or not gc.isenabled():  # within another program, whose garbage must not be frozen
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
