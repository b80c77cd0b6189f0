"""Memory that costs nothing until it is touched, and how much more the process may take."""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from foredraft.errors import InsufficientMemoryError

_CGROUP = Path("/sys/fs/cgroup")


class Region:
    """Zeroed bytes that become resident page by page, and go back to the system with their last view."""

    def __init__(self, num_bytes: int, *, huge_pages: bool = False) -> None:
        try:
            self._map = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise InsufficientMemoryError(
                f"the system refused {format_bytes(num_bytes)} of memory; free some, or use a smaller model or cache"
            ) from error
        with suppress(AttributeError, OSError):  # advice only, and only on Linux
            self._map.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
        self.bytes = torch.frombuffer(self._map, dtype=torch.uint8)

    def discard(self) -> None:
        """Give the memory back and lose the contents. Views stay valid."""
        self._map.madvise(mmap.MADV_DONTNEED)


def available_bytes() -> int:
    """Free memory, within a container's limit if there is one. File caches count as free."""
    available: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # no cgroup, or a limit of "max"
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return available


def format_bytes(num_bytes: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if num_bytes >= size:
            return f"{num_bytes / size:,.1f} {unit}"
    return f"{num_bytes:.0f} bytes"


def trim_heap() -> None:
    """Return what loading left free in the C heap, where glibc would keep it resident."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
