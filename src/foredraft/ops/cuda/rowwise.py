"""The kernels before and after a matrix product."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.ops.cuda.launch import launch, parts, power_of_two, silu, tile_height
from foredraft.ops.protocol import Gate, Norm

_MOST_COLUMNS = 1024
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def normed(inputs: Tensor, norm: Norm, dtype: torch.dtype = torch.float32, residual: Tensor | None = None) -> Tensor:
    """Each run of as many columns as the weight has, normed by itself, and added to the residual."""
    out = inputs.new_empty(inputs.shape, dtype=dtype) if residual is None else residual.contiguous()
    width = len(norm.weight)
    runs = inputs.numel() // width
    columns = power_of_two(width)
    height = tile_height(64, columns)
    launch(
        _norm, (parts(runs, height),), inputs.contiguous(), norm.weight, out, runs, norm.epsilon,
        WIDTH=width, ROWS=height, COLUMNS=columns, ADDS=residual is not None,
    )  # fmt: skip
    return out


def finished(
    products: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    gate: Gate | None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The products plus the bias; with a gate, their second half gated by the first; added to the residual."""
    rows = len(products)
    width = products.shape[1] // (2 if gate else 1)
    out = products.new_empty((rows, width), dtype=dtype) if residual is None else residual.contiguous()
    columns = min(_MOST_COLUMNS, power_of_two(width))
    height = tile_height(64, columns)
    launch(
        _finish, (parts(rows, height), parts(width, columns)), products, bias, out, rows, **gating(gate),
        WIDTH=width, ROWS=height, COLUMNS=columns, ADDS=residual is not None,
    )  # fmt: skip
    return out


def gating(gate: Gate | None) -> dict[str, object]:
    """The arguments of `gated`."""
    activation, slope, limit = (gate.activation, gate.slope, gate.limit) if gate else ("none", 0, 0)
    return {"slope": float(slope), "limit": float(limit), "ACTIVATION": activation}


@triton.jit(do_not_specialize=["num_rows"])
def _norm(
    inputs, weight, out, num_rows, epsilon,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < num_rows) & (column < WIDTH)
    x = tl.load(inputs + row * WIDTH + column, inside, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    x *= tl.load(weight + column, column < WIDTH, 0.0)
    if ADDS:
        x += tl.load(out + row * WIDTH + column, inside, 0.0)
    tl.store(out + row * WIDTH + column, x, inside)


@triton.jit
def gated(values, gates, slope, limit, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = silu(gates) * values
    elif ACTIVATION == "gelu":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        x = gates * tl.sigmoid((gates + 0.044715 * gates * gates * gates) * _GELU_SLOPE) * values
    elif ACTIVATION == "clamped":  # by comparisons, which hide no NaN
        gates = tl.where(gates > limit, limit, gates)
        values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
        x = gates * tl.sigmoid(slope * gates) * (values + 1)
    else:
        tl.static_assert(ACTIVATION == "sigmoid", "this activation has no kernel")
        x = tl.sigmoid(gates) * values
    return x


@triton.jit
def _biased(products, bias, row_start, column, inside):
    x = tl.load(products + row_start + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column + 0 * row_start, inside, 0.0)
    return x


@triton.jit(do_not_specialize=["num_rows"])
def _finish(
    products, bias, out, num_rows, slope, limit,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < num_rows) & (column < WIDTH)
    if ACTIVATION == "none":
        x = _biased(products, bias, WIDTH * row, column, inside)
    else:
        gates = _biased(products, bias, 2 * WIDTH * row, column, inside)
        x = gated(_biased(products, bias, 2 * WIDTH * row, WIDTH + column, inside), gates, slope, limit, ACTIVATION)
    if ADDS:
        x += tl.load(out + row * WIDTH + column, inside, 0.0)
    tl.store(out + row * WIDTH + column, x, inside)
