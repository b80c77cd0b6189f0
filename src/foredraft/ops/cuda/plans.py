"""A pass's slots and scan as tables on the device.

Each table is padded to a bucket with entries that touch nothing, so one graph serves every pass of about its size.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from foredraft.ops.cuda.launch import power_of_two
from foredraft.ops.device import put
from foredraft.ops.protocol import Scan

_LEAST_LIST = 4096


def bucket(size: int) -> int:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on."""
    whole = power_of_two(size)
    return whole * 3 // 4 if 16 < size <= whole * 3 // 4 else whole


@dataclass(frozen=True)
class Steps:
    requests: Tensor  # seat, first row, certain rows, start and end of its trial rows in `trials`
    rows: Tensor  # parent, seat
    trials: Tensor


def plan_slots(slots: Sequence[int], device: torch.device) -> Tensor:
    return _table(slots, bucket(len(slots)), device, filler=-1)


def plan_scan(scan: Scan, device: torch.device) -> Steps:
    requests: list[tuple[int, ...]] = []
    rows: list[tuple[int, ...]] = []
    trials: list[int] = []
    each = zip(scan.seats, itertools.pairwise(scan.row_starts), scan.num_certain, scan.trials(), strict=True)
    for seat, (start, end), count, own in each:
        requests.append((seat, start, count, len(trials), len(trials) + len(own)))
        rows += [(parent, seat) for parent in scan.parents[start:end]]
        trials += own
    tables = _table(requests, power_of_two(len(requests), 4), device), _table(rows, bucket(len(rows)), device, -1)
    return Steps(*tables, _list(trials, device))


def _list(entries: Sequence[int], device: torch.device) -> Tensor:
    return _table(entries, power_of_two(len(entries), _LEAST_LIST), device)


def _table(
    entries: Sequence[int] | Sequence[Sequence[int]], size: int, device: torch.device, filler: int = 0
) -> Tensor:
    given = np.array(entries, dtype=np.int32)
    table = np.full((size, *given.shape[1:]), filler, dtype=np.int32)
    table[: len(given)] = given
    return put(torch.from_numpy(table), device)
