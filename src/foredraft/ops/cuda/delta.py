"""Gated DeltaNet. One kernel steps through a prompt, an anchor or a tree with a panel of the state in registers."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from foredraft.ops.cuda.launch import launch, parts, power_of_two, silu, tile_height
from foredraft.ops.protocol import STATE_COLUMNS, DeltaWeights

_PANEL = tl.constexpr(STATE_COLUMNS)
_MOST_CHANNELS = 1024


@dataclass(frozen=True)
class CudaDeltaRule:
    weights: DeltaWeights

    def __call__(self, projected: Tensor, states: Tensor, histories: Tensor, plan: Any) -> Tensor:
        weights, shape, (rows, width) = self.weights, self.weights.shape, projected.shape
        mixed, out = projected.new_empty((rows, shape.channels)), projected.new_zeros((rows, shape.output_size))

        columns = min(_MOST_CHANNELS, power_of_two(shape.channels))
        sizes = {"WIDTH": width, "CHANNELS": shape.channels, "TAPS": shape.kernel_size, "COLUMNS": columns}
        height, num_blocks = tile_height(64, columns), parts(shape.channels, columns)
        arguments = projected, histories, weights.convolution, plan.rows, mixed, rows
        launch(_convolve, (parts(rows, height), num_blocks), *arguments, **sizes, ROWS=height)
        if shape.kernel_size > 1:
            grid, kept = (len(plan.requests), num_blocks), power_of_two(shape.kernel_size - 1)
            launch(_remember, grid, projected, histories, plan.requests, **sizes, KEPT=kept)

        key_lanes = power_of_two(shape.key_size)
        heads = tile_height(shape.value_heads, key_lanes * STATE_COLUMNS)
        launch(
            _scan, (len(plan.requests), parts(shape.value_heads, heads), shape.state[1]),
            projected, mixed, states, weights.decay_rates, weights.decay_bias, plan.requests, plan.rows, plan.trials,
            out, WIDTH=width, KEY_HEADS=shape.key_heads, VALUE_HEADS=shape.value_heads, KEY_SIZE=shape.key_size,
            VALUE_SIZE=shape.value_size, KEY_LANES=key_lanes, HEADS=heads,
        )  # fmt: skip

        count, lanes = rows * shape.value_heads, power_of_two(shape.value_size)
        height, norm = tile_height(1024, lanes), weights.norm
        arguments = out, projected, norm.weight, norm.epsilon, count, width, shape.channels  # type: ignore[assignment]
        launch(_gated_norm, (parts(count, height),), *arguments, shape.value_heads, shape.value_size, height, lanes)
        return out


@triton.jit(do_not_specialize=["num_rows"])
def _convolve(
    projected, histories, taps, rows, mixed, num_rows,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A row reaches back along its ancestors, and then into the history, whose newest entry counts as row -1."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    seat = tl.load(rows + 2 * row + 1, row < num_rows, -1).to(tl.int64)
    live, source, total = (seat >= 0) & (channel < CHANNELS), row, tl.zeros((ROWS, COLUMNS), tl.float32)
    for lag in tl.static_range(TAPS):
        x = tl.load(projected + source * WIDTH + channel, live & (source >= 0), 0.0)
        x += tl.load(histories + ((seat + 1) * (TAPS - 1) + source) * CHANNELS + channel, live & (source < 0), 0.0)
        total += x * tl.load(taps + (TAPS - 1 - lag) * CHANNELS + channel, channel < CHANNELS, 0.0)
        source = tl.where(source >= 0, tl.load(rows + 2 * source, (seat >= 0) & (source >= 0), -1), source - 1)
    tl.store(mixed + row * CHANNELS + channel, silu(total), live)


@triton.jit
def _remember(
    projected, histories, requests,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, COLUMNS: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    request = requests + 5 * tl.program_id(0)
    count = tl.load(request + 2)
    if count == 0:
        return
    place, channel = tl.arange(0, KEPT)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, source = (place < TAPS - 1) & (channel < CHANNELS), count + place - (TAPS - 1)
    history = histories + (tl.load(request).to(tl.int64) * (TAPS - 1) + place) * CHANNELS + channel
    x = tl.load(projected + (tl.load(request + 1) + source).to(tl.int64) * WIDTH + channel, inside & (source >= 0), 0.0)
    x += tl.load(history + count * CHANNELS, inside & (source < 0), 0.0)
    tl.debug_barrier()
    tl.store(history, x, inside)


@triton.jit
def _softplus(x):
    """The quotient restores what rounding took from 1 + small, as log1p would."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(1 + small == 1, small, tl.log(1 + small) * small / (1 + small - 1))


@triton.jit
def _step(
    state,
    queries,
    keys,
    values,
    strengths,
    sizes,
    rates,
    bias,
    out,
    head_live,
    key_live,
    value_live,
    SIZE: tl.constexpr,
):
    query, key = tl.load(queries, key_live, 0.0), tl.load(keys, key_live, 0.0)
    query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + 1e-6) * SIZE)
    key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + 1e-6)
    state *= tl.exp(-rates * _softplus(tl.load(sizes, head_live, 0.0) + bias))
    surprise = tl.load(values, value_live, 0.0) - tl.sum(key * state, 1, keep_dims=True)
    state += key * (tl.sigmoid(tl.load(strengths, head_live, 0.0)) * surprise)
    tl.store(out, tl.sum(query * state, 1, keep_dims=True), value_live)
    return state


@triton.jit
def _scan(
    projected, mixed, states, decay_rates, decay_bias, requests, rows, trials, out,
    WIDTH: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, KEY_LANES: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """The certain rows move the stored state. Each branch of the tree is then walked from there."""
    request = requests + 5 * tl.program_id(0)
    first, count, trial_start, trial_end = (
        tl.load(request + 1),
        tl.load(request + 2),
        tl.load(request + 3),
        tl.load(request + 4),
    )
    if count + trial_end - trial_start == 0:
        return
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None, None]
    depth, place = tl.arange(0, KEY_LANES)[None, :, None], tl.arange(0, _PANEL)[None, None, :]
    column = tl.program_id(2) * _PANEL + place
    head_live = head < VALUE_HEADS
    key_live, value_live = head_live & (depth < KEY_SIZE), head_live & (column < VALUE_SIZE)
    panel = (tl.load(request).to(tl.int64) * VALUE_HEADS + head) * tl.num_programs(2) + tl.program_id(2)
    stored = states + (panel * KEY_SIZE + depth) * _PANEL + place
    queries = mixed + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + depth
    keys, values = queries + KEY_HEADS * KEY_SIZE, mixed + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + column
    strengths, outputs = projected + WIDTH - 2 * VALUE_HEADS + head, out + head * VALUE_SIZE + column
    rates, bias = tl.load(decay_rates + head, head_live, 0.0), tl.load(decay_bias + head, head_live, 0.0)

    state = tl.load(stored, key_live, 0.0)
    committed = state
    for step in range(count + trial_end - trial_start):
        row = tl.load(trials + trial_start + step - count, step >= count, 0) + tl.where(step < count, first + step, 0)
        state = tl.where(tl.load(rows + 2 * row) < first + count, committed, state)
        wide = row.to(tl.int64)
        at, gates = wide * (2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE), strengths + wide * WIDTH
        state = _step(
            state, queries + at, keys + at, values + at, gates, gates + VALUE_HEADS, rates, bias,
            outputs + wide * VALUE_HEADS * VALUE_SIZE, head_live, key_live, value_live, KEY_SIZE,
        )  # fmt: skip
        committed = tl.where(step < count, state, committed)
    tl.store(stored, committed, key_live)


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    out, projected, weight, epsilon, count,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    lane, column = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (lane < count) & (column < SIZE)
    x = tl.load(out + lane * SIZE + column, inside, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon) * tl.load(weight + column, column < SIZE, 0.0)
    gates = tl.load(projected + lane // HEADS * WIDTH + CHANNELS + lane % HEADS * SIZE + column, inside, 0.0)
    tl.store(out + lane * SIZE + column, x * silu(gates), inside)
