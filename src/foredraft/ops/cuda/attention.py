"""Tree attention over the paged cache, by the tasks of `views.py`."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from foredraft.core.batch import PAGE_SIZE
from foredraft.ops.cuda.launch import (
    INTERPRETED,
    add_product,
    launch,
    parts,
    power_of_two,
    tile_height,
)
from foredraft.ops.cuda.storing import store
from foredraft.ops.cuda.views import HEADER, NO_FORK, Task
from foredraft.ops.protocol import PLAIN_SCORING, HeadNorms, Scoring

_PAGE = tl.constexpr(PAGE_SIZE)
_HEADER = tl.constexpr(HEADER)
_NO_FORK = tl.constexpr(NO_FORK)
_TASK_SIZE = tl.constexpr(len(Task._fields))
_PARTS_AT_ONCE = tl.constexpr(1 if INTERPRETED else 8)  # whose loads are under way together
_WANTED_PROGRAMS = 1 if INTERPRETED else 256
_LOWEST = tl.constexpr(-1e30)  # finite, so that a stretch in which a row sees nothing gives no NaN
_LEAST_LANES = 16  # of a product's tile
_MOST_LANES = 64
# Shared memory holds a tile's queries and a page of keys and of values, twice if pages are fetched ahead. With wider
# heads than this, only the smallest tile without fetching ahead fits the 99 KiB of sm_86 and sm_89, or ROCm's 64.
_ROOMY_HEAD_BYTES = 512
_WHOLE_PAGE_HEAD_BYTES = 1024  # wider heads are read half a page at a time


@dataclass(frozen=True, eq=False)
class CudaCacheLayer:
    keys: Tensor
    values: Tensor

    def store(self, qkv: Tensor, rotation: Tensor | None, norms: HeadNorms | None, slots: Any) -> None:
        store(qkv, rotation, norms, self.keys, self.values, slots)

    def rotate(self, queries: Tensor, rotation: Tensor | None, norms: HeadNorms | None) -> None:
        store(queries, rotation, norms, self.keys, self.values, None)

    def attend(
        self,
        qkv: Tensor,
        views: Any,
        scoring: Scoring = PLAIN_SCORING,
        *,
        queries_only: bool = False,
    ) -> Tensor:
        _, kv_heads, size, _ = self.keys.shape
        heads = qkv.shape[1] // size - (0 if queries_only else 2 * kv_heads)
        group = heads // kv_heads
        channels = power_of_two(size, _LEAST_LANES)
        head_bytes = channels * self.keys.itemsize
        is_roomy = head_bytes <= _ROOMY_HEAD_BYTES
        most_lanes = _MOST_LANES if is_roomy else _LEAST_LANES
        tile_heads = min(power_of_two(group, _LEAST_LANES // views.tile_rows), most_lanes // views.tile_rows)
        head_tiles = kv_heads * parts(group, tile_heads)
        sums = qkv.new_empty((views.num_parts, heads, size))
        weights = qkv.new_empty((views.num_parts, heads, 2))
        launch(
            _attend, (head_tiles, max(parts(_WANTED_PROGRAMS, head_tiles), len(qkv) // views.tile_rows)),
            qkv, self.keys, self.values, views.table, sums, weights,
            size**-0.5 if scoring.scale is None else float(scoring.scale),
            STRIDE=qkv.stride(0), HEADS=heads, KV_HEADS=kv_heads, HEAD_SIZE=size, VALUE_SIZE=self.values.shape[3],
            CHANNELS=channels, TILE_ROWS=views.tile_rows, TILE_HEADS=tile_heads,
            ENTRIES=PAGE_SIZE if head_bytes <= _WHOLE_PAGE_HEAD_BYTES else PAGE_SIZE // 2,
            num_warps=4 if size <= 128 else 8, num_stages=2 if is_roomy else 1, enable_fp_fusion=False,
        )  # fmt: skip
        out = qkv.new_empty((len(qkv), heads * size))
        count = len(qkv) * heads
        height = tile_height(256, 8 * channels)
        launch(
            _merge, (parts(count, height),), sums, weights, scoring.sinks, views.table, out, count,
            HEADS=heads, HEAD_SIZE=size, CHANNELS=channels, LANES=height, enable_fp_fusion=False,
        )  # fmt: skip
        return out


@triton.jit
def _nothing(LANES: tl.constexpr, TOTALS: tl.constexpr, CHANNELS: tl.constexpr):
    """A softmax's running peak, total and sums, before any entry."""
    peak = tl.full((LANES,), _LOWEST, tl.float32)
    return peak, tl.zeros((LANES, TOTALS), tl.float32), tl.zeros((LANES, CHANNELS), tl.float32)


@triton.jit
def _folded(peak, total, sums, later_peak, later_total, later_sums):
    """Folding with `_nothing`, on either side, changes no bit."""
    new_peak = tl.maximum(peak, later_peak)
    fading = tl.exp(peak - new_peak)[:, None]
    share = tl.exp(later_peak - new_peak)[:, None]
    return new_peak, total * fading + later_total * share, sums * fading + later_sums * share


@triton.jit
def _with_entries(peak, total, sums, queries, keys, values, seen, scale):
    """The total is a product too, with equal columns: the order of `tl.sum` would depend on the tile."""
    scores = add_product(queries, keys, tl.zeros(seen.shape, tl.float32))
    scores = tl.where(seen, scores * scale, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    fading = tl.exp(peak - new_peak)[:, None]
    odds = tl.exp(scores - new_peak[:, None]).to(values.dtype)
    ones = tl.full((values.shape[0], total.shape[1]), 1, tl.float32).to(values.dtype)
    return new_peak, add_product(odds, ones, total * fading), add_product(odds, values, sums * fading)


@triton.jit
def _attend(
    qkv, keys, values, table, sums_out, weights_out, scale,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, CHANNELS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_HEADS: tl.constexpr,
    ENTRIES: tl.constexpr,
):  # fmt: skip
    """The query heads that share a key head lie side by side with a tile's rows, so each page is loaded once."""
    LANES: tl.constexpr = TILE_ROWS * TILE_HEADS
    lane = tl.arange(0, LANES)
    channel = tl.arange(0, CHANNELS)
    real = channel < HEAD_SIZE
    kv_head = tl.program_id(0) % KV_HEADS
    member = tl.program_id(0) // KV_HEADS * TILE_HEADS + lane % TILE_HEADS
    head = kv_head * (HEADS // KV_HEADS) + member
    tasks = table + tl.load(table + 1)
    for number in range(tl.program_id(1), tl.load(table), tl.num_programs(1)):
        task = tasks + _TASK_SIZE * number
        low = tl.load(task)
        high = tl.load(task + 1)
        row = (tl.load(task + 2) + lane // TILE_HEADS).to(tl.int64)
        live = (lane // TILE_HEADS < tl.load(task + 3)) & (member < HEADS // KV_HEADS)
        pages = table + tl.load(task + 5)
        bounds = table + tl.load(task + 6)
        fork = tl.load(task + 8)
        branch = table + tl.load(task + 9)
        begin = tl.load(table + _HEADER + 4 * row, live, 0)
        end = tl.where(fork == _NO_FORK, tl.load(table + _HEADER + 4 * row + 1, live, 0), high)
        part = (tl.load(table + _HEADER + 4 * row + 2, live, 0) + tl.load(task + 4)).to(tl.int64) * HEADS + head
        query = qkv + (row * STRIDE + head * HEAD_SIZE)[:, None] + channel[None, :]
        queries = tl.load(query, live[:, None] & real[None, :], 0.0).to(keys.dtype.element_ty)

        all_peak, all_total, all_sums = _nothing(LANES, 16, CHANNELS)
        for stretch in range(tl.load(task + 7)):
            first_step = tl.maximum(low, tl.load(bounds + stretch)) // ENTRIES
            end_step = (tl.minimum(high, tl.load(bounds + stretch + 1)) + ENTRIES - 1) // ENTRIES
            peak, total, sums = _nothing(LANES, 16, CHANNELS)
            for step in range(first_step, tl.minimum(end_step, fork // ENTRIES)):
                entry = step * ENTRIES + tl.arange(0, ENTRIES)
                page = step * ENTRIES // _PAGE
                offset = entry - page * _PAGE
                block = tl.load(pages + page).to(tl.int64) * KV_HEADS + kv_head
                written = ((entry >= low) & (entry < high))[:, None] & real[None, :]  # the others may hold anything
                key = tl.load(keys + (block * HEAD_SIZE + channel[:, None]) * _PAGE + offset, real[:, None], 0.0)
                value = tl.load(values + (block * _PAGE + offset[:, None]) * VALUE_SIZE + channel, written, 0.0)
                seen = (entry[None, :] >= begin[:, None]) & (entry[None, :] < end[:, None])
                peak, total, sums = _with_entries(peak, total, sums, queries, key, value, seen, scale)
            for step in tl.range(tl.maximum(first_step, fork // ENTRIES), end_step, num_stages=1):
                entry = step * ENTRIES + tl.arange(0, ENTRIES)
                wanted = (entry >= low) & (entry < high)
                place = tl.where(entry < fork, entry, tl.load(branch + entry, wanted & (entry >= fork), 0))
                blocks = tl.load(pages + place // _PAGE, wanted, 0).to(tl.int64) * KV_HEADS + kv_head
                key_starts = keys + blocks * HEAD_SIZE * _PAGE + place % _PAGE
                key = tl.load(key_starts[None, :] + channel[:, None] * _PAGE, real[:, None], 0.0)
                value_starts = values + (blocks * _PAGE + place % _PAGE) * VALUE_SIZE
                value = tl.load(value_starts[:, None] + channel, wanted[:, None] & real[None, :], 0.0)
                seen = live[:, None] & wanted[None, :]
                peak, total, sums = _with_entries(peak, total, sums, queries, key, value, seen, scale)
            all_peak, all_total, all_sums = _folded(all_peak, all_total, all_sums, peak, total, sums)

        tl.store(sums_out + part[:, None] * HEAD_SIZE + channel[None, :], all_sums, live[:, None] & real[None, :])
        tl.store(weights_out + 2 * part, all_peak, live)
        tl.store(weights_out + 2 * part + 1, tl.max(all_total, 1), live)


@triton.jit(do_not_specialize=["count"])
def _merge(
    sums_in, weights_in, sinks, table, out, count,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, CHANNELS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A sink is one more part, with no value. A padding row has no parts, and comes out as zeros."""
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    channel = tl.arange(0, CHANNELS)[None, :]
    first_part = tl.load(table + _HEADER + 4 * (lane // HEADS) + 2, lane < count, 0).to(tl.int64)
    num_parts = tl.load(table + _HEADER + 4 * (lane // HEADS) + 3, lane < count, 0)
    peak, total, sums = _nothing(LANES, 1, CHANNELS)
    for first in range(0, tl.max(num_parts, 0), _PARTS_AT_ONCE):
        for later in tl.static_range(_PARTS_AT_ONCE):
            part = (first_part + first + later) * HEADS + lane % HEADS
            live = first + later < num_parts
            own_peak = tl.load(weights_in + 2 * part, live, _LOWEST)
            own_total = tl.load(weights_in + 2 * part[:, None] + 1, live[:, None], 0.0)
            own = tl.load(sums_in + part[:, None] * HEAD_SIZE + channel, live[:, None] & (channel < HEAD_SIZE), 0.0)
            peak, total, sums = _folded(peak, total, sums, own_peak, own_total, own)
    if sinks is not None:
        peak, total, sums = _folded(peak, total, sums, tl.load(sinks + lane % HEADS), 1.0, 0.0)
    attended = sums / tl.where(num_parts[:, None] > 0, total, 1.0)
    tl.store(out + lane[:, None] * HEAD_SIZE + channel, attended, (lane < count)[:, None] & (channel < HEAD_SIZE))
