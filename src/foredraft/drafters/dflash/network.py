"""The DFlash layers, for serving and for training. Where the keys and values live is the caller's business."""

from collections.abc import Iterable

import torch
from torch import Tensor

from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.layers.attention import Attention
from foredraft.layers.loader import LayerLoader, TensorSource
from foredraft.layers.shapes import QKV
from foredraft.layers.stack import Stack
from foredraft.ops.protocol import Ops


class DFlashContext:
    """From the target's features to each layer's keys and values."""

    def __init__(self, ops: Ops, spec: DFlashSpec, tensors: TensorSource, dtype: torch.dtype) -> None:
        self._ops = ops
        self._fuse = ops.linear([tensors("fc.weight")], dtype)
        self._norm = LayerLoader(ops, spec.stack, tensors, "", dtype).norm("hidden_norm")
        loaders = [LayerLoader(ops, spec.stack, tensors, f"layers.{i}.", dtype) for i in range(spec.stack.num_layers)]
        self._projections = [loader.linear(QKV[1:]) for loader in loaders]  # the block's, without its input norm
        self.head_norms = [loader.head_norms() for loader in loaders]

    def __call__(self, features: Tensor) -> list[Tensor]:
        """Each layer's [keys; values], before head norm and rotation."""
        fused = self._ops.norm(self._fuse(features), self._norm)
        return [project(fused) for project in self._projections]


class DFlashBlocks:
    """From rows of anchors and masks to their normed output."""

    def __init__(self, ops: Ops, spec: DFlashSpec, tensors: TensorSource, dtype: torch.dtype) -> None:
        self._stack = Stack(ops, spec.stack, tensors, "", dtype)

    def __call__(self, embeddings: Tensor, attention: Attention, places: Tensor) -> Tensor:
        """Only layers that mix neighbouring rows need to know their places."""
        return self._stack(embeddings, attention)[0]


def places_in_blocks(sizes: Iterable[int]) -> Tensor:
    return torch.tensor([place for size in sizes for place in range(size)])
