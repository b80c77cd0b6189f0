"""Attention over the paged cache, planned once for a pass and run in every layer."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from foredraft.batch import Batch
from foredraft.cache.kv import KVCache
from foredraft.layers.shapes import Mask
from foredraft.ops.protocol import HeadNorms, Ops


class Attention(Protocol):
    def __call__(self, layer: int, qkv: Tensor, norms: HeadNorms | None) -> Tensor:
        """From a layer's unrotated [queries; keys; values] rows to its attended heads."""


class PagedAttention:
    def __init__(self, ops: Ops, batch: Batch, cache: KVCache, rotation: Tensor, masks: Sequence[Mask]) -> None:
        views = {mask: ops.plan_views(batch.visibility(causal=mask.causal, window=mask.window)) for mask in set(masks)}
        self._views = [views[mask] for mask in masks]
        self._slots = ops.plan_slots(batch.slots)
        self._layers = cache.layers
        self._rotation = rotation
        self._attended: Tensor | None = None

    def __call__(self, layer: int, qkv: Tensor, norms: HeadNorms | None) -> Tensor:
        cache = self._layers[layer]
        cache.store(qkv, self._rotation, norms, self._slots)
        self._attended = cache.attend(qkv, self._views[layer], self._attended)
        return self._attended
