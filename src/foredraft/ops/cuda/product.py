"""Products with weights that stay as they are stored and are widened tile by tile, for one matrix or for experts."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.ops.cuda.launch import INTERPRETED, add_product, launch, parts, power_of_two
from foredraft.ops.cuda.planes import Planes
from foredraft.ops.formats import BLOCK_FORMATS, Format
from foredraft.ops.weight import Weight

FORMATS = (Format.FP32, Format.BF16, Format.FP16, Format.FP8, Format.INT8, Format.MXFP4, *BLOCK_FORMATS)
"""Those that the kernel reads."""

_TILE_DEPTH = 128
_TILE_COLUMNS = 256 if INTERPRETED else 32


@dataclass(frozen=True)
class Grouping:
    """Which expert each of a pass's choices takes. A row's choices are neighbours."""

    order: Tensor  # [choices], sorted by expert
    starts: Tensor  # [experts + 1] in that order


Placed = Weight | Planes
"""A matrix, or a stack of them, that `times` can read. Its inputs come in the order of its stored columns."""


def placed(weight: Weight, device: torch.device) -> Placed:
    """A copy, which lets go of the mapped checkpoint file."""
    return Planes.of(weight, device) if weight.format.in_blocks else weight.copied_to(device)


def times(inputs: Tensor, weight: Placed) -> Tensor:
    """A product reads its input in the weight's own floating-point type, or else in bf16."""
    inputs = inputs.to(weight.format.dtype)
    if isinstance(weight, Weight) and not weight.format.is_quantised:
        return inputs @ weight.values.T
    return _tiled(inputs.contiguous(), weight, None, None)


def grouped_times(inputs: Tensor, weights: Placed, biases: Tensor | None, grouping: Grouping) -> Tensor:
    """With a stack of experts' matrices. The output has a row for each choice; `inputs`, for each row or choice."""
    return _tiled(inputs.to(weights.format.dtype).contiguous(), weights, biases, grouping)


def _tiled(inputs: Tensor, weight: Placed, biases: Tensor | None, grouping: Grouping | None) -> Tensor:
    num_experts = len(grouping.starts) - 1 if grouping else 1
    rows = len(grouping.order) if grouping else len(inputs)
    height = 16 if rows <= 16 * num_experts else 64
    num_tiles = min(rows, num_experts + rows // height) if grouping else parts(rows, height)
    order, starts = (grouping.order, grouping.starts) if grouping else (None, None)
    out = inputs.new_empty((rows, weight.num_rows), dtype=torch.float32)
    launch(
        _multiply, (num_tiles, parts(weight.num_rows, _TILE_COLUMNS)),
        inputs, biases, out, order, starts, rows, **_operands(weight),
        WIDTH=weight.num_rows, DEPTH=inputs.shape[1], GROUP=weight.format.group_size,
        EXPERTS=num_experts, EXPERT_LANES=power_of_two(num_experts), CHOICES=rows // len(inputs),
        ROWS=height, COLUMNS=_TILE_COLUMNS, STEP=_TILE_DEPTH,
    )  # fmt: skip
    return out


def _operands(weight: Placed) -> dict[str, object]:
    """The kernel's arguments that describe a weight. Block formats differ only in which arrays they have."""
    if isinstance(weight, Weight):
        values = weight.values.view(torch.uint8) if weight.format.is_quantised else weight.values
        absent = dict.fromkeys(("high", "steps", "minima", "minimum_steps", "zeros", "levels", "BITS", "ZERO", "SPAN"))
        return {"values": values, "scales": weight.scales, "FORMAT": weight.format.label, **absent}
    arrays = weight.parts
    num_spans = (arrays.scales if arrays.steps is None else arrays.steps).shape[-1]
    return {
        "values": arrays.codes,
        "scales": arrays.scales,
        "high": weight.high,
        "steps": arrays.steps,
        "minima": arrays.minima,
        "minimum_steps": arrays.minimum_steps,
        "zeros": None if isinstance(arrays.zeros, int) else arrays.zeros,
        "levels": weight.levels,
        "FORMAT": "planes",
        "BITS": weight.format.bits,
        "ZERO": arrays.zeros if isinstance(arrays.zeros, int) else 0,
        "SPAN": weight.padded_depth // num_spans,
    }


@triton.jit
def _integers(
    plane, row, inside, start, DEPTH: tl.constexpr, BITS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A tile of those that are packed into bytes."""
    place = start * BITS // 8 + tl.arange(0, STEP * BITS // 8)[None, :]
    stored = inside[:, None] & (place < DEPTH * BITS // 8)
    byte = tl.load(plane + row[:, None] * (DEPTH * BITS // 8) + place, stored, 0).to(tl.int32)
    shifts = tl.arange(0, 8 // BITS) * BITS
    return tl.reshape(byte[:, :, None] >> shifts[None, None, :] & ((1 << BITS) - 1), (COLUMNS, STEP))


@triton.jit
def _factors(array, row, inside, first, DEPTH: tl.constexpr, SHARED_BY: tl.constexpr):
    """For the spans of a tile that begin at the columns `first`, from an array with one for every few columns."""
    stored = inside[:, None, None] & (first < DEPTH)
    return tl.load(array + row[:, None, None] * (DEPTH // SHARED_BY) + first // SHARED_BY, stored, 0).to(tl.float32)


@triton.jit
def _from_planes(
    low, high, scales, steps, minima, minimum_steps, zeros, levels, row, inside, start,
    DEPTH: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`Unpacked.floats` for a tile. `DEPTH` is of whole blocks, and a span is the columns that share every factor."""
    if high is None:
        codes = _integers(low, row, inside, start, DEPTH, BITS, COLUMNS, STEP)
    else:
        codes = _integers(low, row, inside, start, DEPTH, 4, COLUMNS, STEP)
        codes |= _integers(high, row, inside, start, DEPTH, BITS - 4, COLUMNS, STEP) << 4
    codes = tl.reshape(codes, (COLUMNS, STEP // SPAN, SPAN))
    first = start + tl.arange(0, STEP // SPAN)[None, :, None] * SPAN
    if levels is not None:
        x = tl.load(levels + codes)
    elif zeros is not None:
        x = codes.to(tl.float32) - _factors(zeros, row, inside, first, DEPTH, BLOCK)
    else:
        x = (codes - ZERO).to(tl.float32)
    scale = _factors(scales, row, inside, first, DEPTH, BLOCK)
    if steps is not None:
        scale *= _factors(steps, row, inside, first, DEPTH, SPAN)
    x *= scale
    if minima is not None:
        minimum = _factors(minima, row, inside, first, DEPTH, BLOCK)
        if minimum_steps is not None:
            minimum *= _factors(minimum_steps, row, inside, first, DEPTH, SPAN)
        x -= minimum
    return tl.reshape(x, (COLUMNS, STEP))


@triton.jit
def _dequantised(
    values, scales, row, inside, start,
    GROUPS: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Most GPUs have no FP8 or FP4 type. Such a number's bits, moved into an fp16's, are off by a power of two."""
    group = start // GROUP + tl.arange(0, STEP // GROUP)[None, :, None]
    place = tl.arange(0, GROUP)[None, None, :]
    stored = inside[:, None, None] & (group < GROUPS)
    group += row[:, None, None] * GROUPS
    if FORMAT == "int8":
        x = tl.load(values + group * GROUP + place, stored, 0).to(tl.int8, bitcast=True).to(tl.float32)
    elif FORMAT == "mxfp4":
        byte = tl.load(values + group * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, None, :], stored, 0).to(tl.int32)
        code = tl.interleave(byte, byte >> 4)
        bits = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16)
        x = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384
    else:
        tl.static_assert(FORMAT == "fp8", "this format has no kernel")
        byte = tl.load(values + group * GROUP + place, stored, 0).to(tl.int32)
        bits = ((byte & 128) << 8 | (byte & 127) << 7).to(tl.uint16)
        x = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return tl.reshape(x * tl.load(scales + group, stored, 0.0).to(tl.float32), (COLUMNS, STEP))


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    inputs, biases, out, order, starts, num_rows,
    values, scales, high, steps, minima, minimum_steps, zeros, levels,
    FORMAT: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr, SPAN: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERT_LANES: tl.constexpr, CHOICES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = column < WIDTH
    if order is None:
        row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        live = row < num_rows
        weight_row = column.to(tl.int64)
    else:  # each expert's choices fill tiles of their own, and the grid is sized for the worst case
        lane = tl.arange(0, EXPERT_LANES)
        counts = tl.load(starts + lane + 1, lane < EXPERTS, 0) - tl.load(starts + lane, lane < EXPERTS, 0)
        num_tiles = (counts + ROWS - 1) // ROWS
        earlier = tl.cumsum(num_tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int32), 0)
        if expert >= EXPERTS:
            return
        own_tile = tile - tl.sum(tl.where(earlier, num_tiles, 0), 0)
        place = tl.load(starts + expert) + own_tile * ROWS + tl.arange(0, ROWS)
        live = place < tl.load(starts + expert + 1)
        row = tl.load(order + place, live, 0)
        weight_row = expert.to(tl.int64) * WIDTH + column
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        depth = start + tl.arange(0, STEP)[None, :]
        x = tl.load(inputs + (row // CHOICES)[:, None] * DEPTH + depth, live[:, None] & (depth < DEPTH), 0.0)
        if scales is None:
            w = tl.load(values + weight_row[:, None] * DEPTH + depth, real[:, None] & (depth < DEPTH), 0.0)
        elif FORMAT == "planes":
            w = _from_planes(
                values, high, scales, steps, minima, minimum_steps, zeros, levels, weight_row, real, start,
                (DEPTH + GROUP - 1) // GROUP * GROUP, GROUP, SPAN, BITS, ZERO, COLUMNS, STEP,
            )  # fmt: skip
        else:
            w = _dequantised(
                values, scales, weight_row, real, start, (DEPTH + GROUP - 1) // GROUP, GROUP, FORMAT, COLUMNS, STEP
            )
        sums = add_product(x, tl.trans(w.to(x.dtype)), sums)
    if biases is not None:
        sums += tl.load(biases + weight_row, real, 0.0)[None, :]
    tl.store(out + row[:, None] * WIDTH + column[None, :], sums, live[:, None] & real[None, :])
