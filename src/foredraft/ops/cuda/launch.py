"""What all kernels share. Under Triton's interpreter they run on the CPU, for tests without a GPU."""

import os
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from foredraft.core.errors import OptionError

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

TILE_NUMBERS = 1 << 16 if INTERPRETED else 1 << 12
"""About how many one program takes. The interpreter's time goes by programs, and a GPU's by their registers."""

_WIDENS_OPERANDS = tl.constexpr(INTERPRETED)  # the interpreter cannot multiply bf16


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """On the GPU of the first argument. The interpreter computes masked lanes too, and would warn of them."""
    with torch.cuda.device(arguments[0].device) if arguments[0].is_cuda else np.errstate(all="ignore"):
        try:
            kernel[grid](*arguments, **constants)
        except OutOfResources as error:
            raise OptionError(
                f"this model's sizes need {error.required:,} of the GPU's {error.name}, which has {error.limit:,}; "
                "use --backend torch"
            ) from error


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def tile_height(count: int, width: int) -> int:
    """How many of `count` rows of this width, a power of two, make a tile."""
    return min(power_of_two(count), max(1, TILE_NUMBERS // width))


def parts(size: int, part: int) -> int:
    return -(-size // part)


@triton.jit
def add_product(left, right, sums):
    if _WIDENS_OPERANDS or left.dtype == tl.float32:
        sums = tl.dot(left.to(tl.float32), right.to(tl.float32), sums, input_precision="ieee")
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)
