"""Products with weights that stay as they are stored and are widened tile by tile, for one matrix or for experts.

A sum is never split, and goes through the depth in order, so that a row's result need not depend on its batch.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.ops.cuda import tiles
from foredraft.ops.cuda.launch import add_product, launch, parts, power_of_two
from foredraft.ops.cuda.planes import Planes
from foredraft.ops.cuda.rowwise import finished, gated, gating
from foredraft.ops.cuda.widening import dequantised, from_planes, operands
from foredraft.ops.formats import BLOCK_FORMATS, Format
from foredraft.ops.protocol import Gate
from foredraft.ops.weight import Weight

FORMATS = (Format.FP32, Format.BF16, Format.FP16, Format.FP8, Format.INT8, Format.MXFP4, *BLOCK_FORMATS)
"""Those that the kernel reads."""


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


def times(
    inputs: Tensor,
    weight: Placed,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    gate: Gate | None = None,
) -> Tensor:
    """The product, `finished`. It reads its input in the weight's own floating-point type, or else in bf16."""
    if isinstance(weight, Weight) and weight.format is Format.FP32:  # tensor cores would round it
        return finished(inputs @ weight.values.T, bias, residual, gate)
    return _tiled(inputs, weight, bias, residual, gate, None)


def grouped_times(inputs: Tensor, weights: Placed, biases: Tensor | None, grouping: Grouping) -> Tensor:
    """With a stack of experts' matrices. The output has a row for each choice; `inputs`, for each row or choice."""
    return _tiled(inputs, weights, biases, None, None, grouping)


def _tiled(
    inputs: Tensor,
    weight: Placed,
    biases: Tensor | None,
    residual: Tensor | None,
    gate: Gate | None,
    grouping: Grouping | None,
) -> Tensor:
    inputs = inputs.to(weight.format.dtype).contiguous()
    num_experts = len(grouping.starts) - 1 if grouping else 1
    rows = len(grouping.order) if grouping else len(inputs)
    if grouping:
        tile = tiles.of_experts(parts(rows, num_experts))
    else:
        tile = tiles.of_matrix(rows, weight.num_rows, weight.format, inputs.device)
    num_tiles = min(rows, num_experts + rows // tile.rows) if grouping else parts(rows, tile.rows)
    order, starts = (grouping.order, grouping.starts) if grouping else (None, None)
    width = weight.num_rows // (2 if gate else 1)
    out = inputs.new_empty((rows, width), dtype=torch.float32) if residual is None else residual.contiguous()
    launch(
        _multiply, (num_tiles, parts(weight.num_rows, tile.columns)),
        inputs, biases, out, order, starts, rows, **operands(weight), **gating(gate), ADDS=residual is not None,
        WIDTH=weight.num_rows, DEPTH=inputs.shape[1], GROUP=weight.format.group_size,
        EXPERTS=num_experts, EXPERT_LANES=power_of_two(num_experts), CHOICES=rows // len(inputs),
        ROWS=tile.rows, COLUMNS=tile.columns, STEP=tile.step, TURNED=weight.format.is_quantised,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    inputs, biases, out, order, starts, num_rows,
    values, scales, high, steps, minima, minimum_steps, zeros, levels,
    FORMAT: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr, SPAN: tl.constexpr,
    slope, limit, ACTIVATION: tl.constexpr, ADDS: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERT_LANES: tl.constexpr, CHOICES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = column < WIDTH
    weight_row = tl.minimum(column, WIDTH - 1).to(tl.int64)
    if ACTIVATION != "none":  # a gate lies beside its value
        weight_row = weight_row // 2 + weight_row % 2 * (WIDTH // 2)
    if order is None:
        row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        live = row < num_rows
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
        weight_row += expert.to(tl.int64) * WIDTH
    # Widened weights are the left operand. On the right, Hopper would order a short and a tall tile's sums differently.
    sums = tl.zeros((COLUMNS, ROWS) if TURNED else (ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        depth = start + tl.arange(0, STEP)[None, :]
        inside = (depth < DEPTH) | (DEPTH % STEP == 0)
        x = tl.load(inputs + (row // CHOICES)[:, None] * DEPTH + depth, live[:, None] & inside, 0.0)
        if scales is None:
            w = tl.load(values + weight_row[:, None] * DEPTH + depth, inside, 0.0)
        elif FORMAT == "planes":
            w = from_planes(
                values, high, scales, steps, minima, minimum_steps, zeros, levels, weight_row, real, start,
                (DEPTH + GROUP - 1) // GROUP * GROUP, GROUP, SPAN, BITS, ZERO, COLUMNS, STEP,
            )  # fmt: skip
        else:
            w = dequantised(
                values, scales, weight_row, real, start, (DEPTH + GROUP - 1) // GROUP, GROUP, FORMAT, COLUMNS, STEP
            )
        w = w.to(x.dtype)
        sums = add_product(w, tl.trans(x), sums) if TURNED else add_product(x, tl.trans(w), sums)
    if TURNED:
        sums = tl.trans(sums)
    if biases is not None:
        sums += tl.load(biases + weight_row)[None, :]
    if ACTIVATION == "none":
        _write(out, row, live, column, sums, WIDTH, ADDS)
    else:
        gates, ups = tl.split(tl.reshape(sums, (ROWS, COLUMNS // 2, 2)))
        pair = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        _write(out, row, live, pair, gated(ups, gates, slope, limit, ACTIVATION), WIDTH // 2, ADDS)


@triton.jit
def _write(out, row, live, column, numbers, WIDTH: tl.constexpr, ADDS: tl.constexpr):
    places = out + row[:, None] * WIDTH + column[None, :]
    inside = live[:, None] & (column < WIDTH)[None, :]
    if ADDS:
        numbers += tl.load(places, inside, 0.0)
    tl.store(places, numbers, inside)
