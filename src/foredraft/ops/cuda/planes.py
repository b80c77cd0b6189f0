"""Block formats on a GPU: each kind of a row's integers and scales in an aligned array of its own.

A file's blocks lie at odd addresses and shuffle their columns. Here every format is read in the same way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from foredraft.ops.blocks import Plane, Unpacked
from foredraft.ops.formats import Format
from foredraft.ops.weight import Weight

_CHUNK_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Planes:
    format: Format
    depth: int
    parts: Unpacked  # whose `codes` have only the low 4 or all 8 bits of each, packed from the low end of a byte
    high: Tensor | None  # the other bits, packed likewise
    levels: Tensor | None  # float32 [16]

    @classmethod
    def of(cls, weight: Weight, device: torch.device) -> Self:
        """Of its columns as they are stored, whatever their order."""
        step = max(1, _CHUNK_ELEMENTS * weight.num_rows // weight.values.numel() // 2)
        chunks = [
            cls._of_rows(weight.rows(slice(start, start + step)).copied_to(device))
            for start in range(0, weight.num_rows, step)
        ]
        return cls._combined(chunks, lambda tensors: torch.cat(tensors, dim=-2))

    @property
    def low_bits(self) -> int:
        return _low_bits(self.format)

    @property
    def num_rows(self) -> int:
        return self.parts.codes.shape[-2]

    @property
    def padded_depth(self) -> int:
        return self.depth + -self.depth % self.format.group_size

    def rows(self, ids: Tensor) -> Self:
        return self._combined([self], lambda tensors: tensors[0][ids])

    def floats(self) -> Tensor:
        codes = Plane(0, self.low_bits, 1).read(self.parts.codes, self.padded_depth)
        if self.high is not None:
            codes |= Plane(0, self.format.bits - 4, 1).read(self.high, self.padded_depth) << 4
        return replace(self.parts, codes=codes).floats()[..., : self.depth]

    @classmethod
    def _of_rows(cls, weight: Weight) -> Self:
        parts, bits = weight.unpacked(), weight.format.bits
        low_bits = _low_bits(weight.format)
        high = _packed(parts.codes >> low_bits, bits - low_bits) if bits > low_bits else None
        levels = torch.tensor(parts.levels, dtype=torch.float32).to(weight.values.device) if parts.levels else None
        parts = replace(parts, codes=_packed(parts.codes, low_bits))
        return cls(weight.format, weight.stored_depth, parts, high, levels)

    @classmethod
    def _combined(cls, sources: Sequence[Self], combine: Callable[[list[Tensor]], Tensor]) -> Self:
        """With each array made from that array of all sources."""
        first = sources[0]
        names = [field.name for field in fields(Unpacked) if isinstance(getattr(first.parts, field.name), Tensor)]
        arrays: dict[str, Any] = {name: combine([getattr(each.parts, name) for each in sources]) for name in names}
        high = [each.high for each in sources if each.high is not None]
        return replace(first, parts=replace(first.parts, **arrays), high=combine(high) if high else None)


def _low_bits(format: Format) -> int:
    return 8 if format.bits == 8 else 4


def _packed(integers: Tensor, bits: int) -> Tensor:
    stored = integers.new_empty((*integers.shape[:-1], integers.shape[-1] * bits // 8))
    Plane(0, bits, 1).write(stored, integers)
    return stored
