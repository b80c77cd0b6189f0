"""A layer's second half: a SwiGLU MLP, or a mixture of them."""

from collections import defaultdict

from torch import Tensor

from foredraft.layers.loader import LayerLoader
from foredraft.layers.shapes import MLP, STACKED_EXPERTS, ExpertShape, mlp_names
from foredraft.ops.protocol import ExpertSource

Buffers = defaultdict[str, Tensor | None]
"""A pass's outputs by role. The first layer makes them, and the others reuse them."""

_NORM = "post_attention_layernorm"


class Mlp:
    def __init__(self, loader: LayerLoader) -> None:
        self._gate_up = loader.linear(MLP[:2], norm=_NORM, gated=True)
        self._down = loader.linear(MLP[2:])

    def __call__(self, hidden: Tensor, residual: Tensor, buffers: Buffers) -> Tensor:
        activated = buffers["activated"] = self._gate_up(hidden, buffers["activated"])
        return self._down.add_to(residual, activated)


class Mixture:
    def __init__(self, loader: LayerLoader, shape: ExpertShape) -> None:
        self._ops = loader.ops
        self._norm = loader.norm(_NORM)
        self._router = loader.linear(["mlp.gate"])
        self._experts = loader.ops.experts(_expert_source(loader, shape), shape.routing, loader.dtype)
        self._shared = _SharedExpert(loader) if shape.shared_size else None

    def __call__(self, hidden: Tensor, residual: Tensor, buffers: Buffers) -> Tensor:
        normed = self._ops.norm(hidden, self._norm)
        scores = buffers["scores"] = self._router(normed, buffers["scores"])
        hidden = self._experts.add_to(residual, normed, scores)
        return self._shared.add_to(hidden, normed, buffers) if self._shared else hidden


class _SharedExpert:
    def __init__(self, loader: LayerLoader) -> None:
        names = mlp_names("mlp.shared_expert")
        self._ops = loader.ops
        self._gate_up, self._down = loader.linear(names[:2], gated=True), loader.linear(names[2:])
        self._share = loader.linear(["mlp.shared_expert_gate"])

    def add_to(self, hidden: Tensor, normed: Tensor, buffers: Buffers) -> Tensor:
        activated = buffers["shared"] = self._gate_up(normed, buffers["shared"])
        share = buffers["share"] = self._share(normed, buffers["share"])
        return self._down.add_to(hidden, self._ops.gate(activated, share))  # a row's factor passes through `down`


def _expert_source(loader: LayerLoader, shape: ExpertShape) -> ExpertSource:
    if shape.stacked:
        gate_up, down = map(loader.tensor, STACKED_EXPERTS)
        return lambda expert: [*gate_up[expert].chunk(2), down[expert]]
    return lambda expert: [loader.tensor(f"{name}.weight") for name in mlp_names(f"mlp.experts.{expert}")]
