"""The trainer's backend: differentiable, with products in the fastest precision that the device has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from foredraft.ops.protocol import Gate, Norm, Ops
from foredraft.ops.reference import TorchOps
from foredraft.ops.weight import Weight


class TrainingOps(TorchOps):
    """Parameters and the residual stream are fp32. Products take and give `dtype`."""

    def __init__(self, engine_ops: Ops, device: torch.device, dtype: torch.dtype, *, rounded: bool = False) -> None:
        """`rounded` lets a CPU's fp32 products go through 16-bit integers."""
        super().__init__(device)
        self.dtype = dtype
        # PyTorch's fp32 product runs at half the speed of ours on some processors.
        own = engine_ops.rounded_matmul if rounded else engine_ops.matmul
        self._own = own if (device.type, dtype) == ("cpu", torch.float32) else None

    @classmethod
    def fastest(cls, engine_ops: Ops, device: torch.device) -> Self:
        on_cpu = device.type == "cpu"
        has_bf16 = torch.cpu._is_avx512_bf16_supported() if on_cpu else torch.cuda.is_bf16_supported(False)
        return cls(engine_ops, device, torch.bfloat16 if has_bf16 else torch.float32, rounded=True)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return self._own(left, right) if self._own else left.to(self.dtype) @ right.to(self.dtype)

    def multiply(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """inputs @ weight.T"""
        product: Tensor = _Product.apply(inputs.to(self.dtype), weight, self)  # type: ignore[no-untyped-call]
        return product

    def pack(
        self,
        weights: Sequence[Weight],
        *,
        biases: Sequence[Tensor] | None = None,
        norm: Norm | None = None,
        gate: Gate | None = None,
    ) -> "_Linear":
        return _Linear(self, [weight.floats() for weight in weights], biases, norm, gate)

    def norm(self, inputs: Tensor, norm: Norm) -> Tensor:
        normed: Tensor = _RmsNorm.apply(inputs, norm.weight, norm.epsilon, self.dtype)  # type: ignore[no-untyped-call]
        return normed


@dataclass(frozen=True)
class _Linear:
    ops: TrainingOps
    weights: Sequence[Tensor]
    biases: Sequence[Tensor] | None
    norm: Norm | None
    gate: Gate | None

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = self.ops.norm(inputs, self.norm) if self.norm else inputs.to(self.ops.dtype)
        parts = [self.ops.multiply(inputs, weight) for weight in self.weights]
        if self.biases is not None:
            parts = [part + bias.to(part.dtype) for part, bias in zip(parts, self.biases, strict=True)]
        if self.gate:
            return self.ops.gate(parts[1], parts[0], self.gate)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        return residual + self(inputs).to(residual.dtype)

    def rows(self, ids: Sequence[int]) -> Tensor:
        (weight,) = self.weights
        return weight.index_select(0, torch.tensor(ids, device=weight.device)).float()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, ops: TrainingOps) -> Tensor:
        weight = weight.to(ops.dtype)
        context.save_for_backward(inputs, weight)
        context.ops = ops
        return ops.matmul(inputs, weight.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weight = context.saved_tensors
        gradient = gradient.contiguous()
        for_inputs = context.ops.matmul(gradient, weight) if context.needs_input_grad[0] else None
        for_weight = context.ops.matmul(gradient.T, inputs) if context.needs_input_grad[1] else None
        return for_inputs, for_weight, None


class _RmsNorm(torch.autograd.Function):
    """Written out, it takes half the passes over memory that autograd would."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).float()
        factors = (lengths.square_() / inputs.shape[-1] + epsilon).rsqrt_().to(inputs.dtype)
        unit: Tensor = (inputs * factors).to(dtype)
        weight = weight.to(dtype)
        context.save_for_backward(unit, weight, factors.to(dtype))
        return unit * weight

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        unit, weight, factors = context.saved_tensors
        for_weight = (gradient * unit).flatten(0, -2).sum(0)
        weighted = gradient * weight
        along = (weighted * unit).mean(-1, keepdim=True)
        return weighted.addcmul_(unit, along, value=-1).mul_(factors), for_weight, None, None
