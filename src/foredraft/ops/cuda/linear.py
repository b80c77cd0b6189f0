"""Linear layers and experts. A product reads its input in the weights' own floating-point type, or else in bf16."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from foredraft.ops import quantised
from foredraft.ops.cuda.product import Grouping, Matrix
from foredraft.ops.cuda.rowwise import finished, normed
from foredraft.ops.device import put
from foredraft.ops.protocol import ExpertSource, Norm, Routing


class CudaLinear:
    def __init__(
        self,
        device: torch.device,
        weights: Sequence[Tensor],
        dtype: torch.dtype,
        biases: Sequence[Tensor] | None,
        norm: Norm | None,
        gated: bool,
    ) -> None:
        # An FP8 checkpoint leaves some matrices in bf16, even among those that read one input.
        runs = itertools.groupby((quantised.converted(weight, dtype) for weight in weights), quantised.precision_of)
        self._matrices = [Matrix.of(torch.cat(list(run)), device) for _, run in runs]
        self._bias = None if biases is None else torch.cat(list(biases)).to(device)
        self._device, self._dtype, self._depth = device, quantised.unquantised(dtype), quantised.depth_of(weights[0])
        self._norm, self._gated = norm, gated

    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        return finished(self._products(inputs), self._bias, None, self._gated)

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        return finished(self._products(inputs), self._bias, residual, self._gated)

    def rows(self, ids: Sequence[int]) -> Tensor:
        (matrix,) = self._matrices
        return matrix.rows(put(torch.tensor(ids), self._device))[:, : self._depth].contiguous()

    def _products(self, inputs: Tensor) -> Tensor:
        inputs = normed(inputs, self._norm, self._dtype) if self._norm else inputs.to(self._dtype).contiguous()
        products = [matrix.times(inputs) for matrix in self._matrices]
        return products[0] if len(products) == 1 else torch.cat([each.float() for each in products], dim=1)


class CudaExperts:
    """No shape depends on the routing, and nothing is read back, so a graph can hold it."""

    def __init__(self, device: torch.device, source: ExpertSource, routing: Routing, dtype: torch.dtype) -> None:
        experts = [
            [quantised.converted(each, dtype) for each in source(number)] for number in range(routing.num_experts)
        ]
        if len({each.dtype for expert in experts for each in expert}) > 1:
            experts = [[quantised.converted(each, torch.bfloat16) for each in expert] for expert in experts]
        self._gate_up = Matrix.of(torch.stack([torch.cat(expert[:2]) for expert in experts]), device)
        self._down = Matrix.of(torch.stack([expert[2] for expert in experts]), device)
        self._numbers = torch.arange(routing.num_experts + 1).to(device)
        self._routing, self._dtype = routing, quantised.unquantised(dtype)

    def add_to(self, residual: Tensor, inputs: Tensor, scores: Tensor) -> Tensor:
        weights, chosen = self._routing.choose(scores)
        experts, order = chosen.flatten().sort()
        grouping = Grouping(order, torch.searchsorted(experts, self._numbers))
        products = self._gate_up.times(inputs.to(self._dtype).contiguous(), grouping)
        outputs = self._down.times(finished(products, None, None, True, self._dtype), grouping)
        return residual + (outputs.view(*chosen.shape, -1) * weights[:, :, None]).sum(1)
