"""How a product's kernel turns a tile of stored weights into numbers."""

from typing import Any

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.planes import Planes
from foredraft.ops.weight import Weight


def operands(weight: Weight | Planes) -> dict[str, Any]:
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
def from_planes(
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
def dequantised(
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
