"""Attention for many blocks of one sample at once, each seeing what it would see when served."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.adapt.descent.arithmetic import TrainingOps
from foredraft.adapt.descent.examples import Example
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.layers.attention import Attend
from foredraft.layers.outline import Mask
from foredraft.ops.protocol import Norm

_ROWS_PER_CALL = 224  # every row of a call is scored against every other, so more would waste more
_ROW_MULTIPLE, _KEY_MULTIPLE = 32, 64  # few sizes, since each new one costs PyTorch a new kernel


class BlockAttention:
    """A block sees the context strictly before its anchor, and itself.

    The context row at the anchor is unknown when drafting, and would give the first label away.
    """

    def __init__(self, ops: TrainingOps, spec: DFlashSpec, examples: Sequence[Example], context: Sequence[Tensor]):
        """`context` has each layer's [keys; values] for the examples' context rows, end to end, and then padding."""
        self._ops = ops
        self._shape = spec.stack
        self._context = context
        self._context_lengths = [len(example.context) for example in examples]
        indices = [e.anchors[:, None] + torch.arange(spec.block_rows(e.draft_tokens)) for e in examples]
        self._parts = [
            (number, part)
            for number, each in enumerate(indices)
            for part in each.chunk(-(-each.numel() // _ROWS_PER_CALL))
        ]
        self._masks = {
            mask: [
                _bias(mask, part, examples[number].context).to(ops.device, ops.dtype) for number, part in self._parts
            ]
            for mask in set(spec.stack.masks)
        }
        context_indices = [index for example in examples for index in example.context]
        self._rotation, self._context_rotation = (
            spec.rotary(each).to(ops.device, ops.dtype)[:, None]
            for each in (torch.cat([each.flatten() for each in indices]).tolist(), context_indices)
        )

    def __call__(self, layer: Attend, qkv: Tensor) -> Tensor:
        norms = layer.norms
        assert norms is not None, "the layers are Qwen3's"
        assert norms.key is not None
        shape = self._shape
        sizes = [part.numel() for _, part in self._parts]
        queries, keys, values = qkv.unflatten(1, (-1, shape.head_size)).split([shape.heads, *[shape.kv_heads] * 2], 1)
        context = self._context[layer.cache_layer][: len(self._context_rotation)]
        context_keys, context_values = context.unflatten(1, (2, shape.kv_heads, -1)).unbind(1)
        queries = self._placed(queries, Norm(norms.query, norms.epsilon), self._rotation).split(sizes)
        keys = self._placed(keys, Norm(norms.key, norms.epsilon), self._rotation).split(sizes)
        context_keys = self._placed(context_keys, Norm(norms.key, norms.epsilon), self._context_rotation)
        contexts = context_keys.split(self._context_lengths), context_values.split(self._context_lengths)
        attended = []
        for (number, _), bias, query, *own in zip(
            self._parts, self._masks[layer.mask], queries, keys, values.split(sizes), strict=True
        ):
            seen_keys, seen_values = (
                _by_head([earlier[number], rows], bias.shape[1]) for earlier, rows in zip(contexts, own, strict=True)
            )
            heads = _attend(_by_head([query], len(bias)), seen_keys, seen_values, bias)
            attended.append(heads[:, : len(query)].transpose(0, 1))
        return torch.cat(attended).flatten(1)

    def _placed(self, heads: Tensor, norm: Norm, rotation: Tensor) -> Tensor:
        placed: Tensor = _Rotate.apply(self._ops.norm(heads.contiguous(), norm), rotation)  # type: ignore[no-untyped-call]
        return placed


def _by_head(parts: list[Tensor], length: int) -> Tensor:
    """From [rows, heads, size] to [heads, length, size], padded with zeros."""
    padding = parts[0].new_zeros(length - sum(map(len, parts)), *parts[0].shape[1:])
    return torch.cat([part.transpose(0, 1) for part in (*parts, padding)], dim=1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """On a CPU this is twice as fast as PyTorch's fused attention."""
    if (group := len(queries) // len(keys)) > 1:
        keys = keys.repeat_interleave(group, 0)
        values = values.repeat_interleave(group, 0)
    return torch.baddbmm(bias, queries, keys.mT, alpha=queries.shape[-1] ** -0.5).softmax(-1) @ values


class _Rotate(torch.autograd.Function):
    """A rotation's gradient is the rotation back."""

    @staticmethod
    def forward(context: Any, heads: Tensor, rotation: Tensor) -> Tensor:
        context.rotation = rotation
        return _rotated(heads, rotation, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _rotated(gradient, context.rotation, -1), None


def _rotated(heads: Tensor, rotation: Tensor, direction: int) -> Tensor:
    cosine, sine = rotation.chunk(2, dim=-1)
    half = rotation.shape[-1] // 2
    x, y, rest = heads.tensor_split([half, 2 * half], dim=-1)
    turned = torch.addcmul(x * cosine, y, sine, value=-direction), torch.addcmul(y * cosine, x, sine, value=direction)
    return torch.cat([*turned, rest], dim=-1)


def _bias(mask: Mask, indices: Tensor, context: range) -> Tensor:
    """Minus infinity where a row cannot see: padded [rows, context rows + rows].

    It is for blocks whose rows stand at `indices` [blocks, rows in a block].
    """
    num_blocks, size = indices.shape
    own = indices.flatten()
    earlier = torch.arange(context.start, context.stop)
    blocks = torch.arange(num_blocks).repeat_interleave(size)
    visible = torch.cat([earlier < indices[blocks, :1], blocks == blocks[:, None]], dim=1)
    distances = own[:, None] - torch.cat([earlier, own])
    if mask.causal:
        visible &= distances >= 0
    if mask.window:
        visible &= distances.abs() < mask.window
    bias = functional.pad(torch.where(visible, 0, -torch.inf), (0, -visible.shape[1] % _KEY_MULTIPLE), value=-torch.inf)
    return functional.pad(bias, (0, 0, 0, -len(bias) % _ROW_MULTIPLE))
