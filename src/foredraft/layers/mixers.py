"""A layer's first half, where tokens meet: attention, or Gated DeltaNet."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.cache.recurrent import RecurrentPass
from foredraft.layers.attention import Attention
from foredraft.layers.loader import QUERY_GATE, LayerLoader
from foredraft.layers.mlp import Buffers
from foredraft.layers.shapes import ATTENTION, DELTA_INPUTS, QKV
from foredraft.ops.protocol import DeltaShape, DeltaWeights, Norm

_NORM = "input_layernorm"


@dataclass(frozen=True, slots=True)
class Context:
    """A pass's way to the earlier tokens."""

    attention: Attention
    recurrence: RecurrentPass | None
    buffers: Buffers


class SelfAttention:
    def __init__(self, loader: LayerLoader, cache_layer: int) -> None:
        self._ops = loader.ops
        self._cache_layer = cache_layer
        self.qkv = loader.linear(QKV, norm=_NORM)
        self.head_norms = loader.head_norms()
        self._gate = loader.linear([QUERY_GATE], norm=_NORM) if loader.shape.gated_attention else None
        self._output = loader.linear(ATTENTION[3:])

    def __call__(self, hidden: Tensor, residual: Tensor, context: Context) -> Tensor:
        buffers = context.buffers
        qkv = buffers["qkv"] = self.qkv(hidden, buffers["qkv"])
        attended = context.attention(self._cache_layer, qkv, self.head_norms)
        if self._gate:
            gates = buffers["gates"] = self._gate(hidden, buffers["gates"])
            attended = self._ops.gate(attended, gates)
        return self._output.add_to(residual, attended)


class GatedDelta:
    def __init__(self, loader: LayerLoader, shape: DeltaShape, cache_layer: int) -> None:
        self._cache_layer = cache_layer
        self._project = loader.linear(DELTA_INPUTS, norm=_NORM)
        self._output = loader.linear(["linear_attn.out_proj"])
        convolution = loader.numbers("linear_attn.conv1d.weight")[:, 0].T
        weights = DeltaWeights(
            shape=shape,
            convolution=convolution.clone(memory_format=torch.contiguous_format),
            decay_rates=loader.numbers("linear_attn.A_log").exp(),
            decay_bias=loader.numbers("linear_attn.dt_bias"),
            norm=Norm(loader.numbers("linear_attn.norm.weight"), loader.shape.epsilon),  # never 1 + weight
        )
        self._rule = loader.ops.delta_rule(weights)

    def __call__(self, hidden: Tensor, residual: Tensor, context: Context) -> Tensor:
        assert context.recurrence is not None, "a hybrid's cache has recurrent states"
        projected = context.buffers["projected"] = self._project(hidden, context.buffers["projected"])
        return self._output.add_to(residual, context.recurrence(self._cache_layer, self._rule, projected))
