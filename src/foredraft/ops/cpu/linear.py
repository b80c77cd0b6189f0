"""Matrix products on the native kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from foredraft.ops import _native
from foredraft.ops.cpu.arrays import as_array, new
from foredraft.ops.cpu.panels import Bytes, Panels
from foredraft.ops.protocol import Gate, Norm, Rowwise


class PackedLinear:
    """Matrices of any formats, in one call with their norm, bias and gate."""

    def __init__(self, kernels: _native.Kernels, runs: Sequence[Panels], norm: Norm | None) -> None:
        self._kernels = kernels
        self._runs = runs
        self._width = sum(run.width for run in runs)
        self._matrix = runs[-1].matrix(norm)
        for run in reversed(runs[:-1]):
            self._matrix = run.matrix(norm, self._matrix)

    def panel_bytes(self) -> list[Bytes]:
        return [run.bytes for run in self._runs]

    def __call__(self, inputs: Tensor) -> Tensor:
        out = new(len(as_array(inputs)), self._width)
        self._kernels.linear(as_array(inputs), self._matrix, as_array(out), False)
        return out

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        self._kernels.linear(as_array(inputs), self._matrix, as_array(residual), True)
        return residual

    def rows(self, ids: Sequence[int]) -> Tensor:
        for id in ids:
            if not 0 <= id < self._width:
                raise IndexError(f"a matrix of {self._width} rows has no row {id}")
        out = new(len(ids), self._runs[0].depth)
        self._kernels.matrix_rows(self._matrix, ids, as_array(out))
        return out


@dataclass(frozen=True)
class SeparatelyGated:
    """Gates and values that cannot share their panels, and so come out of one product side by side."""

    ops: Rowwise
    both: PackedLinear
    gate: Gate

    def panel_bytes(self) -> list[Bytes]:
        return self.both.panel_bytes()

    def __call__(self, inputs: Tensor) -> Tensor:
        gates, values = self.both(inputs).chunk(2, dim=1)
        return self.ops.gate(values, gates, self.gate)

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        return self.ops.add(residual, self(inputs))

    def rows(self, ids: Sequence[int]) -> Tensor:
        raise ValueError("an embedding table is a single matrix")
