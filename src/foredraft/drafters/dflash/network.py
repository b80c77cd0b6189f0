"""The DFlash layers, for serving and for training. Where the keys and values live is the caller's business."""

from collections.abc import Iterable

from torch import Tensor

from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.layers.attention import Attention
from foredraft.layers.loader import Loader
from foredraft.layers.stack import Context
from foredraft.ops.device import HOST, put_numbers


class DFlashContext:
    """From the target's features to each layer's keys and values."""

    def __init__(self, spec: DFlashSpec, load: Loader) -> None:
        shape = spec.stack
        layers = [load.at(f"layers.{index}") for index in range(shape.num_layers)]
        self._ops = load.ops
        self._fuse = load.linear(load.matrix("fc", shape.hidden_size, spec.feature_size))
        self._norm = shape.norm(load, "hidden_norm")
        # The block's own projections, without its input norm.
        self._projections = [layer.linear(*shape.projections(layer)[1:]) for layer in layers]
        self.head_norms = [shape.norms_of_heads(layer) for layer in layers]

    def __call__(self, features: Tensor) -> list[Tensor]:
        """Each layer's [keys; values], before head norm and rotation."""
        fused = self._ops.norm(self._fuse(features), self._norm)
        return [project(fused) for project in self._projections]


class DFlashBlocks:
    """From rows of anchors and masks to their normed output."""

    def __init__(self, spec: DFlashSpec, load: Loader) -> None:
        self._ops = load.ops
        self._stack = spec.stack.build(load, spec.rotary)

    def __call__(self, embeddings: Tensor, attention: Attention, places: Tensor) -> Tensor:
        """Only layers that mix neighbouring rows need to know their places."""
        return self._stack(embeddings, Context(self._ops, attention))[0]


def places_in_blocks(sizes: Iterable[int]) -> Tensor:
    return put_numbers([place for size in sizes for place in range(size)], HOST)
