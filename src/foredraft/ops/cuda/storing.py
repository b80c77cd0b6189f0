"""Head norms, rotation and the write to the paged cache, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from foredraft.core.batch import PAGE_SIZE
from foredraft.ops.cuda.launch import launch, parts, power_of_two, tile_height
from foredraft.ops.protocol import HeadNorms

_PAGE = tl.constexpr(PAGE_SIZE)


def store(
    qkv: Tensor, rotation: Tensor | None, norms: HeadNorms | None, keys: Tensor, values: Tensor, slots: Tensor | None
) -> None:
    """Without slots, the rows hold only queries."""
    _, kv_heads, size, _ = keys.shape
    own_kv_heads = 0 if slots is None else kv_heads
    all_heads = qkv.shape[1] // size
    count = len(qkv) * all_heads
    channels = power_of_two(size)
    height = tile_height(1024, 8 * channels)
    weights = (norms.query, norms.key, norms.epsilon) if norms else (None, None, 0.0)
    launch(
        _store, (parts(count, height),),
        qkv, None if rotation is None else rotation.contiguous(), keys, values, slots, *weights, count,
        STRIDE=qkv.stride(0), HEADS=all_heads - 2 * own_kv_heads, KV_HEADS=own_kv_heads, HEAD_SIZE=size,
        VALUE_SIZE=values.shape[3], CHANNELS=channels, HALF=0 if rotation is None else rotation.shape[1] // 2,
        NORMS_VALUES=bool(norms and norms.values), LANES=height,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _store(
    qkv, rotation, keys, values, slots, query_norm, key_norm, epsilon, count,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, CHANNELS: tl.constexpr, HALF: tl.constexpr, NORMS_VALUES: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]
    row = lane // (HEADS + 2 * KV_HEADS)
    head = lane % (HEADS + 2 * KV_HEADS)
    channel = tl.arange(0, CHANNELS)[None, :]
    inside = (lane < count) & (channel < HEAD_SIZE)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    start = qkv + row * STRIDE + head * HEAD_SIZE
    x = tl.load(start + channel, inside, 0.0)
    value = x
    if query_norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_SIZE + epsilon)
        x *= _norm_factors(factor, query_norm, key_norm, is_query, channel, channel < HEAD_SIZE)
        if NORMS_VALUES:
            value *= factor
    if rotation is not None:
        turns = inside & (channel < 2 * HALF)
        partner = tl.where(channel < HALF, channel + HALF, channel - HALF)
        other = tl.load(start + partner, turns, 0.0)
        if query_norm is not None:
            other *= _norm_factors(factor, query_norm, key_norm, is_query, partner, channel < 2 * HALF)
        angle = rotation + row * 2 * HALF + channel % HALF
        x = x * tl.load(angle, turns, 1.0) + tl.where(channel < HALF, -other, other) * tl.load(angle + HALF, turns, 0.0)
    tl.debug_barrier()  # a channel may have been loaded by other threads too, which must have read it
    tl.store(start + channel, x, inside & ~is_value)
    if slots is not None:
        slot = tl.load(slots + row, lane < count, -1).to(tl.int64)
        block = slot // _PAGE * KV_HEADS + (head - HEADS) % KV_HEADS
        offset = slot % _PAGE
        kept = inside & (slot >= 0) & ~is_query
        tl.store(keys + (block * HEAD_SIZE + channel) * _PAGE + offset, x, kept & ~is_value)
        tl.store(values + (block * _PAGE + offset) * VALUE_SIZE + channel, value, kept & is_value)


@triton.jit
def _norm_factors(factor, query_norm, key_norm, is_query, channel, inside):
    factors = tl.where(is_query, factor * tl.load(query_norm + channel, inside, 0.0), 1.0)
    if key_norm is not None:
        factors = tl.where(is_query, factors, factor * tl.load(key_norm + channel, inside, 0.0))
    return factors
