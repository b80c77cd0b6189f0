"""The `gguf` package's reader, made quick on large vocabularies and wary of the sizes that a file states."""

import math
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

# The limits lie far beyond any real model. They bound the time that a damaged header can take.
_MOST_HEADER_BYTES = 1 << 27
_MOST_KEYS = 1 << 13
_MOST_TENSORS = 1 << 15
_MOST_ITEMS = 1 << 23  # of all arrays together
_MOST_AXES = 4
_LONGEST_NAME = 1 << 8
_LENGTH = struct.Struct("<Q")


class UnsupportedError(Exception):
    """The file may be sound, unlike one that gives a ValueError."""


class Placement(NamedTuple):
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    kind: str  # such as F16 or Q4_K
    offset: int
    row_bytes: int


class HeaderReader(GGUFReader):
    """It leaves the tensors unmapped, and an array undecoded. Its own `tensors` stay empty."""

    def __init__(self, path: Path) -> None:
        self.placements: dict[str, Placement] = {}
        self._items = 0
        self._bytes = memoryview(np.memmap(path, mode="r").data)
        super().__init__(path)

    def decoders(self) -> dict[str, Callable[[], Any]]:
        """They hold copies, so the file need not stay mapped or unchanged."""
        return {name: partial(_decoded, field.types, field.parts[-1].copy()) for name, field in self.fields.items()}

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        self._require(offset + np.dtype(dtype).itemsize * int(count))
        array: NDArray[Any] = np.frombuffer(self._bytes, dtype, int(count), offset)
        if self.byte_order == "S" or (offset == 4 and not array[0] & 0xFFFF and array[0]):
            raise UnsupportedError("is big-endian; use the usual, little-endian file")
        return array

    def _require(self, end: int) -> None:
        if end > len(self._bytes):
            raise ValueError(f"its header goes on to byte {end:,}, but it has only {len(self._bytes):,}")
        _at_most(_MOST_HEADER_BYTES, end, "bytes of header")

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(_MOST_KEYS, count, "keys"))

    def _push_field(self, field: ReaderField, skip_sum: bool = False) -> int:
        _check_name(field.name)
        if field.name in self.fields:
            raise ValueError(f"it has the key {field.name!r} twice")
        return super()._push_field(field, skip_sum)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        """An array is one part, and not one or two for each item."""
        if _value_type(raw_type) is not GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        kind = _value_type(self._get(orig_offs, np.uint32)[0])
        count = int(self._get(orig_offs + 4, np.uint64)[0])
        self._items = _at_most(_MOST_ITEMS, self._items + count, "items in its arrays")
        start = orig_offs + 12
        if kind is GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        if kind is GGUFValueType.STRING:
            items = self._get(start, np.uint8, self._end_of_strings(start, count) - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
        return start - orig_offs + items.nbytes, [items], [0], [GGUFValueType.ARRAY, kind]

    def _end_of_strings(self, offset: int, count: int) -> int:
        content, length_at = self._bytes, _LENGTH.unpack_from
        try:
            for _ in range(count):
                offset += 8 + length_at(content, offset)[0]
        except (struct.error, OverflowError, IndexError):
            return offset + 8  # beyond the file, which the caller reports
        return offset

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(_MOST_TENSORS, count, "tensors"))

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        _check_name(field.name)
        _at_most(_MOST_AXES, len(field.parts[3]), f"axes in the tensor {field.name!r}")
        return field

    def _push_tensor(self, start: int, field: ReaderField) -> None:
        name = field.name
        sizes, (number,), (offset,) = (part.tolist() for part in field.parts[3:])
        if number not in GGML_QUANT_SIZES:
            raise UnsupportedError(
                f"stores {name!r} in the unknown type {number}; use another quantisation, such as Q4_K_M or Q8_0"
            )
        kind = GGMLQuantizationType(number)
        block_size, block_bytes = GGML_QUANT_SIZES[kind]
        depth, *others = sizes or [1]
        if name in self.placements:
            raise ValueError(f"it has the tensor {name!r} twice")
        if not all(sizes) or depth % block_size:
            raise ValueError(f"the tensor {name!r} in {kind.name} cannot have the shape {sizes[::-1]}")
        if offset % int(self.alignment):
            raise ValueError(f"the tensor {name!r} is not aligned")
        row_bytes = depth // block_size * block_bytes
        if (end := start + offset + math.prod(others) * row_bytes) > len(self._bytes):
            raise ValueError(f"the tensor {name!r} goes on to byte {end:,}, but it has only {len(self._bytes):,}")
        self.placements[name] = Placement((*reversed(others), depth), kind.name, start + offset, row_bytes)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            self._push_tensor(int(start_offs), field)


def _at_most(most: int, count: int, things: str) -> int:
    if count > most:
        raise ValueError(f"it claims {count:,} {things}")
    return int(count)


def _check_name(name: str) -> None:
    """Messages repeat the names of keys and tensors."""
    _at_most(_LONGEST_NAME, len(name), "characters in a name")
    if not name.isprintable():
        raise ValueError(f"it has the name {name[:80]!r}")


def _value_type(number: int) -> GGUFValueType:
    try:
        return GGUFValueType(int(number))
    except ValueError:
        raise ValueError(f"it has a key of the unknown type {number}") from None


def _decoded(types: list[GGUFValueType], content: NDArray[Any]) -> Any:
    if types == [GGUFValueType.STRING]:
        return content.tobytes().decode(errors="replace")
    if types[-1] is GGUFValueType.STRING:
        return _strings(content.tobytes())
    if types[0] is GGUFValueType.ARRAY:
        return content.tolist()
    # The shortest decimal is the one that the config had: 1e-05, and not 9.99999975e-06.
    return float(str(content[0])) if content.dtype.kind == "f" else content[0].item()


def _strings(content: bytes) -> list[str]:
    strings, end, length_at = [], 0, _LENGTH.unpack_from
    while end < len(content):
        start = end + 8
        end = start + length_at(content, end)[0]
        strings.append(content[start:end].decode(errors="replace"))
    return strings
