"""A file of weights as a backend has packed them: their bytes, an index in JSON, and the index's length.

No sum is checked, which would read it all. It is renamed into place only once it is whole and on the disk, and the
index names the time of modification that the file was given, so any later write to it shows.
"""

import io
import json
import math
import os
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foredraft.core.memory import HUGE_PAGE_BYTES, in_huge_pages, read_into
from foredraft.ops.formats import Format
from foredraft.ops.weight import Weight

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_CLOCK_TICK_SECONDS = 2  # the coarsest of any file system

_Place = tuple[str, list[int], int | None]
"""A tensor's dtype, shape and offset. One without an offset is not in the file."""


@dataclass(frozen=True)
class Item:
    """What one product, or one layer's experts, is made from. Beside panels, the weights have no numbers."""

    weights: Sequence[Weight]
    panels: Sequence[Tensor]


class PackedFile:
    def __init__(self, path: Path, *, resident: bool) -> None:
        """It raises `OSError`, also for damage. Unless `resident`, each item is read when it is asked for."""
        self._file = path.open("rb", buffering=0)
        try:
            self._items, num_bytes = self._read_index()
            self._memory = in_huge_pages(self._file.fileno(), num_bytes) if resident else None
        except BaseException:
            self.close()
            raise

    def item(self, key: str) -> Item | None:
        if key not in self._items:
            return None
        weights, panels = self._items[key]
        return Item([self._weight(*weight) for weight in weights], list(map(self._tensor, panels)))

    def close(self) -> None:
        """Items stay valid."""
        self._file.close()

    def _read_index(self) -> tuple[dict[str, Any], int]:
        descriptor = self._file.fileno()
        status = os.fstat(descriptor)
        end = status.st_size - _LENGTH.size
        try:
            (length,) = _LENGTH.unpack(os.pread(descriptor, _LENGTH.size, end))
            if length <= end:
                index = json.loads(os.pread(descriptor, length, end - length))
                if (index["modified"] * 10**9, index["bytes"]) == (status.st_mtime_ns, end - length):
                    return index["items"], index["bytes"]
        except (struct.error, ValueError, TypeError, KeyError):
            pass
        raise OSError(f"{self._file.name} has changed since it was written")

    def _weight(self, format: str, depth: int, *places: _Place | None) -> Weight:
        values, scales, order = (None if place is None else self._tensor(place) for place in places)
        assert values is not None, "every weight has values"
        return Weight(Format[format], depth, values, scales, order=order)

    def _tensor(self, place: _Place) -> Tensor:
        name, shape, offset = place
        dtype = getattr(torch, name)
        if offset is None:
            return torch.empty(shape, dtype=dtype, device="meta")
        num_bytes = math.prod(shape) * dtype.itemsize
        if self._memory is None:
            content = torch.empty(num_bytes, dtype=torch.uint8)
            read_into(content, self._file.fileno(), offset)
        else:
            content = self._memory[offset : offset + num_bytes]
        return content.view(dtype).view(shape)


class PackedWriter:
    """A failure to write is raised by `finish` alone, so that it cannot break off a load."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._items: dict[str, tuple[list[object], list[_Place]]] = {}
        # Written in whole huge pages, the file stays in memory in such pages, and the next start can map them.
        self._buffer = torch.empty(4 * HUGE_PAGE_BYTES, dtype=torch.uint8)
        self._position = 0
        self._failure: OSError | None = None

    def weight(self, weight: Weight, *, with_numbers: bool) -> object:
        """Gives what `add` takes for it."""
        numbers = [self._place(tensor, with_numbers) for tensor in (weight.values, weight.scales)]
        return [weight.format.name, weight.depth, *numbers, self._place(weight.order, True)]

    def add(self, key: str, weights: list[object], panels: Sequence[Tensor]) -> None:
        self._items[key] = weights, [place for each in panels if (place := self._place(each, True))]

    def finish(self) -> None:
        modified = (int(time.time()) // _CLOCK_TICK_SECONDS - 1) * _CLOCK_TICK_SECONDS
        index = json.dumps({"modified": modified, "bytes": self._position, "items": self._items}).encode()
        self._append(torch.frombuffer(bytearray(index + _LENGTH.pack(len(index))), dtype=torch.uint8))
        self._flush(self._position % len(self._buffer))
        if self._failure:
            raise self._failure
        os.fsync(self._file.fileno())  # a network's file system sets the time as the last bytes arrive
        os.utime(self._file.fileno(), (modified, modified))

    def _place(self, tensor: Tensor | None, is_stored: bool) -> _Place | None:
        if tensor is None:
            return None
        offset = None
        if is_stored:
            self._append(torch.zeros(-self._position % _ALIGNMENT, dtype=torch.uint8))
            offset = self._position
            self._append(tensor.contiguous().flatten().view(torch.uint8))
        return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), offset

    def _append(self, content: Tensor) -> None:
        while len(content) and not self._failure:
            room = self._buffer[self._position % len(self._buffer) :]
            piece, content = content[: len(room)], content[len(room) :]
            room[: len(piece)] = piece
            self._position += len(piece)
            if len(piece) == len(room):
                self._flush(len(self._buffer))

    def _flush(self, num_bytes: int) -> None:
        rest = self._buffer[:num_bytes].numpy().data
        try:
            while len(rest) and not self._failure:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._failure = error
