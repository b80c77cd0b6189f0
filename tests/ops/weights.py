"""Weights for the op tests."""

from dataclasses import replace

import torch

from foredraft.ops import _native, blocks
from foredraft.ops.cpu import supported_instruction_sets
from foredraft.ops.cpu.panels import BF16_FORMATS
from foredraft.ops.formats import Format
from foredraft.ops.weight import Weight

SHORT_SETS = [isa for isa in supported_instruction_sets() if BF16_FORMATS.get(isa) is _native.Format.SHORTS]
"""Those that multiply bf16 weights as 16-bit integers."""


def assert_kept(rows, numbers, as_shorts):
    """Exactly, or in 16-bit integers to one part in 32,767 of a row's length."""
    allowed = numbers.norm(dim=1, keepdim=True) / 32767 if as_shorts else 0
    assert rows.shape == numbers.shape
    assert ((rows - numbers).abs() <= allowed).all()


def weight_in(format, matrix):
    """The matrix, rounded. For a format to which nothing is rounded, other numbers of about its size."""
    if format.in_blocks and not format.is_roundable:
        return _random_blocks(format, matrix)
    if format is Format.FP8:
        return Weight.of_fp8(matrix.to(format.value_dtype), torch.ones(*matrix.shape[:-2], 1, 1), (4096, 4096))
    if format is Format.MXFP4:
        int8 = Weight.of(matrix).to(Format.INT8)
        codes = int8.values.view(torch.uint8)[..., ::2].contiguous()
        return replace(int8, format=format, values=codes, scales=(16 * int8.scales).log2().floor().exp2())
    return Weight.of(matrix).to(format)


def _random_blocks(format, matrix):
    generator = torch.Generator().manual_seed(int(matrix.flatten()[:8].double().sum().abs() * 1e6) % 2**31)
    *rows, depth = matrix.shape
    count = -(-depth // format.group_size)
    stored = torch.randint(256, (*rows, count * format.group_bytes), dtype=torch.uint8, generator=generator)
    parts = blocks.unpacked(format, stored)
    scales, minima = 0.5 + torch.rand(2, *rows, count, generator=generator)
    zeros = parts.zeros if isinstance(parts.zeros, int) else parts.zeros >> 8 - format.bits
    minima *= 2 ** (min(format.bits, 5) - 1)
    parts = replace(parts, scales=scales, minima=None if parts.minima is None else minima, zeros=zeros)
    factor = matrix.float().square().mean().sqrt() / parts.floats().square().mean().sqrt()
    parts = replace(parts, scales=scales * factor, minima=None if parts.minima is None else minima * factor)
    return Weight(format, depth, blocks.packed(format, parts))
