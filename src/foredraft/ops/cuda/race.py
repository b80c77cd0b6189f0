"""The Gumbel-max draw, with the noise of `ops.gumbel`."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.ops.cuda.launch import launch, parts, power_of_two, tile_height
from foredraft.ops.device import put
from foredraft.ops.protocol import Keys

_MOST_COLUMNS = 2048


def race(scores: Tensor, keys: Keys) -> Tensor:
    rows, width = scores.shape
    columns = min(_MOST_COLUMNS, power_of_two(width))
    height, heats = tile_height(64, 2 * columns), parts(width, columns)
    bests, winners = (scores.new_empty((rows, heats), dtype=dtype) for dtype in (torch.float64, torch.int64))
    arguments = scores.contiguous(), put(torch.from_numpy(keys.view(np.int64)), scores.device), bests, winners, rows
    launch(_race, (parts(rows, height), heats), *arguments, WIDTH=width, ROWS=height, COLUMNS=columns)
    return winners.gather(1, bests.argmax(1, keepdim=True))[:, 0]


@triton.jit(do_not_specialize=["num_rows"])
def _race(scores, keys, bests, winners, num_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    key = tl.load(keys + row, row < num_rows, 0).to(tl.uint64, bitcast=True)
    mixed = key[:, None] + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    mixed ^= mixed >> 31
    uniform = (mixed >> 11 | 1).to(tl.float64) * 2.0**-53  # a multiple of 2^-53, so 1 minus it is exact
    inside = (row < num_rows)[:, None] & (token < WIDTH)
    score = tl.load(scores + row[:, None] * WIDTH + token, inside, float("-inf")).to(tl.float64)
    best, winner = tl.max(score - tl.log(-tl.log(1 - uniform)), 1, return_indices=True)
    heat = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(bests + heat, best, row < num_rows)
    tl.store(winners + heat, tl.program_id(1) * COLUMNS + winner, row < num_rows)
