"""Parts of a model whose result all ranks compute together."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from foredraft.ops.device import put
from foredraft.ops.protocol import Linear
from foredraft.ranks.group import Group, Mirrored, on_every_rank


class Branch(Protocol):
    """What a layer adds to the residual stream."""

    def __call__(self, inputs: Tensor, /) -> Tensor: ...

    def add_to(self, residual: Tensor, inputs: Tensor, /) -> Tensor:
        """`residual + self(inputs)`, in fewer calls. `residual` may be overwritten."""


class Summed:
    """A branch of which each rank has some of the inner channels."""

    def __init__(self, group: Group, own: Branch) -> None:
        self._group = group
        self._own = own

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._group.sum(self._own(inputs))

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        if self._group.rank:  # the stream enters the sum once
            return self(inputs)
        return self._group.sum(self._own.add_to(residual, inputs))


class SplitTable(Mirrored):
    """An embedding or an output head, of which each rank has some tokens' rows."""

    def __init__(self, group: Group, own: Linear, vocab_size: int) -> None:
        self.group = group
        self.own = own
        self._vocab_size = vocab_size
        self._tokens = range(vocab_size)[group.share(vocab_size)]

    @on_every_rank
    def __call__(self, inputs: Tensor) -> Tensor:
        return self.group.joined(self.own(inputs), self._vocab_size)

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        return residual + self(inputs)

    @on_every_rank
    def rows(self, ids: Sequence[int]) -> Tensor:
        held = [id in self._tokens for id in ids]
        rows = self.own.rows([(id - self._tokens.start) * own for id, own in zip(ids, held, strict=True)])
        return self.group.sum(rows * put(torch.tensor(held)[:, None], rows.device))
