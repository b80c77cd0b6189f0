"""The formats of weights, and the arithmetic that rounds numbers to them and restores them.

A quantised row is cut into groups that share a scale, and padded with zeros to whole groups. Its values are bytes:

- INT8 and FP8: one for each weight.
- MXFP4: byte j of a group has the code of value 2j in its low half and that of value 2j + 1 in its high half.

In the other formats a group is a block, as in a GGUF file: its bytes hold its scales too. See `blocks.py`.
"""

from collections.abc import Collection
from enum import Enum

import torch
from torch import Tensor
from torch.nn import functional

GROUP_SIZE = 32
"""Of the formats whose products run on integers, and of the inputs that those read."""

_MXFP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MXFP4_NUMBERS = (*_MXFP4_SIZES, *(-size for size in _MXFP4_SIZES))
"""What each code stands for."""


def _blocks(label: str, bits: int, size: int, num_bytes: int) -> tuple[str, int, int, torch.dtype, None, int]:
    return label, bits, size, torch.uint8, None, num_bytes


class Format(Enum):
    FP32 = "fp32", 32, 1, torch.float32, None
    BF16 = "bf16", 16, 1, torch.bfloat16, None
    FP16 = "fp16", 16, 1, torch.float16, None
    FP8 = "fp8", 8, 64, torch.float8_e4m3fn, torch.float32
    INT8 = "int8", 8, GROUP_SIZE, torch.int8, torch.bfloat16
    MXFP4 = "mxfp4", 4, GROUP_SIZE, torch.uint8, torch.bfloat16

    # GGUF's common types
    Q4_0 = _blocks("Q4_0", 4, 32, 18)
    Q4_1 = _blocks("Q4_1", 4, 32, 20)
    Q5_0 = _blocks("Q5_0", 5, 32, 22)
    Q5_1 = _blocks("Q5_1", 5, 32, 24)
    Q8_0 = _blocks("Q8_0", 8, 32, 34)
    Q4_K = _blocks("Q4_K", 4, 256, 144)
    Q5_K = _blocks("Q5_K", 5, 256, 176)
    Q6_K = _blocks("Q6_K", 6, 256, 210)
    IQ4_NL = _blocks("IQ4_NL", 4, 32, 18)
    IQ4_XS = _blocks("IQ4_XS", 4, 256, 136)

    # Its rarer ones, which no backend multiplies as they are
    Q2_K = _blocks("Q2_K", 2, 256, 84)
    Q3_K = _blocks("Q3_K", 3, 256, 110)
    IQ1_S = _blocks("IQ1_S", 1, 256, 50)
    IQ1_M = _blocks("IQ1_M", 1, 256, 56)
    IQ2_XXS = _blocks("IQ2_XXS", 2, 256, 66)
    IQ2_XS = _blocks("IQ2_XS", 2, 256, 74)
    IQ2_S = _blocks("IQ2_S", 2, 256, 82)
    IQ3_XXS = _blocks("IQ3_XXS", 3, 256, 98)
    IQ3_S = _blocks("IQ3_S", 3, 256, 110)
    TQ1_0 = _blocks("TQ1_0", 2, 256, 54)
    TQ2_0 = _blocks("TQ2_0", 2, 256, 66)
    NVFP4 = _blocks("NVFP4", 4, 64, 36)
    GGUF_MXFP4 = _blocks("MXFP4", 4, 32, 17)

    # Bytes and an fp32 scale, without and with an fp32 minimum, to which most of those are widened
    WIDE = _blocks("scaled bytes", 8, 16, 20)
    WIDE_MIN = _blocks("offset bytes", 8, 16, 24)

    # Unsigned integers, an fp32 scale and a zero point
    U4_G32 = _blocks("uint4-g32", 4, 32, 21)
    U4_G64 = _blocks("uint4-g64", 4, 64, 37)
    U4_G128 = _blocks("uint4-g128", 4, 128, 69)
    U8_G32 = _blocks("uint8-g32", 8, 32, 37)
    U8_G64 = _blocks("uint8-g64", 8, 64, 69)
    U8_G128 = _blocks("uint8-g128", 8, 128, 133)

    def __init__(
        self,
        label: str,
        bits: int,
        group_size: int,
        value_dtype: torch.dtype,
        scale_dtype: torch.dtype | None,
        block_bytes: int = 0,
    ) -> None:
        self.label = label
        self.bits = bits
        self.group_size = group_size
        self.value_dtype = value_dtype
        self.scale_dtype = scale_dtype
        self.block_bytes = block_bytes

    def __str__(self) -> str:
        return self.label

    @property
    def in_blocks(self) -> bool:
        return self.block_bytes > 0

    @property
    def is_quantised(self) -> bool:
        return self.in_blocks or self.scale_dtype is not None

    @property
    def widened(self) -> "Format":
        """The one in which backends keep it, with the very same numbers. For most formats, itself."""
        return _WIDENED.get(self, self)

    def among(self, supported: Collection["Format"]) -> "Format":
        """The one that a backend with these keeps it in. The last resort is fp32, or bf16 for FP8."""
        if self.widened in supported:
            return self.widened
        return Format.BF16 if self is Format.FP8 else Format.FP32

    @property
    def is_roundable(self) -> bool:
        """Whether weights can be rounded to it. The other quantised formats only ever come from a checkpoint."""
        return self in (Format.INT8, Format.Q4_K, Format.Q5_K, Format.Q6_K, Format.Q5_0)

    @property
    def rounds_inputs(self) -> bool:
        """Whether a CPU multiplies it in whole numbers, with `rounded_inputs`."""
        return self.is_quantised and self is not Format.FP8

    @property
    def unquantised(self) -> "Format":
        """Of what stays in floating point beside such weights: keys, values and routers."""
        return Format.BF16 if self.is_quantised else self

    @property
    def dtype(self) -> torch.dtype:
        """That of `unquantised`."""
        return self.unquantised.value_dtype

    @property
    def value_bytes(self) -> int:
        """Of one group."""
        return self.block_bytes or self.group_size * self.bits // 8

    @property
    def group_bytes(self) -> int:
        return self.value_bytes + (self.scale_dtype.itemsize if self.scale_dtype else 0)

    @property
    def bytes_per_weight(self) -> float:
        return self.group_bytes / self.group_size


COMMON_FORMATS = (Format.FP32, Format.BF16, Format.INT8, Format.MXFP4)
"""Those that every backend multiplies as they are."""

_WIDENED = {
    Format.GGUF_MXFP4: Format.MXFP4,
    Format.Q2_K: Format.WIDE_MIN,
    **dict.fromkeys((Format.Q3_K, Format.IQ3_S), Format.Q6_K),
    **dict.fromkeys((Format.TQ1_0, Format.TQ2_0), Format.Q4_0),
    **dict.fromkeys((Format.IQ1_S, Format.IQ1_M, Format.IQ2_XXS, Format.IQ2_XS, Format.IQ2_S), Format.WIDE),
    **dict.fromkeys((Format.IQ3_XXS, Format.NVFP4), Format.WIDE),
}

BLOCK_FORMATS = tuple(format for format in Format if format.in_blocks and format.widened is format)
"""Those that a backend may multiply as they are."""

GROUPED_FORMATS = {(bits, size): Format[f"U{bits}_G{size}"] for bits in (4, 8) for size in (32, 64, 128)}
"""Of AWQ, GPTQ and compressed-tensors, by bits and group size."""

GGUF_FORMATS = {"F32": Format.FP32, "F16": Format.FP16, "BF16": Format.BF16} | {
    format.label: format
    for format in Format
    if format.in_blocks and format not in (*GROUPED_FORMATS.values(), Format.WIDE, Format.WIDE_MIN)
}
"""By the name of a tensor's type."""


def restored(format: Format, values: Tensor, scales: Tensor) -> Tensor:
    """Float32 rows, with their padding, from values [..., bytes] and scales [..., groups]."""
    groups = torch.unflatten(values, -1, (scales.shape[-1], format.value_bytes))
    if format is Format.MXFP4:
        codes = torch.stack([groups & 15, groups >> 4], dim=-1).flatten(-2)
        groups = torch.tensor(MXFP4_NUMBERS, device=values.device)[codes.int()]
    return (groups.float() * scales.float()[..., None]).flatten(-2)


def rounded_to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scales of float32 rows."""
    groups = _in_groups(rows)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).bfloat16()
    values = (groups / torch.where(scales == 0, 1, scales.float())).round_().clamp_(-128, 127).to(torch.int8)
    return values.flatten(-2), scales.flatten(-2)


def rounded_inputs(inputs: Tensor, format: Format) -> Tensor:
    """What a product on integers reads: each group as 255 even steps, or for Q4_K as 241."""
    limit = 120 if format is Format.Q4_K else 127
    groups = _in_groups(inputs)
    largest = groups.abs().amax(-1, keepdim=True)
    inverse = torch.where(largest > 1e-30, torch.full_like(largest, limit) / largest, 0)
    return ((groups * inverse).round() * (largest / limit)).flatten(-2)[..., : inputs.shape[-1]]


def _in_groups(rows: Tensor) -> Tensor:
    missing = -rows.shape[-1] % GROUP_SIZE
    return torch.unflatten(functional.pad(rows, (0, missing)) if missing else rows, -1, (-1, GROUP_SIZE))
