"""Memory that costs nothing until it is touched, files in memory, and how much more the process may take."""

import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from foredraft.core.control_groups import control_groups
from foredraft.core.errors import InsufficientMemoryError

HUGE_PAGE_BYTES = 2 << 20

_MADV_POPULATE_READ = 22  # since Linux 5.14
_LEAST_HUGE_SHARE = 0.9
_READ_BYTES = 32 << 20  # by one thread at a time
_CONTROL_GROUP_NAMES = {  # by version
    1: ("memory.limit_in_bytes", "total_rss", "total_mapped_file"),
    2: ("memory.max", "anon", "file_mapped"),
}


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

    def advise_huge_pages(self, part: torch.Tensor, wanted: bool) -> None:
        """For those that lie wholly in a contiguous view of `bytes`, or against all that it touches."""
        start, end = part.data_ptr(), part.data_ptr() + part.nbytes
        if wanted:
            start, end = start + -start % HUGE_PAGE_BYTES, end - end % HUGE_PAGE_BYTES
        else:
            start, end = start - start % HUGE_PAGE_BYTES, end + -end % HUGE_PAGE_BYTES
        offset = max(0, start - self.bytes.data_ptr())
        if start < end:
            with suppress(AttributeError, OSError):
                advice = mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE
                self._map.madvise(advice, offset, end - self.bytes.data_ptr() - offset)

    def discard(self, part: torch.Tensor) -> None:
        """Give back the system pages that lie wholly in a contiguous view of `bytes`. The view stays valid."""
        offset = part.data_ptr() - self.bytes.data_ptr()
        first, end = -(-offset // mmap.PAGESIZE), (offset + part.nbytes) // mmap.PAGESIZE
        if first < end:
            self._map.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE)


def in_huge_pages(descriptor: int, num_bytes: int) -> torch.Tensor:
    """A file's first bytes, which are only to be read. They outlast the descriptor, and the file's removal.

    Products read small pages up to a tenth more slowly. So the file is mapped if that gives huge ones, and else copied.
    """
    if (mapped := _mapped(descriptor, num_bytes)) is not None:
        return mapped
    content = Region(num_bytes, huge_pages=True).bytes

    def read_piece(start: int) -> None:
        read_into(content[start : start + _READ_BYTES], descriptor, start)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(read_piece, range(0, num_bytes, _READ_BYTES)))
    return content


def read_into(content: torch.Tensor, descriptor: int, offset: int) -> None:
    rest = content.numpy().data
    while len(rest):
        if not (count := os.preadv(descriptor, [rest], offset)):
            raise OSError("the file is cut off")
        rest = rest[count:]
        offset += count


def _mapped(descriptor: int, num_bytes: int) -> torch.Tensor | None:
    """Only from a disk of this machine. Where another machine can remove a mapped file, that kills its readers."""
    if not os.major(os.fstat(descriptor).st_dev):
        return None
    with suppress(AttributeError, OSError, ValueError):
        own_pages = Path("/proc/self/smaps_rollup")
        before = _huge_mapped_bytes(own_pages)
        mapping = mmap.mmap(descriptor, num_bytes, access=mmap.ACCESS_COPY)
        mapping.madvise(mmap.MADV_HUGEPAGE)
        mapping.madvise(_MADV_POPULATE_READ)  # a failing disk gives an error here, where a touch would give a signal
        if _huge_mapped_bytes(own_pages) - before >= _LEAST_HUGE_SHARE * num_bytes:
            return torch.frombuffer(mapping, dtype=torch.uint8)
    return None


def _huge_mapped_bytes(report: Path) -> int:
    with suppress(OSError):
        if found := re.search(r"FilePmdMapped: *(\d+) kB", report.read_text()):
            return int(found[1]) << 10
    return 0


def available_bytes(root: Path = Path("/")) -> int:
    """Free memory, within the limits of the process's control group and those above it.

    File caches count as free, but for what is mapped in huge pages: those are weights, which every step reads.
    """
    weights = _huge_mapped_bytes(root / "proc/meminfo")
    return max(0, min([psutil.virtual_memory().available - weights, *_control_group_headrooms(root, weights)]))


def _control_group_headrooms(root: Path, all_weights: int) -> Iterator[int]:
    for version, folder in control_groups("memory", root):
        limit_file, usage_key, mapped_key = _CONTROL_GROUP_NAMES[version]
        with suppress(OSError, ValueError, KeyError):  # not mounted here, or a limit of "max"
            usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            weights = min(all_weights, int(usage.get(mapped_key, 0)))
            yield int((folder / limit_file).read_text()) - int(usage[usage_key]) - weights


def format_bytes(num_bytes: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if num_bytes >= size:
            return f"{num_bytes / size:,.1f} {unit}"
    return f"{num_bytes:.0f} bytes"


def trim_heap() -> None:
    """Return what loading left free in the C heap, where glibc would keep it resident."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def keep_heap() -> None:
    """From now on, have glibc reuse freed memory. Faulting in each step's large tensors costs a trainer a tenth."""
    trim_threshold, max_mappings = -1, -4  # from malloc.h
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(max_mappings, 0)
