"""LoRA's products, which run beside the base's. Added into rounded weights, most of a small update would be lost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from foredraft.layers.loader import Loader
from foredraft.layers.matrices import Matrix, own_part
from foredraft.layers.ranked import SplitTable
from foredraft.ops.device import put
from foredraft.ops.formats import Format
from foredraft.ops.protocol import Gate, Linear, Norm, Ops
from foredraft.ops.weight import Axis, Weight

_CHUNK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Update:
    """It makes a matrix W into `W + scale * up @ down`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float
    bias: Tensor | None = None  # [outputs], which is scaled too
    lengths: Tensor | None = None  # DoRA's [outputs]: each row of the sum is then stretched to this length

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    def added_to(self, base: Weight, rows: slice = slice(None)) -> Tensor:
        return torch.addmm(base.rows(rows).floats(), self.up[rows].float(), self.down.float(), alpha=self.scale)

    def stretches(self, base: Weight) -> Tensor:
        assert self.lengths is not None, "only DoRA stretches rows"
        step = max(1, _CHUNK_ELEMENTS // base.depth)
        chunks = (self.added_to(base, slice(start, start + step)) for start in range(0, base.num_rows, step))
        return self.lengths.float() / torch.cat([chunk.norm(dim=1) for chunk in chunks])


@dataclass(frozen=True)
class _Terms:
    """A matrix's outputs become `stretches * outputs + up @ down @ inputs + bias`. All are float32."""

    down: Tensor
    up: Tensor
    bias: Tensor
    stretches: Tensor


@dataclass(frozen=True)
class _Updated:
    ops: Ops
    base: Linear  # with its norm and biases, and no gate
    down: Linear
    up: Linear
    stretches: Linear | None  # its biases alone: a backend has no other way to repeat a vector for each row
    gate: Gate | None

    def __call__(self, inputs: Tensor) -> Tensor:
        narrow, outputs = self.down(inputs), self.base(inputs)
        if self.stretches:
            outputs = self.ops.multiply_by(outputs, self.stretches(narrow))
        outputs = self.up.add_to(outputs, narrow)
        if self.gate is None:
            return outputs
        half = outputs.shape[1] // 2
        return self.ops.gate(outputs[:, half:], outputs[:, :half], self.gate)

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        if self.gate or self.stretches:
            return self.ops.add(residual, self(inputs))
        narrow = self.down(inputs)  # first, since the inputs may be the residual
        return self.up.add_to(self.base.add_to(residual, inputs), narrow)

    def rows(self, ids: Sequence[int]) -> Tensor:
        raise ValueError("an embedding table is a single matrix")


@dataclass(frozen=True)
class _UpdatedTable:
    product: _Updated
    turned_down: Linear
    stretches: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.product(inputs)

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        return self.product.add_to(residual, inputs)

    def rows(self, ids: Sequence[int]) -> Tensor:
        product = self.product
        rows = product.base.rows(ids)
        if product.stretches:
            rows = product.ops.multiply_by(rows, put(self.stretches[list(ids), None], product.ops.device))
        return self.turned_down.add_to(rows, product.up.rows(ids))


class UpdatingLoader(Loader):
    """With `updates` by the names of their matrices. The base's are packed as they would be without."""

    def __init__(self, updates: Mapping[str, Update], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._updates = updates

    def linear(self, *matrices: Matrix, norm: Norm | None = None, gate: Gate | None = None) -> Linear:
        if not any(matrix.name in self._updates for matrix in matrices):
            return super().linear(*matrices, norm=norm, gate=gate)
        return self._beside(super().linear(*matrices, norm=norm), list(map(self._own_terms, matrices)), norm, gate)

    def updated_table(self, name: str, table: Linear) -> Linear:
        """An embedding and a head that are tied share the base's table, and each has its own update."""
        update = self._updates.get(name)
        if update is None:
            return table
        whole, tokens = self._terms(name, None), self._group.share(len(update.up))
        own = _Terms(whole.down, whole.up[tokens], whole.bias[tokens], whole.stretches[tokens])
        product = self._beside(table.own if isinstance(table, SplitTable) else table, [own], None, None)
        updated = _UpdatedTable(product, self._small(own.down.T), own.stretches)
        return SplitTable(self._group, updated, len(update.up)) if isinstance(table, SplitTable) else updated

    def _beside(self, base: Linear, parts: Sequence[_Terms], norm: Norm | None, gate: Gate | None) -> _Updated:
        down = torch.cat([part.down for part in parts])
        up = torch.block_diag(*(part.up for part in parts))
        bias, stretches = torch.cat([part.bias for part in parts]), torch.cat([part.stretches for part in parts])
        return _Updated(
            self.ops,
            base,
            self._small(down, norm=norm),
            self._small(up, bias if bias.any() else None),
            self._small(torch.zeros_like(up), stretches) if (stretches != 1).any() else None,
            gate,
        )

    def _small(self, numbers: Tensor, bias: Tensor | None = None, norm: Norm | None = None) -> Linear:
        """bf16 is off by a 500th of the update alone. In fp16 a small one would underflow."""
        format = Format.FP32 if self.format is Format.FP32 else Format.BF16
        weight = Weight.of(numbers.contiguous()).to(format)
        return self.ops.pack([weight], biases=None if bias is None else [bias], norm=norm)

    def _terms(self, name: str, base_bias: str | None) -> _Terms:
        update = self._updates[name]
        num_rows = len(update.up)
        stretches = torch.ones(num_rows) if update.lengths is None else update.stretches(self._source.weight(name))
        bias = torch.zeros(num_rows) if update.bias is None else update.scale * update.bias.float()
        if base_bias and update.lengths is not None:  # which DoRA does not stretch
            bias += (1 - stretches) * self._source.numbers(base_bias)
        return _Terms(update.down.float(), update.up.float() * (update.scale * stretches[:, None]), bias, stretches)

    def _own_terms(self, matrix: Matrix) -> _Terms:
        """Of the rows that the block takes, and of this rank's part of them."""
        if matrix.name in self._updates:
            whole = self._terms(matrix.name, matrix.bias)
        else:
            outputs, inputs = matrix.shape
            whole = _Terms(torch.zeros(0, inputs), torch.zeros(outputs, 0), torch.zeros(outputs), torch.ones(outputs))
        by_row = matrix.within(Weight.of(torch.column_stack([whole.up, whole.bias, whole.stretches])))
        if matrix.split is None or matrix.split.axis is Axis.ROWS:
            numbers = own_part(by_row, self._group).values
            return _Terms(whole.down, numbers[:, :-2], numbers[:, -2], numbers[:, -1])
        down = whole.down[:, self.own_slice(matrix.shape[-1], matrix.split)]
        terms = _Terms(down, by_row.values[:, :-2], by_row.values[:, -2], by_row.values[:, -1])
        return replace(terms, bias=torch.zeros_like(terms.bias)) if self._group.rank else terms  # it enters a sum once
