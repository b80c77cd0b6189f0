"""Weights in the order that the native kernels read them, which csrc/layouts.h describes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from foredraft.core.memory import Region
from foredraft.ops import _native
from foredraft.ops.cpu.arrays import as_array, native_gate, optional_array
from foredraft.ops.formats import BLOCK_FORMATS, COMMON_FORMATS, Format
from foredraft.ops.protocol import Gate, Norm
from foredraft.ops.weight import Weight

FORMATS = (*COMMON_FORMATS, Format.FP16, *BLOCK_FORMATS)

BF16_FORMATS = {"avx512-bf16": _native.Format.BF16_PAIRS} | dict.fromkeys(
    ("avx512-vnni", "avx-vnni", "avx2"), _native.Format.SHORTS
)
"""For the instruction sets that multiply two 16-bit numbers in a lane. The others widen bf16 to fp32."""

_ARENA_BYTES = 256 << 20
_CACHE_LINE_BYTES = 64

Bytes = NDArray[np.uint8]


class Arena:
    """Lays matrices end to end in huge pages, which separate allocations would be too small to fill."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> Tensor:
        size = -(-num_bytes // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        if size > len(self._free):
            self._free = Region(max(size, _ARENA_BYTES), huge_pages=True).bytes
        taken = self._free[:num_bytes]
        self._free = self._free[size:]
        return taken


@dataclass(frozen=True)
class Packer:
    kernels: _native.Kernels
    bf16_format: _native.Format
    arena: Arena

    @property
    def layout(self) -> str:
        """Packers of one build that agree on this write the same bytes."""
        return f"{self.kernels.lanes}-{self.bf16_format.name.lower()}"

    def native_format(self, format: Format) -> _native.Format:
        kept = kept_format(format)
        return self.bf16_format if kept is Format.BF16 else _native.Format[kept.name]


def kept_format(format: Format) -> Format:
    return Format.BF16 if format is Format.FP8 else format.widened


def share_panels(first: Weight, second: Weight) -> bool:
    """Whether both have one format and read their inputs in one order, once they are packed."""
    if (kept_format(first.format), first.depth) != (kept_format(second.format), second.depth):
        return False
    if first.order is None or second.order is None:
        return first.order is second.order
    return torch.equal(first.order, second.order)


def checked_count(filled: Sequence[Bytes] | None, count: int) -> Sequence[Bytes | None]:
    """The memory for each of this many `Panels`."""
    if filled is not None and len(filled) != count:
        raise ValueError(f"these weights have {count} sets of panels, not {len(filled)}")
    return [None] * count if filled is None else filled


class Panels:
    """`count` matrices of one shape and format. A gated panel has rows of the gate, then as many of the values.

    Memory that is `filled` already is only read, and the weights' own values never are.
    """

    def __init__(
        self, packer: Packer, like: Sequence[Weight], gate: Gate | None, count: int = 1, filled: Bytes | None = None
    ) -> None:
        self.depth = like[0].depth
        self.width = like[0].num_rows if gate else sum(weight.num_rows for weight in like)
        self._packer = packer
        self._format = packer.native_format(like[0].format)
        self._lanes = packer.kernels.lanes
        self._gate = gate
        self._count = count
        self._stored_depth = self.depth if like[0].order is None else len(like[0].order)
        self._is_filled = filled is not None
        self._biases: Tensor | None = None
        self._orders: Tensor | None = None
        self._panels_each = -(-self.width // (self._lanes * (1 if gate else 2)))
        panel_bytes = 2 * self._lanes * _native.column_bytes(self._format, self._stored_depth)
        num_bytes = count * self._panels_each * panel_bytes
        self.bytes: Bytes = packer.arena.take(num_bytes).numpy() if filled is None else filled
        if self.bytes.shape != (num_bytes,):
            raise ValueError(f"these panels take {num_bytes} bytes, not {self.bytes.size}")
        self._panels = self.bytes.reshape(-1, panel_bytes)

    def fill(self, parts: Sequence[Weight], biases: Sequence[Tensor] | None, index: int = 0) -> None:
        first = parts[0]
        fits = (self._packer.native_format(first.format), first.depth) == (self._format, self.depth)
        widths = {part.num_rows for part in parts} if self._gate else {sum(part.num_rows for part in parts)}
        if not fits or widths != {self.width} or not all(share_panels(first, part) for part in parts):
            raise ValueError(
                f"matrices that share their panels must all be {self._format.name.lower()}, "
                f"with {self.width} rows of depth {self.depth}"
            )
        self._take_order(first.order, index)
        if biases is not None:
            self._take_biases(biases, index)
        if not self._is_filled:
            self._take_values(parts, index)

    def matrix(self, norm: Norm | None = None, rest: _native.Matrix | None = None) -> _native.Matrix:
        return _native.Matrix(
            self._panels,
            self._format,
            self._lanes,
            self.depth,
            self.width,
            native_gate(self._gate) if self._gate else None,
            optional_array(self._biases),
            as_array(norm.weight) if norm else None,
            norm.epsilon if norm else 0.0,
            self._count,
            optional_array(self._orders),
            rest,
        )

    def _take_values(self, parts: Sequence[Weight], index: int) -> None:
        panels = self._panels[index * self._panels_each : (index + 1) * self._panels_each]
        column = 0
        for part in parts:
            kept = part.within(FORMATS, ordered=True)
            values, scales = _bytes_of(kept.values), None if kept.scales is None else _bytes_of(kept.scales)
            gated = self._gate is not None
            self._packer.kernels.pack(self._format, self._stored_depth, values, scales, panels, column, gated)
            column += self._lanes if gated else part.num_rows

    def _take_biases(self, biases: Sequence[Tensor], index: int) -> None:
        if self._biases is None:
            self._biases = torch.zeros(len(self._panels) * 2 * self._lanes, dtype=torch.float32)
        own = self._biases.view(self._count, self._panels_each, 2, self._lanes)[index]
        if self._gate:
            for half, bias in enumerate(biases):
                own[:, half] = functional.pad(bias, (0, -len(bias) % self._lanes)).view(-1, self._lanes)
        else:
            own.view(-1)[: self.width] = torch.cat(list(biases))

    def _take_order(self, order: Tensor | None, index: int) -> None:
        """A matrix without one, among others that have theirs, keeps the plain order that all begin with."""
        if order is None:
            return
        if len(order) != self._stored_depth:
            raise ValueError(f"matrices that share their panels must all store {self._stored_depth} columns")
        if self._orders is None:
            plain = torch.arange(self._stored_depth, dtype=torch.int32)
            self._orders = plain.masked_fill(plain >= self.depth, -1).repeat(self._count, 1)
        self._orders[index] = order


def _bytes_of(rows: Tensor) -> Bytes:
    array: Bytes = rows.detach().contiguous().view(-1).view(torch.uint8).view(len(rows), -1).numpy()
    return array
