"""Experts on the native kernels. Rows are sorted by expert, so that a pass reads each expert's weights once.

One kernel writes the routing into tables and the others read them, so a recording holds for any routing.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foredraft.ops import _native
from foredraft.ops.cpu.arrays import as_array, new, optional_array
from foredraft.ops.cpu.panels import Bytes, Packer, Panels, checked_count, share_panels
from foredraft.ops.cpu.rowwise import NativeRowwise
from foredraft.ops.protocol import Expert, Gate, Routing
from foredraft.ops.weight import Weight

_GATE_AND_UP = slice(0, 2)  # of an expert's matrices
_GATE = slice(0, 1)
_UP = slice(1, 2)
_DOWN = slice(2, 3)


class PackedExperts:
    def __init__(
        self,
        ops: NativeRowwise,
        packer: Packer,
        source: Callable[[int], Expert],
        routing: Routing,
        gate: Gate,
        filled: Sequence[Bytes] | None,
    ) -> None:
        self._ops = ops
        self._routing = routing
        self._gate = gate
        self._router = _native.Router(
            optional_array(routing.choice_bias),
            optional_array(routing.scales),
            routing.sigmoid,
            routing.renormalised,
            routing.epsilon,
        )
        stacks: list[tuple[slice, Panels]] = []
        for number in range(routing.num_experts):
            expert = source(number)
            weights = [expert.gate, expert.up, expert.down]
            stacks = stacks or self._stacks_like(packer, weights, filled)
            for which, panels in stacks:
                panels.fill(weights[which], expert.biases and expert.biases[which], number)
        *self._first, self._down = [(panels.matrix(), panels.width) for _, panels in stacks]
        self._bytes = [panels.bytes for _, panels in stacks]

    def panel_bytes(self) -> list[Bytes]:
        return self._bytes

    def add_to(self, residual: Tensor, inputs: Tensor, scores: Tensor) -> Tensor:
        kernels = self._ops.kernels
        num_choices = inputs.shape[0] * self._routing.per_token
        weights = new(inputs.shape[0], self._routing.per_token)
        places = new(num_choices, dtype=torch.int64)
        sources = new(num_choices, dtype=torch.int64)
        row_starts = new(self._routing.num_experts + 1, dtype=torch.int64)
        kernels.route(as_array(scores), self._router, *map(as_array, (weights, places, sources, row_starts)))

        def multiply(rows: Tensor, matrix: _native.Matrix, width: int) -> Tensor:
            out = new(num_choices, width)
            kernels.grouped_linear(as_array(rows), matrix, as_array(row_starts), as_array(out))
            return out

        rows = self._ops.take_rows(inputs, sources)
        parts = [multiply(rows, *stack) for stack in self._first]
        activated = parts[0] if len(parts) == 1 else self._ops.gate(parts[1], parts[0], self._gate)
        outputs = multiply(activated, *self._down)
        kernels.add_weighted(as_array(outputs), as_array(places), as_array(weights), as_array(residual))
        return residual

    def _stacks_like(
        self, packer: Packer, weights: list[Weight], filled: Sequence[Bytes] | None
    ) -> list[tuple[slice, Panels]]:
        """Gate and up share their panels if they share a format, and the inputs' own order."""
        shared = share_panels(weights[0], weights[1]) and weights[0].order is None
        parts = (_GATE_AND_UP, _DOWN) if shared else (_GATE, _UP, _DOWN)
        count = self._routing.num_experts
        return [
            (which, Panels(packer, weights[which], self._gate if which is _GATE_AND_UP else None, count, memory))
            for which, memory in zip(parts, checked_count(filled, len(parts)), strict=True)
        ]
