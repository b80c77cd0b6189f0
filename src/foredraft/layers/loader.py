"""From a checkpoint's tensors to a backend's operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.layers.shapes import StackShape
from foredraft.ops.protocol import HeadNorms, Linear, Norm, Ops
from foredraft.ops.quantised import unquantised

TensorSource = Callable[[str], Tensor]
"""A checkpoint's tensor, or a trainer's parameter, by name. Vectors come as float32."""

QUERY_GATE = "self_attn.query_gate"
"""A name for the half of a gated `q_proj` that is no query."""

ROUTERS = ("mlp.gate", "mlp.shared_expert_gate")
"""Never quantised: they are small, and a rounding error in them swaps whole experts."""


@dataclass(frozen=True)
class LayerLoader:
    ops: Ops
    shape: StackShape
    tensors: TensorSource
    prefix: str
    dtype: torch.dtype

    def linear(self, projections: Sequence[str], *, norm: str | None = None, gated: bool = False) -> Linear:
        biased = projections[0].replace(QUERY_GATE, "self_attn.q_proj") in self.shape.biased
        return self.ops.linear(
            [self.tensor(f"{name}.weight") for name in projections],
            unquantised(self.dtype) if projections[0] in ROUTERS else self.dtype,
            biases=[self.tensor(f"{name}.bias") for name in projections] if biased else None,
            norm=self.norm(norm) if norm else None,
            gated=gated,
        )

    def norm(self, name: str) -> Norm:
        weight = self.numbers(f"{name}.weight")
        return Norm(1 + weight if self.shape.centred_norms else weight, self.shape.epsilon)

    def head_norms(self) -> HeadNorms | None:
        if not self.shape.head_norms:
            return None
        return HeadNorms(self.norm("self_attn.q_norm").weight, self.norm("self_attn.k_norm").weight, self.shape.epsilon)

    def numbers(self, name: str) -> Tensor:
        """A small tensor that is used as it is: in float32, on the device."""
        return self.tensor(name).to(self.ops.device, torch.float32, copy=True)

    def tensor(self, name: str) -> Tensor:
        tensor, size = self.tensors(self.prefix + name.replace(QUERY_GATE, "self_attn.q_proj")), self.shape.head_size
        if self.shape.gated_attention and name.startswith(("self_attn.q_proj", QUERY_GATE)):
            return torch.unflatten(tensor, 0, (-1, 2, size))[:, int(name.startswith(QUERY_GATE))].flatten(0, 1)
        if self.shape.interleaved and name.startswith(("self_attn.q_", "self_attn.k_")):
            # Queries and keys reordered alike give the same scores, and their pairs then lie in split halves.
            return tensor.reshape(-1, size // 2, 2, *tensor.shape[1:]).transpose(1, 2).reshape(tensor.shape)
        return tensor
