"""Rotary position embedding. Kernels know the split-half layout only; `LayerLoader` reorders weights for the other."""

from collections.abc import Sequence

import torch
from torch import Tensor

_BLOCK_POSITIONS = 512


class Rotary:
    """A table of rotations that grows with the positions in use.

    It grows in blocks of one size, because vectorised cosines round differently in a tensor's tail.
    """

    def __init__(self, base: float, frequencies: Tensor, magnitude: float = 1.0) -> None:
        self.base = base
        self._frequencies = frequencies  # [head_size / 2]
        self._magnitude = magnitude
        self._table = torch.empty(0, 2 * len(frequencies), dtype=torch.float32)

    def __call__(self, positions: Sequence[int]) -> Tensor:
        """[rows, head_size]: each row's cosines, then its sines."""
        if (last := max(positions)) >= len(self._table):
            starts = range(len(self._table), last + 1, _BLOCK_POSITIONS)
            self._table = torch.cat([self._table, *map(self._block, starts)])
        return torch.from_numpy(self._table.numpy()[list(positions)])

    def _block(self, start: int) -> Tensor:
        angles = torch.outer(torch.arange(start, start + _BLOCK_POSITIONS).float(), self._frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self._magnitude
