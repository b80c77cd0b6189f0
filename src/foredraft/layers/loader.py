"""From the names and sizes that a block gives to a backend's operands, or only to an outline of them."""

import copy
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol, Self, cast

import torch
from torch import Tensor

from foredraft.layers.matrices import Matrix, own_part, own_slice
from foredraft.layers.outline import Outline
from foredraft.layers.packing import UNCACHED, Packing, WeightAt
from foredraft.layers.precision import Precision
from foredraft.layers.ranked import Branch, SplitTable, Summed
from foredraft.ops.formats import Format
from foredraft.ops.protocol import Expert, Experts, Gate, Linear, Norm, Ops, Routing
from foredraft.ops.reference import TorchOps
from foredraft.ops.weight import Axis, Split, Weight
from foredraft.ranks.group import ALONE, Group


class Source(Protocol):
    """A checkpoint's reader, or a trainer's parameters."""

    def __contains__(self, name: object, /) -> bool: ...

    def weight(self, name: str, *, transposed: bool = False) -> Weight:
        """In the format in which it is stored."""

    def numbers(self, name: str) -> Tensor:
        """In float32."""


@dataclass(frozen=True)
class Tensors:
    """A source of plain tensors, which stay connected to their gradients."""

    by_name: Mapping[str, Tensor]

    def __contains__(self, name: object) -> bool:
        return name in self.by_name

    def weight(self, name: str, *, transposed: bool = False) -> Weight:
        return Weight.of(self.by_name[name].mT if transposed else self.by_name[name])

    def numbers(self, name: str) -> Tensor:
        return self.by_name[name].float()


class Loader:
    """A place in a checkpoint. All that is taken from it is this rank's part, and is noted in the `outline`."""

    def __init__(
        self,
        ops: Ops,
        source: Source,
        precision: Precision,
        group: Group = ALONE,
        packing: Packing = UNCACHED,
        on_read: Callable[[str], object] = lambda name: None,
    ) -> None:
        self.ops = ops
        self.outline = Outline()
        self._source = source
        self._precision = precision
        self._group = group
        self._packing = packing
        self._on_read = on_read
        self._prefix = ""

    @property
    def format(self) -> Format:
        """Of most matrices."""
        return self._precision.format

    def at(self, module: str) -> Self:
        return self.under(f"{module}.")

    def under(self, prefix: str) -> Self:
        inner = copy.copy(self)
        inner._prefix += prefix
        return inner

    def on(self, ops: Ops) -> Self:
        """For a part that another backend runs."""
        other = copy.copy(self)
        other.ops = ops
        return other

    def has(self, name: str) -> bool:
        """For a part that is saved in several forms. It is false while only the config is known."""
        self.outline.asked_for.add(self._prefix + name)
        return self._prefix + name in self._source

    def ignore(self, *names: str) -> None:
        """A checkpoint may hold these tensors, although nothing reads them."""
        self.outline.ignored.update(self._prefix + name for name in names)

    def numbers(self, name: str, *shape: int) -> Tensor:
        """A small tensor that is used as it is: whole, in float32, on the device."""
        self.outline.tensors[self._prefix + name] = shape
        return self._numbers(self._prefix + name)

    def constant(self, value: float) -> float:
        """For one that transformers rounds to the weights' type, because the model was trained so."""
        return float(torch.tensor(value).to(self._precision.format.dtype))

    def norm(self, module: str, size: int, epsilon: float, *, centred: bool = False) -> Norm:
        """A centred one scales by 1 + weight."""
        weight = self.numbers(f"{module}.weight", size)
        return Norm(1 + weight if centred else weight, float(epsilon))

    def matrix(self, module: str, outputs: int, inputs: int, *, biased: bool = False, exact: bool = False) -> Matrix:
        """An exact one is never quantised, as befits a router: it is small, and an error in it swaps whole experts."""
        name = self._prefix + module
        bias = f"{name}.bias" if biased else None
        return Matrix(name=f"{name}.weight", shape=(outputs, inputs), rows=range(outputs), bias=bias, exact=exact)

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, *, bias: str | None = None, transposed: bool = False
    ) -> Matrix:
        """The matrices of all experts in one tensor. A transposed one is stored as [count, inputs, outputs]."""
        return Matrix(
            name=self._prefix + name,
            shape=(count, outputs, inputs),
            rows=range(outputs),
            bias=bias and self._prefix + bias,
            transposed=transposed,
        )

    def linear(self, *matrices: Matrix, norm: Norm | None = None, gate: Gate | None = None) -> Linear:
        """Their outputs side by side, for one (normed) input. With a gate, the first gates the second."""
        for matrix in matrices:
            self._note(matrix)
        return self._pack(matrices, norm, gate)

    def output(self, matrix: Matrix) -> Branch:
        """A matrix whose inputs are divided among the ranks, and whose output each has whole."""
        return self.summed(self.linear(matrix))

    def summed(self, branch: Branch) -> Branch:
        """For a branch that ends in `linear` or `experts`, on matrices that are split by columns."""
        return branch if self._group.size == 1 else Summed(self._group, branch)

    def experts(self, mlps: Sequence[Sequence[Matrix]], routing: Routing, gate: Gate) -> Experts:
        """From each expert's gate, up and down matrices."""
        for matrix in (matrix for mlp in mlps for matrix in mlp):
            self._note(matrix)
            self.outline.read_shares[matrix.name] = routing.per_token / routing.num_experts
        return self._pack_experts(mlps, routing, gate)

    def table(self, name: str, num_tokens: int, width: int) -> Linear:
        """An embedding or an output head."""
        name = self._prefix + name
        self.outline.tensors[name] = num_tokens, width
        self.outline.tables.add(name)
        return self._pack_table(name, num_tokens)

    def own_heads(self, split: Split) -> int:
        assert split.heads is not None, "channels are no heads"
        return max(1, split.heads // self._group.size)

    def own_slice(self, length: int, split: Split) -> slice:
        return own_slice(length, split, self._group)

    def own_part(self, numbers: Tensor, split: Split) -> Tensor:
        """Along the first axis."""
        return numbers[self.own_slice(len(numbers), split)]

    def _note(self, matrix: Matrix) -> None:
        self.outline.tensors[matrix.name] = matrix.stored_shape
        if matrix.bias:
            self.outline.tensors[matrix.bias] = matrix.shape[:-1]
        if matrix.split:
            self.outline.splits.setdefault(matrix.split)

    def _numbers(self, name: str) -> Tensor:
        return self._source.numbers(name).to(self.ops.device)

    def _pack(self, matrices: Sequence[Matrix], norm: Norm | None, gate: Gate | None) -> Linear:
        def pack(weight: WeightAt, **options: Any) -> Linear:
            weights = list(map(weight, range(len(matrices))))
            return self.ops.pack(weights, biases=self._biases(matrices, weights), norm=norm, gate=gate, **options)

        read = lru_cache(1)(self._read)  # the parts of a fused tensor follow one another
        key = "gated" if gate else "linear", [matrix.identity() for matrix in matrices]
        return self._packing.packed(self.ops, key, lambda number: self._weight(matrices[number], read), pack)

    def _pack_experts(self, mlps: Sequence[Sequence[Matrix]], routing: Routing, gate: Gate) -> Experts:
        def pack(weight: WeightAt, **options: Any) -> Experts:
            def expert(number: int) -> Expert:
                gates, ups, down = map(weight, range(3 * number, 3 * number + 3))
                return Expert(gates, ups, down, self._biases(mlps[number], [gates, ups, down]))

            return self.ops.pack_experts(expert, routing, gate, **options)

        matrices = [matrix for mlp in mlps for matrix in mlp]
        read = lru_cache(3)(self._read)  # stacked tensors are read once
        key = "experts", [matrix.identity() for matrix in matrices]
        return self._packing.packed(self.ops, key, lambda number: self._weight(matrices[number], read), pack)

    def _pack_table(self, name: str, num_tokens: int) -> Linear:
        def own_rows() -> Weight:
            self._on_read(name)
            weight = self._source.weight(name)
            format = self._precision.of_table(name, weight.shape, weight.format)
            return weight.rows(self._group.share(num_tokens)).to(format)

        own = self._packing.matrix(self.ops, ("table", name), own_rows)
        return own if self._group.size == 1 else SplitTable(self._group, own, num_tokens)

    def _read(self, name: str, transposed: bool, exact: bool) -> tuple[Weight, Format]:
        """A whole tensor, and the format for its parts. It is mapped from a file, so only those become resident."""
        self._on_read(name)
        weight = self._source.weight(name, transposed=transposed)
        precision = self._precision
        format = precision.of_exact(weight.format) if exact else precision.of_matrix(name, weight.shape, weight.format)
        return weight, format

    def _weight(self, matrix: Matrix, read: Callable[[str, bool, bool], tuple[Weight, Format]]) -> Weight:
        whole, format = read(matrix.name, matrix.transposed, matrix.exact)
        return own_part(matrix.within(whole), self._group).to(format)

    def _biases(self, matrices: Sequence[Matrix], weights: Sequence[Weight]) -> list[Tensor] | None:
        if not any(matrix.bias for matrix in matrices):
            return None
        return [self._bias(matrix, weight.num_rows) for matrix, weight in zip(matrices, weights, strict=True)]

    def _bias(self, matrix: Matrix, length: int) -> Tensor:
        is_summed = matrix.split is not None and matrix.split.axis is Axis.COLUMNS
        if not matrix.bias or (is_summed and self._group.rank):  # it enters a sum once
            return torch.zeros(length)
        column = matrix.within(Weight.of(self._source.numbers(matrix.bias)[..., None]))
        return (column if is_summed else own_part(column, self._group)).values[:, 0]


class Survey(Loader):
    """It reads nothing, so what is built from it cannot run. Building it fills the outline."""

    def __init__(self, stored_names: Container[str] = ()) -> None:
        super().__init__(TorchOps(), cast(Source, stored_names), Precision(Format.FP32))

    def _numbers(self, name: str) -> Tensor:
        return torch.zeros(()).expand(self.outline.tensors[name])

    def _pack(self, matrices: Sequence[Matrix], norm: Norm | None, gate: Gate | None) -> Linear:
        return cast(Linear, object())

    def _pack_experts(self, mlps: Sequence[Sequence[Matrix]], routing: Routing, gate: Gate) -> Experts:
        return cast(Experts, object())

    def _pack_table(self, name: str, num_tokens: int) -> Linear:
        return cast(Linear, object())
