"""The kernels before and after a matrix product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.ops.cuda.launch import launch, parts, power_of_two, silu, tile_height
from foredraft.ops.protocol import Norm

_MOST_COLUMNS = 1024


def normed(inputs: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    (rows, width), out = inputs.shape, torch.empty_like(inputs, dtype=dtype, memory_format=torch.contiguous_format)
    columns = power_of_two(width)
    height = tile_height(64, columns)
    arguments = inputs.contiguous(), norm.weight, out, rows, norm.epsilon
    launch(_norm, (parts(rows, height),), *arguments, WIDTH=width, ROWS=height, COLUMNS=columns)
    return out


def finished(
    products: Tensor, bias: Tensor | None, residual: Tensor | None, gated: bool, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The products plus the bias; with `gated`, silu of their first half times the second; added to the residual."""
    rows, width = len(products), products.shape[1] // (1 + gated)
    out = products.new_empty((rows, width), dtype=dtype) if residual is None else residual.contiguous()
    columns = min(_MOST_COLUMNS, power_of_two(width))
    height = tile_height(64, columns)
    grid, constants = (parts(rows, height), parts(width, columns)), {"GATED": gated, "ADDS": residual is not None}
    launch(_finish, grid, products, bias, out, rows, WIDTH=width, ROWS=height, COLUMNS=columns, **constants)
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _norm(inputs, weight, out, num_rows, epsilon, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < num_rows) & (column < WIDTH)
    x = tl.load(inputs + row * WIDTH + column, inside, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    tl.store(out + row * WIDTH + column, x * tl.load(weight + column, column < WIDTH, 0.0), inside)


@triton.jit
def _biased(products, bias, row_start, column, inside):
    x = tl.load(products + row_start + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column + 0 * row_start, inside, 0.0)
    return x


@triton.jit(do_not_specialize=["num_rows"])
def _finish(
    products, bias, out, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GATED: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < num_rows) & (column < WIDTH)
    if GATED:
        x = silu(_biased(products, bias, 2 * WIDTH * row, column, inside))
        x *= _biased(products, bias, 2 * WIDTH * row, WIDTH + column, inside)
    else:
        x = _biased(products, bias, WIDTH * row, column, inside)
    if ADDS:
        x += tl.load(out + row * WIDTH + column, inside, 0.0)
    tl.store(out + row * WIDTH + column, x, inside)
