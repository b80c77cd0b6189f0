"""A weight as a value with a type: its format, its shape, and how ranks split it. Readers make it, backends pack it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.ops import blocks, formats, rounding, widening
from foredraft.ops.blocks import Plane, Unpacked
from foredraft.ops.formats import Format
from foredraft.ops.groups import NO_INPUT, grouped, in_input_order

_PLAIN_FORMATS = {format.dtype: format for format in Format if not format.is_quantised}
_CHUNK_ELEMENTS = 1 << 18  # few enough to stay in the processor's cache


class Axis(Enum):
    ROWS = "rows"  # each rank gives some of the outputs
    COLUMNS = "columns"  # each rank reads some of the inputs, and the ranks' outputs are summed


@dataclass(frozen=True)
class Split:
    """Each rank takes a part of an axis: whole heads, or by default any channels."""

    heads: int | None = None
    kind: str = ""  # of the heads, for a message
    repeatable: bool = False  # whether several ranks may hold one head, if there are too few
    axis: Axis = Axis.ROWS

    def fits(self, num_ranks: int) -> bool:
        return not self.heads or not self.heads % num_ranks or (self.repeatable and not num_ranks % self.heads)


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [rows, depth], or a stack of them. Its tensors may be mapped from a file, or be a trainer's."""

    format: Format
    depth: int
    values: Tensor  # [..., rows, depth]; if quantised, [..., rows, the bytes of all groups]
    scales: Tensor | None = None  # [..., rows, groups]
    split: Split | None = None  # None if every rank has all of it
    order: Tensor | None = None  # int32: the input that each stored column of whole blocks reads, or `NO_INPUT`

    def __post_init__(self) -> None:
        format = self.format
        if self.order is not None and (not format.in_blocks or len(self.order) % format.group_size):
            raise ValueError(f"{len(self.order)} columns in an order of their own are no whole blocks of {format}")
        groups = -(-self.stored_depth // format.group_size)
        width = groups * format.value_bytes // format.value_dtype.itemsize
        if self.values.dtype != format.value_dtype or self.values.shape[-1] != width:
            raise ValueError(f"{self.values.dtype} {list(self.values.shape)} are not rows of {self.depth} in {format}")
        found = None if self.scales is None else (self.scales.dtype, self.scales.shape)
        if found != (format.scale_dtype and (format.scale_dtype, (*self.values.shape[:-1], groups))):
            raise ValueError(f"the scales do not fit {format} weights of shape {list(self.shape)}")

    @classmethod
    def of(cls, numbers: Tensor, split: Split | None = None) -> Self:
        """From plain floating-point numbers, which it shares."""
        if not numbers.is_floating_point() or numbers.itemsize == 1:
            raise ValueError(f"{numbers.dtype} values are no weights without their format and scales")
        numbers = numbers if numbers.dtype in _PLAIN_FORMATS else numbers.float()
        return cls(_PLAIN_FORMATS[numbers.dtype], numbers.shape[-1], numbers, None, split)

    @classmethod
    def of_fp8(cls, values: Tensor, scales: Tensor, block: tuple[int, int]) -> Self:
        """From FP8 values with a scale for each block of rows and columns. Blocks that cut a group give bf16."""
        height, width = block
        rows, depth = values.shape[-2:]
        by_row = scales.float()[..., torch.arange(rows) // height, :]
        if depth % Format.FP8.group_size or width % Format.FP8.group_size:
            return cls.of((values.float() * by_row[..., torch.arange(depth) // width]).bfloat16())
        return cls(Format.FP8, depth, values, by_row[..., torch.arange(0, depth, Format.FP8.group_size) // width])

    @classmethod
    def of_mxfp4(cls, blocks: Tensor, exponents: Tensor) -> Self:
        """From codes [..., rows, groups, 16] and scales [..., rows, groups] of 2 ** (byte - 127), both uint8."""
        bits = (exponents.to(torch.int16) << 7).clamp_(min=1 << 6)  # a bf16's exponent; the least scale is subnormal
        depth = exponents.shape[-1] * Format.MXFP4.group_size
        return cls(Format.MXFP4, depth, blocks.flatten(-2), bits.view(torch.bfloat16))

    @classmethod
    def of_gguf(cls, type_name: str, stored: Tensor) -> Self:
        """From a tensor's bytes [..., rows, bytes], which it shares and does not read."""
        format = formats.GGUF_FORMATS[type_name]
        return cls.from_stored(format, stored.view(format.value_dtype))

    @classmethod
    def of_groups(cls, codes: Tensor, scales: Tensor, zeros: Tensor, bits: int, groups: int | Tensor) -> Self:
        """The numbers `scale * (code - zero)`, from uint8 codes [rows, depth], and scales and zeros [rows, groups].

        `groups` is their size, or each column's group.
        """
        depth = codes.shape[-1]
        inputs = torch.arange(depth)
        of_columns = inputs // groups if isinstance(groups, int) else groups.long()
        parts = Unpacked(codes, scales, zeros=zeros.to(torch.uint8))
        return cls._ordered(*grouped(parts, bits, of_columns, inputs), depth)

    @classmethod
    def from_stored(cls, format: Format, stored: Tensor) -> Self:
        """The inverse of `stored`, for rows of whole groups."""
        if format.scale_dtype is None:
            return cls(format, stored.shape[-1] * stored.itemsize // format.group_bytes * format.group_size, stored)
        groups = stored.shape[-1] // format.group_bytes
        values, scales = stored.tensor_split([groups * format.value_bytes], dim=-1)
        return cls(format, groups * format.group_size, values, scales.clone().contiguous().view(format.scale_dtype))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of weights of one format, end to end."""
        first = parts[0]
        if not all(map(first.can_join, parts)):
            raise ValueError("only weights of one format, depth and order can be joined")
        if len(parts) == 1:
            return first
        scales = [part.scales for part in parts if part.scales is not None]
        values = torch.cat([part.values for part in parts], dim=-2)
        return replace(first, values=values, scales=torch.cat(scales, dim=-2) if scales else None)

    @classmethod
    def runs(cls, weights: Iterable[Self]) -> list[list[Self]]:
        """Neighbours that can be joined."""
        runs: list[list[Self]] = []
        for weight in weights:
            if not runs or not weight.can_join(runs[-1][0]):
                runs.append([])
            runs[-1].append(weight)
        return runs

    def can_join(self, other: "Weight") -> bool:
        if (self.format, self.depth) != (other.format, other.depth):
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return torch.equal(self.order, other.order)

    @property
    def stored_depth(self) -> int:
        return self.depth if self.order is None else len(self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], self.depth

    @property
    def num_rows(self) -> int:
        return self.values.shape[-2]

    def __getitem__(self, index: int) -> Self:
        """One matrix of a stack."""
        return self.rearranged(lambda tensor: tensor[index])

    def rows(self, which: slice | list[int] | Tensor) -> Self:
        return self.rearranged(lambda tensor: tensor[..., which, :])

    def columns(self, part: slice) -> Self:
        """Exactly. A block that is cut is kept whole, with an order. Other groups that are cut give fp32."""
        start, stop, _ = part.indices(self.depth)
        size, width = self.format.group_size, self.format.value_bytes
        if not self.format.is_quantised:
            return replace(self, depth=stop - start, values=self.values[..., start:stop])
        if self.order is not None or start % size or (stop % size and stop < self.depth):
            return self._cut_blocks(start, stop) if self.format.in_blocks else self.to(Format.FP32).columns(part)
        first, end = start // size, -(-stop // size)
        values = self.values[..., first * width : end * width]
        scales = None if self.scales is None else self.scales[..., first:end]
        return replace(self, depth=stop - start, values=values, scales=scales)

    def permuted(self, sources: Tensor) -> Self:
        """Exactly, with column `sources[j]` as column j. Whole blocks are moved, and others get an order."""
        format, size = self.format, self.format.group_size
        if not format.is_quantised:
            return replace(self, values=self.values[..., sources])
        moved = sources[::size] // size
        in_whole_blocks = torch.equal(sources, (moved[:, None] * size + torch.arange(size)).flatten())
        if format.in_blocks and self.order is None and in_whole_blocks:
            return replace(self, values=self._blocks(moved))
        if not format.widened.in_blocks:
            return self.to(Format.FP32).permuted(sources)
        inputs = self.full_order()
        return replace(self, order=torch.where(inputs == NO_INPUT, NO_INPUT, sources.argsort()[inputs]).int())

    def rearranged(self, change: Callable[[Tensor], Tensor]) -> Self:
        """With `change` applied to the values and the scales alike. It must leave their last axis as it is."""
        return replace(self, values=change(self.values), scales=None if self.scales is None else change(self.scales))

    def full_order(self) -> Tensor:
        """Its order, whether it has one of its own or not."""
        if self.order is not None:
            return self.order
        return functional.pad(torch.arange(self.depth).int(), (0, -self.depth % self.format.group_size), value=NO_INPUT)

    def copied_to(self, device: torch.device) -> Self:
        """A contiguous copy, which lets go of the mapped checkpoint file."""
        copy = self.rearranged(lambda tensor: tensor.to(device, copy=True, memory_format=torch.contiguous_format))
        return copy if self.order is None else replace(copy, order=self.order.to(device))

    def unpacked(self) -> Unpacked:
        """Its own integers and scales, for one of `BLOCK_FORMATS`. They take a byte each: ask for few rows at once."""
        return blocks.unpacked(self.format, self.values)

    def floats(self) -> Tensor:
        """The numbers that it stands for, in float32."""
        if self.format.widened is not self.format:
            return self.widened().floats()
        if self.scales is not None:
            return formats.restored(self.format, self.values, self.scales)[..., : self.depth]
        if not self.format.in_blocks:
            return self.values.float()
        stored = self.unpacked().floats()
        return stored[..., : self.depth] if self.order is None else in_input_order(stored, self.order, self.depth)

    def stored(self) -> Tensor:
        """One tensor for a file, in which a quantised row has all of its values and then all of its scales."""
        if self.scales is None:
            return self.values.contiguous()
        return torch.cat([self.values, self.scales.contiguous().view(self.values.dtype)], dim=-1)

    def to(self, format: Format) -> Self:
        """Itself, if it has that format. For a quantised one to which nothing is rounded, others become bf16."""
        if format is self.format or self._is_regrouped(format):
            return self
        if format is self.format.widened:
            return self.widened()
        if format.is_roundable:
            return self._by_chunks(lambda part: part._rounded(format))
        if self.format.is_quantised:
            return self._by_chunks(lambda part: self.of(part.floats().to(format.dtype)))
        return replace(self, format=format.unquantised, values=self.values.to(format.dtype))

    def widened(self) -> Self:
        """The same numbers in `format.widened`."""
        format = self.format
        if format.widened is format:
            return self
        if format is Format.GGUF_MXFP4:
            return self._by_chunks(lambda part: part._as_mxfp4())
        return self._by_chunks(lambda part: part._in_wider_blocks())

    def unordered(self) -> Self:
        """Itself, if its columns are in the inputs' order, and otherwise the same numbers in fp32."""
        return self if self.order is None else self.to(Format.FP32)

    def within(self, kept: Collection[Format], *, ordered: bool = False) -> Self:
        """As a backend with these formats keeps it. Only an `ordered` one takes an order of columns."""
        return self.to(self.format.among(kept) if ordered or self.order is None else Format.FP32)

    def _is_regrouped(self, format: Format) -> bool:
        """Whether it may be a part of a weight in that format, whose groups a cut has made smaller."""
        return format.bits == self.format.bits and {format, self.format} <= set(formats.GROUPED_FORMATS.values())

    def _by_chunks(self, convert: Callable[[Self], Self]) -> Self:
        """Converted a few rows at a time, so that no more than the result is ever held."""
        flat = self.rearranged(lambda tensor: tensor.flatten(0, -2))
        step = max(1, _CHUNK_ELEMENTS // self.depth)
        first = convert(flat.rows(slice(step)))
        whole = first.rearranged(lambda tensor: tensor.new_empty((flat.num_rows, tensor.shape[-1])))
        for start in range(0, flat.num_rows, step):
            rows = slice(start, start + step)
            part = convert(flat.rows(rows)) if start else first
            whole.values[rows] = part.values
            if whole.scales is not None and part.scales is not None:
                whole.scales[rows] = part.scales
        return replace(whole.rearranged(lambda tensor: tensor.view(*self.shape[:-1], -1)), split=self.split)

    def _rounded(self, format: Format) -> Self:
        if format.in_blocks:
            return type(self)(format, self.depth, rounding.rounded(format, self.floats()))
        return type(self)(format, self.depth, *formats.rounded_to_int8(self.floats()))

    def _in_wider_blocks(self) -> Self:
        format = self.format.widened
        num_blocks = -(-self.stored_depth // format.group_size)
        values = widening.widened(self.format, self.values)[..., : num_blocks * format.group_bytes]
        return replace(self, format=format, values=values)

    def _as_mxfp4(self) -> Self:
        stored = torch.unflatten(self.values, -1, (-1, self.format.group_bytes))
        codes = torch.empty_like(stored[..., 1:])
        Plane(0, 4, 1).write(codes, Plane(1, 4, 16).read(stored, self.format.group_size))
        return self.of_mxfp4(codes, stored[..., 0])

    def _cut_blocks(self, start: int, stop: int) -> Self:
        format = self.format
        if format is Format.GGUF_MXFP4:
            return self.widened().columns(slice(start, stop))
        size = format.group_size
        inputs = self.full_order()
        inputs = torch.where((inputs >= start) & (inputs < stop), inputs - start, NO_INPUT).int()
        if format in formats.GROUPED_FORMATS.values():
            regrouped = grouped(self.unpacked(), format.bits, torch.arange(len(inputs)) // size, inputs)
            return replace(self._ordered(*regrouped, stop - start), split=self.split)
        used = (inputs.view(-1, size) != NO_INPUT).any(1)
        order = inputs.view(-1, size)[used].flatten()
        return replace(self._ordered(format, self._blocks(used), order, stop - start), split=self.split)

    def _blocks(self, which: Tensor) -> Tensor:
        return torch.unflatten(self.values, -1, (-1, self.format.group_bytes))[..., which, :].flatten(-2)

    @classmethod
    def _ordered(cls, format: Format, values: Tensor, order: Tensor, depth: int) -> Self:
        """With the order only if it changes something."""
        is_plain = torch.equal(order[:depth], torch.arange(depth, dtype=order.dtype))
        return cls(format, depth, values, order=None if is_plain else order)
