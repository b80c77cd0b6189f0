"""Brings a model's packed weights from the disk while Python imports the engine, which leaves the disk idle."""

import mmap
import os
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from foredraft.core.cache_entries import Kind, listed_entries, listed_name
from foredraft.core.config import Name

PACKED_FILE = "packed"

_PIECE_BYTES = 32 << 20  # only this much at a time counts as the process's memory


def read_ahead(model: Name) -> threading.Thread:
    """It guesses the copy that was used last. A wrong guess costs some reading, and changes nothing."""
    thread = threading.Thread(target=_read_latest, args=(listed_name(model),), daemon=True)
    thread.start()
    return thread


def _read_latest(model: str) -> None:
    entries = [entry for entry in listed_entries() if (entry.kind, entry.model) == (Kind.WEIGHTS, model)]
    if entries and entries[-1].num_bytes < psutil.virtual_memory().available:
        with suppress(AttributeError, OSError, ValueError):
            _touch(entries[-1].path / PACKED_FILE)


def _touch(path: Path) -> None:
    """Through a mapping, since plain reading would leave the file in small pages. So only on this machine's disks."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if not os.major(status.st_dev):
            return
        for offset in range(0, status.st_size, _PIECE_BYTES):
            length = min(_PIECE_BYTES, status.st_size - offset)
            with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset) as piece:
                piece.madvise(mmap.MADV_HUGEPAGE)
                np.frombuffer(piece, np.uint8)[:: mmap.PAGESIZE].max()  # which lets go of the interpreter's lock
