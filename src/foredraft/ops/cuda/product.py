"""Products with weights that stay as they are stored and are widened tile by tile, for one matrix or for experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.ops import quantised
from foredraft.ops.cuda.launch import INTERPRETED, add_product, launch, parts, power_of_two

_FORMATS = {torch.int8: "int8", quantised.INT4: "int4", quantised.FP8: "fp8"}
_TILE_DEPTH = 128
_TILE_COLUMNS = 256 if INTERPRETED else 32


@dataclass(frozen=True)
class Grouping:
    """Which expert each of a pass's choices takes. A row's choices are neighbours."""

    order: Tensor  # [choices], sorted by expert
    starts: Tensor  # [experts + 1] in that order


@dataclass(frozen=True)
class Matrix:
    """[out, in], or [experts, out, in]. Quantised values are bytes, with an axis for their groups."""

    values: Tensor
    scales: Tensor | None
    precision: torch.dtype

    @classmethod
    def of(cls, matrix: Tensor, device: torch.device) -> "Matrix":
        if (precision := quantised.precision_of(matrix)) not in _FORMATS:
            return cls(matrix.to(device, copy=True, memory_format=torch.contiguous_format), None, precision)
        values, scales = quantised.values_and_scales(matrix)
        return cls(values.view(torch.uint8).contiguous().to(device), scales.to(device), precision)

    def rows(self, ids: Tensor) -> Tensor:
        if self.scales is None:
            return self.values[ids].float()
        kind = torch.uint8 if self.precision == quantised.INT4 else self.precision
        return quantised.restored_groups(self.values[ids].view(kind), self.scales[ids])

    def times(self, inputs: Tensor, grouping: Grouping | None = None) -> Tensor:
        """With a grouping the output has a row for each choice, and `inputs` one for each row or each choice."""
        if self.scales is None and grouping is None:
            return inputs @ self.values.T
        num_experts, width = self.values.shape[:2] if grouping else (1, len(self.values))
        rows = len(grouping.order) if grouping else len(inputs)
        height = 16 if rows <= 16 * num_experts else 64
        num_tiles = min(rows, num_experts + rows // height) if grouping else parts(rows, height)
        out = inputs.new_empty((rows, width), dtype=torch.float32)
        tables: Sequence[Any] = (grouping.order, grouping.starts) if grouping else (None, None)
        launch(
            _multiply, (num_tiles, parts(width, _TILE_COLUMNS)), inputs, self.values, self.scales, out, *tables, rows,
            WIDTH=width, DEPTH=inputs.shape[1], FORMAT=_FORMATS.get(self.precision, "float"),
            GROUP=quantised.group_size(self.precision), EXPERTS=num_experts, EXPERT_LANES=power_of_two(num_experts),
            CHOICES=rows // len(inputs), ROWS=height, COLUMNS=_TILE_COLUMNS, STEP=_TILE_DEPTH,
        )  # fmt: skip
        return out


@triton.jit
def _dequantised(
    values, scales, row, inside, start,
    GROUPS: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    group = start // GROUP + tl.arange(0, STEP // GROUP)[None, :, None]
    place, stored = tl.arange(0, GROUP)[None, None, :], inside[:, None, None] & (group < GROUPS)
    group += row[:, None, None] * GROUPS
    if FORMAT == "int4":
        byte = tl.load(values + group * (GROUP // 2) + place % (GROUP // 2), stored, 0).to(tl.int32)
        x = (((tl.where(place < GROUP // 2, byte >> 4, byte) & 15) ^ 8) - 8).to(tl.float32)
    elif FORMAT == "int8":
        x = tl.load(values + group * GROUP + place, stored, 0).to(tl.int8, bitcast=True).to(tl.float32)
    else:  # GPUs before sm_89 have no FP8 type. Its bits, moved into an fp16's, are the number over 256
        byte = tl.load(values + group * GROUP + place, stored, 0).to(tl.int32)
        bits = ((byte & 128) << 8 | (byte & 127) << 7).to(tl.uint16)
        x = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return tl.reshape(x * tl.load(scales + group, stored, 0.0).to(tl.float32), (COLUMNS, STEP))


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    inputs, values, scales, out, order, starts, num_rows,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERT_LANES: tl.constexpr, CHOICES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tile, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if order is None:
        row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        live, weight_row = row < num_rows, column.to(tl.int64)
    else:  # each expert's choices fill tiles of their own, and the grid is sized for the worst case
        lane = tl.arange(0, EXPERT_LANES)
        counts = tl.load(starts + lane + 1, lane < EXPERTS, 0) - tl.load(starts + lane, lane < EXPERTS, 0)
        num_tiles = (counts + ROWS - 1) // ROWS
        earlier = tl.cumsum(num_tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int32), 0)
        if expert >= EXPERTS:
            return
        place = (
            tl.load(starts + expert) + (tile - tl.sum(tl.where(earlier, num_tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        )
        live = place < tl.load(starts + expert + 1)
        row, weight_row = tl.load(order + place, live, 0), expert.to(tl.int64) * WIDTH + column
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        depth = start + tl.arange(0, STEP)[None, :]
        x = tl.load(inputs + (row // CHOICES)[:, None] * DEPTH + depth, live[:, None] & (depth < DEPTH), 0.0)
        if FORMAT == "float":
            w = tl.load(values + weight_row[:, None] * DEPTH + depth, (column < WIDTH)[:, None] & (depth < DEPTH), 0.0)
        else:
            w = _dequantised(
                values,
                scales,
                weight_row,
                column < WIDTH,
                start,
                (DEPTH + GROUP - 1) // GROUP,
                GROUP,
                FORMAT,
                COLUMNS,
                STEP,
            )
        sums = add_product(x, tl.trans(w.to(x.dtype)), sums)
    tl.store(out + row[:, None] * WIDTH + column[None, :], sums, live[:, None] & (column < WIDTH)[None, :])
