"""How an 8-bit cache holds keys and values, as the twin of `csrc/cache_pages.h`.

Each key and each value of a head is whole numbers times one bf16 scale. A key's channels are mixed first, and a query's
alike, which leaves their product as it is: otherwise a few large channels would leave the others almost no steps.
"""

import torch
from torch import Tensor

SCALE_ROWS = 4
"""They follow a page's keys: the low and the high bytes of the keys' scales, and then those of the values'.

So a slot's scales go wherever its key goes, and take no handling of their own.
"""

MOST_SCALED_CHANNELS = 1024

_LEAST_SCALED = 1e-30


def head_size_of(keys: Tensor) -> int:
    """Of a layer's keys [pages, heads, rows, slots], in any precision."""
    return keys.shape[2] - (SCALE_ROWS if keys.dtype == torch.int8 else 0)


def growth(head_size: int) -> int:
    """The factor by which `mixed` raises the product of two heads."""
    return 1 << head_size.bit_length() - 1


def mixed(heads: Tensor) -> Tensor:
    """For a size that is a power of two, this is the Hadamard transform."""
    for _ in range(heads.shape[-1].bit_length() - 1):
        even, odd = heads[..., ::2], heads[..., 1::2]
        heads = torch.cat([even + odd, even - odd], dim=-1)
    return heads


def encoded(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """From and to [..., channels]. The keys gain their rows of scales."""
    key_codes, key_scales = _scaled(mixed(keys))
    value_codes, value_scales = _scaled(values)
    return torch.cat([key_codes, key_scales, value_scales], dim=-1), value_codes


def decoded(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The keys stay mixed."""
    key_scales, value_scales = keys[..., -SCALE_ROWS:].contiguous().view(torch.bfloat16).float().chunk(2, dim=-1)
    return keys[..., :-SCALE_ROWS] * key_scales, values * value_scales


def _scaled(numbers: Tensor) -> tuple[Tensor, Tensor]:
    largest = numbers.abs().amax(-1, keepdim=True)
    scales = torch.where(largest < _LEAST_SCALED, 0, largest / 127).bfloat16()
    inverses = torch.where(scales > 0, 1 / scales.float(), 0)
    return (numbers * inverses).round().to(torch.int8), scales.contiguous().view(torch.int8)
