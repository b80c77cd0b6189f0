"""The piece of a product that one program takes. The sizes are estimates for an H100, and have not been timed."""

import functools
from typing import NamedTuple

import torch
import triton

from foredraft.ops.cuda.launch import INTERPRETED
from foredraft.ops.formats import Format

_LEAST_STEP = 32
_MOST_NARROW_WIDTH = 8192


class Tile(NamedTuple):
    rows: int
    columns: int
    step: int  # of the depth
    warps: int = 4
    stages: int = 3  # steps that are on their way from memory at once

    @property
    def shared_bytes(self) -> int:
        """With 16-bit operands."""
        return 2 * self.stages * self.step * (self.rows + self.columns)


# By the most rows that each is for; the last takes all others. A narrow matrix gives about one program to each
# multiprocessor, so that program must have more bytes on their way.
_NARROW = {
    16: Tile(16, 32, 256, 4, 5),
    32: Tile(32, 32, 256, 4, 4),
    64: Tile(64, 32, 256, 4, 4),
    128: Tile(64, 64, 128, 4, 6),
    256: Tile(128, 64, 128, 4, 4),
    512: Tile(128, 128, 64, 8, 5),
    1024: Tile(128, 256, 64, 8, 4),
}
_WIDE = {
    16: Tile(16, 64, 128, 4, 4),
    32: Tile(32, 64, 128, 4, 4),
    64: Tile(64, 64, 128, 4, 3),
    128: Tile(128, 128, 64, 4, 3),
    256: Tile(128, 256, 64, 8, 4),
}


def of_experts(rows_each: int) -> Tile:
    return Tile(16 if rows_each <= 16 else 64, 256 if INTERPRETED else 32, 128)


def of_matrix(rows: int, width: int, format: Format, device: torch.device) -> Tile:
    if INTERPRETED or format.is_quantised:
        return of_experts(rows)
    table = _NARROW if width <= _MOST_NARROW_WIDTH else _WIDE
    tile = table[min((most for most in table if rows <= most), default=max(table))]
    while tile.shared_bytes > shared_bytes_of(device):
        tile = tile._replace(step=tile.step // 2) if tile.step > _LEAST_STEP else tile._replace(stages=tile.stages - 1)
    return tile


@functools.cache
def shared_bytes_of(device: torch.device) -> int:
    """That one program may have."""
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])
