"""Experts on the native kernels. Rows are sorted by expert, so that a pass reads each expert's weights once."""

import numpy as np
import torch
from torch import Tensor

from foredraft.ops import _native
from foredraft.ops.panels import Packer, Panels, as_array
from foredraft.ops.protocol import ExpertSource, Floats, Ids, Routing


class PackedExperts:
    def __init__(
        self, kernels: _native.Kernels, packer: Packer, source: ExpertSource, routing: Routing, dtype: torch.dtype
    ) -> None:
        self._kernels = kernels
        self._routing = routing
        first = source(0)
        gate_up = Panels(packer, first[:2], dtype, True, routing.num_experts)
        down = Panels(packer, first[2:], dtype, False, routing.num_experts)
        for expert in range(routing.num_experts):
            matrices = source(expert) if expert else first
            gate_up.fill(matrices[:2], expert)
            down.fill(matrices[2:], expert)
        self._mlp_size = gate_up.width
        self._gate_up, self._down = gate_up.matrix(), down.matrix()

    def add_to(self, residual: Tensor, inputs: Tensor, scores: Tensor) -> Tensor:
        chosen, weights = self._route(as_array(scores))
        order = chosen.argsort(axis=None, kind="stable")
        counts = np.bincount(chosen.ravel())
        used = counts.nonzero()[0]
        groups = used.tolist(), [0, *counts[used].cumsum().tolist()]
        rows = as_array(inputs)[order // chosen.shape[1]]
        activated = np.empty((len(rows), self._mlp_size), np.float32)
        self._kernels.grouped_linear(rows, self._gate_up, *groups, activated)
        self._kernels.grouped_linear(activated, self._down, *groups, rows)
        self._kernels.add_weighted(rows, order.argsort().tolist(), weights, as_array(residual))
        return residual

    def _route(self, scores: Floats) -> tuple[Ids, Floats]:
        """NumPy's `exp`, unlike PyTorch's, rounds alike at every place in an array, which keeps rows independent."""
        chosen = (-scores).argsort(axis=1, kind="stable")[:, : self._routing.per_token]
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights = odds[np.arange(len(odds))[:, None], chosen]
        return chosen, weights / (weights if self._routing.renormalised else odds).sum(axis=1, keepdims=True)
