"""A checkpoint's matrices as a block names them, before any is read, and each rank's part of them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from foredraft.ops.weight import Axis, Split, Weight
from foredraft.ranks.group import Group

CHANNELS = Split()

_CHANNEL_UNIT = 64  # a cut there leaves most quantised groups whole
_BLOCK_UNITS = (256, 128)  # and there the larger ones too
_MOST_IMBALANCE = 1.07  # of the largest rank's part against the mean, for the sake of whole blocks


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """Some or all rows of a stored tensor."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor: [outputs, inputs], or [experts, outputs, inputs]
    rows: range  # those that it takes
    picks: tuple[Callable[[Tensor], Tensor], ...] = ()  # each chooses among the numbers of the rows that are left
    bias: str | None = None  # the name of a tensor with a number for each row
    transposed: bool = False  # whether the last two axes are stored the other way round
    expert: int | None = None  # its place among the matrices that are stored together
    split: Split | None = None
    exact: bool = False  # whether it is spared quantisation

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape

    def take(self, rows: slice) -> Self:
        return self.picking(lambda numbers: numbers[rows]) if self.picks else replace(self, rows=self.rows[rows])

    def parts(self, *sizes: int) -> list[Self]:
        """Of a fused matrix, whose rows are those of several, one after the other."""
        edges = [0, *itertools.accumulate(sizes)]
        return [self.take(slice(start, end)) for start, end in itertools.pairwise(edges)]

    def picking(self, pick: Callable[[Tensor], Tensor]) -> Self:
        """With the rows that `pick` leaves of a vector of row numbers, in the order that it gives them."""
        return replace(self, picks=(*self.picks, pick))

    def of_expert(self, expert: int) -> Self:
        return replace(self, expert=expert)

    def by_rows(self, split: Split) -> Self:
        return replace(self, split=replace(split, axis=Axis.ROWS))

    def by_columns(self, split: Split) -> Self:
        return replace(self, split=replace(split, axis=Axis.COLUMNS))

    def within(self, whole: Weight) -> Weight:
        """Its own weight, from that of the whole tensor."""
        weight = whole if self.expert is None else whole[self.expert]
        if self.picks:
            weight = weight.rows(self._picked())
        elif len(self.rows) < self.shape[-2]:
            weight = weight.rows(slice(self.rows.start, self.rows.stop, self.rows.step))
        return replace(weight, split=self.split)

    def identity(self) -> tuple[str, list[int]]:
        """The same in every process, for the same part of the same tensor."""
        return repr(replace(self, picks=())), self._picked().tolist() if self.picks else []

    def _picked(self) -> Tensor:
        numbers = torch.arange(self.rows.start, self.rows.stop, self.rows.step)
        for pick in self.picks:
            numbers = pick(numbers)
        return numbers


def own_slice(length: int, split: Split, group: Group) -> slice:
    if split.heads is None:
        return group.share(length, _channel_unit(length, group.size))
    head_size = length // split.heads
    first = group.rank * split.heads // group.size
    count = max(1, split.heads // group.size)
    return slice(first * head_size, (first + count) * head_size)


def _channel_unit(length: int, num_ranks: int) -> int:
    """It cannot depend on a format, since the matrices of one MLP may differ in that."""
    for unit in _BLOCK_UNITS:
        largest = -(-length // (unit * num_ranks)) * unit
        if not length % unit and length >= unit * num_ranks and largest * num_ranks <= _MOST_IMBALANCE * length:
            return unit
    return _CHANNEL_UNIT


def own_part(weight: Weight, group: Group) -> Weight:
    if weight.split is None or group.size == 1:
        return weight
    if weight.split.axis is Axis.ROWS:
        return weight.rows(own_slice(weight.num_rows, weight.split, group))
    return weight.columns(own_slice(weight.depth, weight.split, group))
