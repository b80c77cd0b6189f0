"""A pass's attention as tasks, in a table on the device.

A row's sum must not depend on the rest of its pass. So a sequence is cut into stretches at fixed places, each stretch
is summed by itself, and the sums are folded from left to right. A task takes one stretch, or a row's first few. A row
on a side branch has tasks of its own from the fork's stretch on, which read its ancestors as if they lay in a chain.
Only where a window is shorter than the branch does that give another order than plain decoding has.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foredraft.core.batch import PAGE_SIZE, Visibility, pages_for
from foredraft.ops.cuda.launch import INTERPRETED, parts
from foredraft.ops.cuda.plans import bucket
from foredraft.ops.device import put

NO_FORK = 1 << 30
HEADER = 2
"""The number of tasks and where they start. Then comes each row's begin, shared end, first part and number of parts."""

_NARROW_TILE, _WIDE_TILE = 4, 16
_WANTED_TASKS = {_NARROW_TILE: 32, _WIDE_TILE: 16}  # with a program for each key head, they fill a GPU
_MOST_SPREAD_PARTS = 2048  # every pass has room for so many partial sums, so that their number needs no new graph
_LEAST_TABLE = 4096
_STRETCHES_PER_DOUBLING = 16
_LONGEST_STRETCH = 1024  # one program walks it, for a sliding window and for each row on a side branch
_LAST_STRETCH_START = 1 << 22


def _stretch_starts() -> list[int]:
    starts = [0]
    while starts[-1] < _LAST_STRETCH_START:
        power = 1 << starts[-1].bit_length() >> 1
        starts.append(starts[-1] + max(2 * PAGE_SIZE, min(power // _STRETCHES_PER_DOUBLING, _LONGEST_STRETCH)))
    return [*starts, NO_FORK]


_STRETCH_STARTS = _stretch_starts()


class Task(NamedTuple):
    """Places count from the start of the table. Entries count as they would lie in a chain."""

    low: int
    high: int
    first_row: int
    num_rows: int
    part: int  # among each of those rows' own
    pages_at: int
    bounds_at: int  # of its stretches
    num_stretches: int
    fork: int = NO_FORK
    branch_at: int = 0  # less the fork


@dataclass(frozen=True)
class Views:
    table: Tensor
    tile_rows: int
    num_parts: int  # of partial sums, at most


def plan_views(visibility: Visibility, device: torch.device) -> Views:
    plan = _Plan(visibility)
    for request in range(len(visibility.pages)):
        plan.add_request(request)
    return plan.views(device)


class _Plan:
    def __init__(self, seen: Visibility) -> None:
        self._seen = seen
        spans = list(itertools.pairwise(seen.row_starts))
        sizes = [(end - start, seen.ends[end - 1] - seen.begins[start]) for start, end in spans]
        self._tile_rows = _NARROW_TILE if all(rows <= _NARROW_TILE for rows, _ in sizes) else _WIDE_TILE
        work = sum(parts(rows, self._tile_rows) * length for rows, length in sizes)
        self._fair_length = work // (2 if INTERPRETED else _WANTED_TASKS[self._tile_rows])
        spread_rows = sum(rows for rows, length in sizes if length > self._fair_length)
        self._most_parts = max(1, _MOST_SPREAD_PARTS // spread_rows) if spread_rows else 1
        self._lists_at = HEADER + 4 * bucket(len(seen.begins))
        self._shared_ends: list[int] = []  # by row
        self._num_parts: list[int] = []
        self._lists: list[int] = []
        self._tasks: list[Task] = []

    def add_request(self, request: int) -> None:
        seen = self._seen
        start, end = seen.row_starts[request : request + 2]
        shift = seen.shifts[request]
        reach = max([*seen.ends[start:end], *(branch[-1] + 1 for branch in filter(None, seen.branches[start:end]))])
        first = bisect_right(_STRETCH_STARTS, shift) - 1
        bounds = [each - shift for each in _STRETCH_STARTS[first : bisect_right(_STRETCH_STARTS, shift + reach) + 1]]
        pages_at = self._listed(seen.pages[request][: pages_for(reach)])
        bounds_at = self._listed(bounds)
        for first_row in range(start, end, self._tile_rows):
            self._add_tile(first_row, min(first_row + self._tile_rows, end), bounds, pages_at, bounds_at)

    def views(self, device: torch.device) -> Views:
        self._tasks.sort(key=lambda task: task.low - task.high)  # programs take them in turn, the longest first
        tasks_at = self._lists_at + len(self._lists)
        rest = [*self._lists, *itertools.chain.from_iterable(self._tasks)]
        size = _LEAST_TABLE
        while size < self._lists_at + len(rest):
            size *= 4  # each size has graphs of its own
        table = np.zeros(size, np.int32)
        table[:HEADER] = len(self._tasks), tasks_at
        *first_parts, num_parts = itertools.accumulate(self._num_parts, initial=0)
        rows = table[HEADER : HEADER + 4 * len(first_parts)].reshape(-1, 4)
        rows.T[:] = self._seen.begins, self._shared_ends, first_parts, self._num_parts
        table[self._lists_at : self._lists_at + len(rest)] = rest
        capacity = bucket(max(num_parts, _MOST_SPREAD_PARTS + 1))
        return Views(put(torch.from_numpy(table), device), self._tile_rows, capacity)

    def _add_tile(self, start: int, end: int, bounds: list[int], pages_at: int, bounds_at: int) -> None:
        begins = self._seen.begins[start:end]
        ends = self._seen.ends[start:end]
        branches = self._seen.branches[start:end]
        has_branches = any(branches)
        shared_ends = ends
        if has_branches:
            shared_ends = [
                max(begin, bounds[bisect_right(bounds, fork) - 1]) if branch else fork
                for begin, fork, branch in zip(begins, ends, branches, strict=True)
            ]
        shared = self._pieces(bounds, min(begins), max(shared_ends))
        for part, (low, high, stretch, count) in enumerate(shared):
            self._tasks.append(Task(low, high, start, end - start, part, pages_at, bounds_at + stretch, count))
        self._shared_ends += shared_ends
        self._num_parts += [len(shared)] * (end - start)
        for row in range(start, end) if has_branches else ():
            if self._seen.branches[row]:
                self._add_branch(row, bounds, pages_at, bounds_at)

    def _add_branch(self, row: int, bounds: list[int], pages_at: int, bounds_at: int) -> None:
        fork, branch = self._seen.ends[row], self._seen.branches[row]
        branch_at = self._listed(branch) - fork
        length = fork + len(branch)
        for stretch in range(bisect_right(bounds, fork) - 1, bisect_left(bounds, length)):
            low, high = max(self._shared_ends[row], bounds[stretch]), min(length, bounds[stretch + 1])
            part = self._num_parts[row]
            self._tasks.append(Task(low, high, row, 1, part, pages_at, bounds_at + stretch, 1, fork, branch_at))
            self._num_parts[row] += 1

    def _pieces(self, bounds: list[int], low: int, high: int) -> list[tuple[int, int, int, int]]:
        """Each with its first and end entry, its first stretch and its number of them."""
        if high <= low:
            return []
        first, end = bisect_right(bounds, low) - 1, bisect_left(bounds, high)
        fair_end = end if high - low <= self._fair_length else bisect_right(bounds, low + self._fair_length) - 1
        cuts = [first, *range(max(first + 1, fair_end, end + 1 - self._most_parts), end), end]
        return [(max(low, bounds[a]), min(high, bounds[b]), a, b - a) for a, b in itertools.pairwise(cuts)]

    def _listed(self, numbers: Sequence[int]) -> int:
        place = self._lists_at + len(self._lists)
        self._lists += numbers
        return place
