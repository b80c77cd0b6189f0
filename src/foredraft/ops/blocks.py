"""Where a block keeps its integers and scales, and the way between its bytes and those.

One table describes every block format that backends multiply. The reference and the Triton kernel both read by it.
"""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from foredraft.ops.formats import GROUPED_FORMATS, Format

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Plane:
    """Some bits of each of a row of integers. Byte j of a run has those of integers j, j + run and so on, low first."""

    at: int
    bits: int
    run: int

    def read(self, blocks: Tensor, count: int) -> Tensor:
        stored = blocks[..., self.at : self.at + count * self.bits // 8]
        if self.bits == 8:
            return stored
        runs = torch.unflatten(stored, -1, (-1, self.run))
        fields = torch.stack([runs >> shift for shift in range(0, 8, self.bits)], dim=-2)
        return fields.bitwise_and_((1 << self.bits) - 1).flatten(-3)

    def write(self, blocks: Tensor, integers: Tensor) -> None:
        fields = torch.unflatten(integers & (1 << self.bits) - 1, -1, (-1, 8 // self.bits, self.run)).unbind(-2)
        stored = fields[0]
        for place, field in enumerate(fields[1:], 1):
            stored = stored | field << place * self.bits
        blocks[..., self.at : self.at + integers.shape[-1] * self.bits // 8] = stored.flatten(-2)


class Steps(Enum):
    """How a block stores the small integers that multiply its scale in each of its groups."""

    PAIRS = "pairs"  # eight of six bits, and as many for the minimum, in twelve bytes
    BYTES = "bytes"  # sixteen signed ones
    PLANES = "planes"  # eight of six bits, which count from -32


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Places are bytes from the start of a block."""

    low: Plane
    high: Plane | None = None
    signed: bool = False  # whether the codes are stored in two's complement
    zero: int = 0
    zero_at: int | None = None
    levels: tuple[int, ...] | None = None
    scale_at: int = 0
    scale_dtype: torch.dtype = torch.float16
    minimum_at: int | None = None
    adds_minimum: bool = False
    steps: Steps | None = None
    steps_at: int = 0


def _of_groups(format: Format) -> Layout:
    end = format.group_size * format.bits // 8
    return Layout(low=Plane(0, format.bits, 16), scale_at=end, scale_dtype=torch.float32, zero_at=end + 4)


LAYOUTS = {
    Format.Q4_0: Layout(low=Plane(2, 4, 16), zero=8),
    Format.Q4_1: Layout(low=Plane(4, 4, 16), minimum_at=2, adds_minimum=True),
    Format.Q5_0: Layout(low=Plane(6, 4, 16), high=Plane(2, 1, 1), zero=16),
    Format.Q5_1: Layout(low=Plane(8, 4, 16), high=Plane(4, 1, 1), minimum_at=2, adds_minimum=True),
    Format.Q8_0: Layout(low=Plane(2, 8, 32), signed=True, zero=128),
    Format.Q4_K: Layout(low=Plane(16, 4, 32), minimum_at=2, steps=Steps.PAIRS, steps_at=4),
    Format.Q5_K: Layout(low=Plane(48, 4, 32), high=Plane(16, 1, 32), minimum_at=2, steps=Steps.PAIRS, steps_at=4),
    Format.Q6_K: Layout(
        low=Plane(0, 4, 64), high=Plane(128, 2, 32), zero=32, scale_at=208, steps=Steps.BYTES, steps_at=192
    ),
    Format.IQ4_NL: Layout(low=Plane(2, 4, 16), levels=IQ4_LEVELS),
    Format.IQ4_XS: Layout(low=Plane(8, 4, 16), levels=IQ4_LEVELS, steps=Steps.PLANES, steps_at=2),
    Format.WIDE: Layout(low=Plane(0, 8, 16), zero=128, scale_at=16, scale_dtype=torch.float32),
    Format.WIDE_MIN: Layout(low=Plane(0, 8, 16), zero=128, scale_at=16, scale_dtype=torch.float32, minimum_at=20),
    **{format: _of_groups(format) for format in GROUPED_FORMATS.values()},
}


@dataclass(frozen=True)
class Unpacked:
    """Rows in which a number is `scale * step * (levels[code] or code - zero) - minimum * minimum_step`."""

    codes: Tensor  # uint8 [..., padded depth]
    scales: Tensor  # [..., blocks]
    steps: Tensor | None = None  # int8 [..., groups]
    minima: Tensor | None = None  # [..., blocks]
    minimum_steps: Tensor | None = None  # uint8 [..., groups]
    zeros: Tensor | int = 0  # uint8 [..., blocks]
    levels: tuple[int, ...] | None = None

    def group_scales(self) -> Tensor:
        """Float32 [..., groups], exactly."""
        return _stepped(self.scales, self.steps)

    def group_minima(self) -> Tensor | None:
        return None if self.minima is None else _stepped(self.minima, self.minimum_steps)

    def floats(self) -> Tensor:
        scales, minima = self.group_scales(), self.group_minima()
        codes = torch.unflatten(self.codes, -1, (scales.shape[-1], -1))
        if self.levels:
            numbers = torch.tensor(self.levels, dtype=torch.float32, device=codes.device)[codes.int()]
        else:
            numbers = codes.float().sub_(self.zeros if isinstance(self.zeros, int) else self.zeros[..., None])
        numbers *= scales[..., None]
        return (numbers if minima is None else numbers.sub_(minima[..., None])).flatten(-2)


def _stepped(factors: Tensor, steps: Tensor | None) -> Tensor:
    if steps is None:
        return factors.float()
    return (factors.float()[..., None] * torch.unflatten(steps, -1, (factors.shape[-1], -1))).flatten(-2)


def number_at(blocks: Tensor, at: int, dtype: torch.dtype = torch.float16) -> Tensor:
    """One from each of [..., blocks, bytes]. It is copied, since a block need not be aligned."""
    return blocks[..., at : at + dtype.itemsize].clone(memory_format=torch.contiguous_format).view(dtype)[..., 0]


def unpacked(format: Format, values: Tensor) -> Unpacked:
    layout = LAYOUTS[format]
    blocks = torch.unflatten(values, -1, (-1, format.group_bytes))
    codes = layout.low.read(blocks, format.group_size)
    if layout.high:
        codes |= layout.high.read(blocks, format.group_size) << layout.low.bits
    minima = None if layout.minimum_at is None else number_at(blocks, layout.minimum_at, layout.scale_dtype)
    steps, minimum_steps = _read_steps(layout, blocks)
    return Unpacked(
        (codes ^ 128 if layout.signed else codes).flatten(-2),
        number_at(blocks, layout.scale_at, layout.scale_dtype),
        None if steps is None else steps.view(torch.int8).flatten(-2),
        -minima if minima is not None and layout.adds_minimum else minima,
        None if minimum_steps is None else minimum_steps.flatten(-2),
        layout.zero if layout.zero_at is None else blocks[..., layout.zero_at],
        layout.levels,
    )


def packed(format: Format, parts: Unpacked) -> Tensor:
    """The inverse of `unpacked`."""
    layout = LAYOUTS[format]
    codes = torch.unflatten(parts.codes, -1, (-1, format.group_size))
    blocks = codes.new_empty((*codes.shape[:-1], format.group_bytes))

    def write_number(at: int, numbers: Tensor) -> None:
        stored = numbers.to(layout.scale_dtype).flatten().contiguous().view(torch.uint8)
        blocks[..., at : at + layout.scale_dtype.itemsize] = stored.view(*numbers.shape, -1)

    layout.low.write(blocks, codes ^ 128 if layout.signed else codes)
    if layout.high:
        layout.high.write(blocks, codes >> layout.low.bits)
    write_number(layout.scale_at, parts.scales)
    if layout.minimum_at is not None and parts.minima is not None:
        write_number(layout.minimum_at, -parts.minima if layout.adds_minimum else parts.minima)
    if layout.zero_at is not None:
        blocks[..., layout.zero_at] = parts.zeros
    _write_steps(layout, blocks, parts)
    return blocks.flatten(-2)


def _read_steps(layout: Layout, blocks: Tensor) -> tuple[Tensor | None, Tensor | None]:
    at = layout.steps_at
    if layout.steps is Steps.BYTES:
        return blocks[..., at : at + 16], None
    if layout.steps is Steps.PLANES:
        return (Plane(at + 2, 4, 1).read(blocks, 8) | Plane(at, 2, 1).read(blocks, 8) << 4) - 32, None
    if layout.steps is Steps.PAIRS:  # the first four have a byte each, and lend its top bits to the last four
        of_scale, of_minimum, shared = blocks[..., at : at + 12].split(4, dim=-1)
        return (
            torch.cat([of_scale & 63, shared & 15 | of_scale >> 6 << 4], dim=-1),
            torch.cat([of_minimum & 63, shared >> 4 | of_minimum >> 6 << 4], dim=-1),
        )
    return None, None


def _write_steps(layout: Layout, blocks: Tensor, parts: Unpacked) -> None:
    if parts.steps is None:
        return
    at = layout.steps_at
    steps = torch.unflatten(parts.steps.view(torch.uint8), -1, (blocks.shape[-2], -1))
    if layout.steps is Steps.BYTES:
        blocks[..., at : at + 16] = steps
    elif layout.steps is Steps.PLANES:
        Plane(at + 2, 4, 1).write(blocks, steps + 32)
        Plane(at, 2, 1).write(blocks, steps + 32 >> 4)
    elif parts.minimum_steps is not None:
        early, late = torch.stack([steps, parts.minimum_steps.reshape(steps.shape)], dim=-2).chunk(2, dim=-1)
        blocks[..., at : at + 8] = (early | late >> 4 << 6).flatten(-2)
        Plane(at + 8, 4, 4).write(blocks, late.flatten(-2))
