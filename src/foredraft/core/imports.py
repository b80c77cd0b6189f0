"""The longest part of a start, for our own programs, which may decide how Python collects garbage."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from foredraft.core.config import Name


@contextmanager
def importing_engine(model: Name | None = None) -> Iterator[None]:
    """It makes a million objects that stay for good. Searching them for garbage would add a tenth to a start."""
    if "torch" in sys.modules or not gc.isenabled():  # within another program, whose garbage must not be frozen
        yield
        return
    gc.disable()
    try:
        from foredraft.core.read_ahead import read_ahead

        if model:
            read_ahead(model)
        yield
    finally:
        gc.freeze()
        gc.enable()
