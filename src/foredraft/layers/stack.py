"""A stack of pre-norm transformer layers: grouped-query attention, then a SwiGLU MLP."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.cache.kv import CacheShape
from foredraft.layers.attention import Attention, Mask
from foredraft.ops.protocol import HeadNorms, Linear, Norm, Ops

TensorSource = Callable[[str], Tensor]
"""A checkpoint's tensor, or a trainer's parameter, by name. Vectors come as float32."""

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class StackShape:
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    masks: tuple[Mask, ...]  # [layers]
    head_norms: bool = False
    interleaved: bool = False  # whether the checkpoint's RoPE turns channels 2i and 2i + 1 together
    biased: Collection[str] = ()  # the projections that have a bias

    @property
    def num_layers(self) -> int:
        return len(self.masks)

    def cache_shape(self, dtype: torch.dtype) -> CacheShape:
        windows = [mask.window or 0 for mask in self.masks]
        return CacheShape(self.num_layers, self.kv_heads, self.head_size, dtype, max(windows) if all(windows) else None)

    def tensor_shapes(self, prefix: str) -> Shapes:
        hidden, queries, keys = self.hidden_size, self.heads * self.head_size, self.kv_heads * self.head_size
        layer: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        for projection, shape in {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (self.mlp_size, hidden),
            "mlp.up_proj": (self.mlp_size, hidden),
            "mlp.down_proj": (hidden, self.mlp_size),
        }.items():
            layer[f"{projection}.weight"] = shape
            if projection in self.biased:
                layer[f"{projection}.bias"] = shape[:1]
        if self.head_norms:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_size,)
        shapes = {f"{prefix}layers.{i}.{name}": shape for i in range(self.num_layers) for name, shape in layer.items()}
        return shapes | {f"{prefix}norm.weight": (hidden,)}


QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ATTENTION = (*QKV, "self_attn.o_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


@dataclass(frozen=True)
class LayerLoader:
    """Turns one layer's tensors into a backend's operands."""

    ops: Ops
    shape: StackShape
    tensors: TensorSource
    prefix: str
    dtype: torch.dtype

    def linear(self, projections: Sequence[str], *, norm: str | None = None, gated: bool = False) -> Linear:
        biased = projections[0] in self.shape.biased
        return self.ops.linear(
            [self.tensor(f"{name}.weight") for name in projections],
            self.dtype,
            biases=[self.tensor(f"{name}.bias") for name in projections] if biased else None,
            norm=self.norm(norm) if norm else None,
            gated=gated,
        )

    def norm(self, name: str) -> Norm:
        return Norm(self.tensor(f"{name}.weight"), self.shape.epsilon)

    def head_norms(self) -> HeadNorms | None:
        if not self.shape.head_norms:
            return None
        query, key = self.tensor("self_attn.q_norm.weight"), self.tensor("self_attn.k_norm.weight")
        return HeadNorms(query, key, self.shape.epsilon)

    def tensor(self, name: str) -> Tensor:
        tensor = self.tensors(self.prefix + name)
        if self.shape.interleaved and name.startswith(("self_attn.q_", "self_attn.k_")):
            # Queries and keys reordered alike give the same scores, and their pairs then lie in split halves.
            return (
                tensor.reshape(-1, self.shape.head_size // 2, 2, *tensor.shape[1:])
                .transpose(1, 2)
                .reshape(tensor.shape)
            )
        return tensor


class Layer:
    def __init__(self, loader: LayerLoader) -> None:
        self.qkv = loader.linear(QKV, norm="input_layernorm")
        self.head_norms = loader.head_norms()
        self.output = loader.linear(["self_attn.o_proj"])
        self.gate_up = loader.linear(["mlp.gate_proj", "mlp.up_proj"], norm="post_attention_layernorm", gated=True)
        self.down = loader.linear(["mlp.down_proj"])


class Stack:
    def __init__(self, ops: Ops, shape: StackShape, tensors: TensorSource, prefix: str, dtype: torch.dtype) -> None:
        self._ops = ops
        self.layers = [
            Layer(LayerLoader(ops, shape, tensors, f"{prefix}layers.{i}.", dtype)) for i in range(shape.num_layers)
        ]
        self._norm = Norm(tensors(f"{prefix}norm.weight"), shape.epsilon)

    def __call__(self, hidden: Tensor, attention: Attention, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """The normed output, and the tapped states. `hidden` may be overwritten.

        Tap j is the residual stream that enters layer j. The tap past the last layer is the normed output.
        """
        tapped = {}
        qkv = activated = None  # buffers that the first layer makes and the others reuse
        for index, layer in enumerate(self.layers):
            if index in taps:
                tapped[index] = hidden.clone()
            qkv = layer.qkv(hidden, qkv)
            hidden = layer.output.add_to(hidden, attention(index, qkv, layer.head_norms))
            activated = layer.gate_up(hidden, activated)
            hidden = layer.down.add_to(hidden, activated)
        normed = tapped[len(self.layers)] = self._ops.norm(hidden, self._norm)
        return normed, [tapped[tap] for tap in taps]
