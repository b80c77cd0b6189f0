"""GGUF's rarer types, as the wider blocks that hold the same numbers exactly.

Each is small integers times a scale for every 16 columns. Only the scales are read here: the `gguf` package has the
code books, and its numbers divided by their scales give the integers back.
"""

import numpy as np
import torch
from torch import Tensor

from foredraft.ops.blocks import LAYOUTS, Plane, Unpacked, number_at, packed
from foredraft.ops.formats import Format

_GROUP_SIZE = 16


def widened(format: Format, values: Tensor) -> Tensor:
    """Rows of blocks in `format.widened`."""
    blocks = torch.unflatten(values, -1, (-1, format.group_bytes))
    if format is Format.Q2_K:
        return packed(format.widened, _of_q2_k(blocks))
    scales, steps = _scales_and_steps(format, blocks)
    steps = steps.repeat_interleave(format.group_size // _GROUP_SIZE // steps.shape[-1], dim=-1)
    group_scales = (scales.float()[..., None] * steps).flatten(-2)
    groups = torch.unflatten(_numbers(format, values), -1, (-1, _GROUP_SIZE))
    integers = groups.div_(group_scales[..., None]).nan_to_num_(0).round_().flatten(-2)
    codes = integers.add_(LAYOUTS[format.widened].zero).to(torch.uint8)
    if format.widened is Format.Q6_K:
        return packed(Format.Q6_K, Unpacked(codes, scales, steps.to(torch.int8).flatten(-2)))
    return packed(format.widened, Unpacked(codes, group_scales[..., :: format.widened.group_size // _GROUP_SIZE]))


def _numbers(format: Format, values: Tensor) -> Tensor:
    import gguf  # it is slow to import, and few models need it

    with np.errstate(all="ignore"):
        numbers = gguf.dequantize(values.contiguous().numpy(), gguf.GGMLQuantizationType[format.name])
    return torch.from_numpy(numbers).float()


def _of_q2_k(blocks: Tensor) -> Unpacked:
    steps = blocks[..., :16]
    return Unpacked(
        (Plane(16, 2, 32).read(blocks, 256) + 128).flatten(-2),
        (number_at(blocks, 80).float()[..., None] * (steps & 15)).flatten(-2),
        minima=(number_at(blocks, 82).float()[..., None] * (steps >> 4)).flatten(-2),
    )


def _scales_and_steps(format: Format, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """A block's scale, and what multiplies it in each of some equal parts of the block."""
    size = format.group_bytes
    match format:
        case Format.Q3_K:
            steps = Plane(96, 4, 8).read(blocks, 16) | Plane(104, 2, 4).read(blocks, 16) << 4
            return number_at(blocks, size - 2), steps.float() - 32
        case Format.TQ1_0 | Format.TQ2_0:
            return number_at(blocks, size - 2), torch.ones(*blocks.shape[:-1], 1)
        case Format.NVFP4:  # the scales are FP8 numbers without a sign, and the integers are twice the FP4 numbers
            stored = blocks[..., :4]
            steps = (stored & 127).view(torch.float8_e4m3fn).float().nan_to_num(480) * (stored != 127)
            return torch.full(blocks.shape[:-1], 0.5), steps
        case Format.IQ1_M:  # each of four 16-bit words has four steps, and a quarter of the scale
            words = blocks[..., 48::2].int() | blocks[..., 49::2].int() << 8
            bits = (words >> 12 << torch.arange(0, 16, 4)).sum(-1)
            steps = (words[..., None] >> torch.arange(0, 12, 3) & 7).flatten(-2)
            return bits.to(torch.int16).view(torch.float16), (2 * steps + 1) / 8
        case Format.IQ1_S:
            steps, divisor = blocks[..., 35::2] >> 4 & 7, 8
        case Format.IQ2_XXS:
            steps, divisor = blocks[..., 9::8] >> 4, 8
        case Format.IQ2_XS | Format.IQ2_S:
            steps, divisor = Plane(size - 8, 4, 1).read(blocks, 16), 8
        case Format.IQ3_XXS:
            steps, divisor = blocks[..., 69::4] >> 4, 4
        case Format.IQ3_S:
            steps, divisor = Plane(size - 4, 4, 1).read(blocks, 8), 1
        case _:
            raise ValueError(f"{format} has no wider form")
    return number_at(blocks, 0), (2 * steps + 1) / divisor
