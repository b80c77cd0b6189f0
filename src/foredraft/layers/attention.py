"""Attention: a layer's heads and their matrices, and the paged cache as one pass sees it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

from foredraft.cache.kv import KVCache
from foredraft.cache.shapes import Pages, SharedPages
from foredraft.core.batch import Batch
from foredraft.layers.loader import Loader
from foredraft.layers.matrices import Matrix
from foredraft.layers.outline import Mask
from foredraft.layers.rotary import Rotary
from foredraft.ops.device import put
from foredraft.ops.protocol import HeadNorms, Ops, Scoring
from foredraft.ops.weight import Split

CAUSAL = Mask()


@dataclass(frozen=True, kw_only=True)
class Heads:
    hidden_size: int
    count: int
    kv_count: int
    size: int
    interleaved: bool = False  # whether the checkpoint's RoPE turns channels 2i and 2i + 1 together

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def kv_width(self) -> int:
        return self.kv_count * self.size

    @property
    def split(self) -> Split:
        return Split(self.count, "attention heads")

    @property
    def kv_split(self) -> Split:
        return Split(self.kv_count, "key-value heads", repeatable=True)

    def projections(self, load: Loader, *, biased: bool = False) -> list[Matrix]:
        """Queries, keys and values, under their usual names."""
        widths = {"q_proj": self.width, "k_proj": self.kv_width, "v_proj": self.kv_width}
        matrices = [load.matrix(name, width, self.hidden_size, biased=biased) for name, width in widths.items()]
        return self.arranged(*matrices)

    def arranged(self, queries: Matrix, keys: Matrix, values: Matrix) -> list[Matrix]:
        """Matrices with other names, or the parts of a fused one, as `Attend` needs them."""
        if self.interleaved:
            queries = queries.picking(self.in_split_halves)
            keys = keys.picking(self.in_split_halves)
        return [queries.by_rows(self.split), keys.by_rows(self.kv_split), values.by_rows(self.kv_split)]

    def output(self, load: Loader, name: str = "o_proj", *, biased: bool = False) -> Matrix:
        return load.matrix(name, self.hidden_size, self.width, biased=biased).by_columns(self.split)

    def norms(
        self, load: Loader, epsilon: float, *, names: tuple[str, str] = ("q_norm", "k_norm"), centred: bool = False
    ) -> HeadNorms:
        query, key = (
            self.in_split_halves(load.norm(name, self.size, epsilon, centred=centred).weight) for name in names
        )
        return HeadNorms(query, key, epsilon)

    def in_split_halves(self, rows: Tensor) -> Tensor:
        """Queries and keys reordered alike give the same scores, and their pairs then lie as the kernels turn them."""
        if not self.interleaved:
            return rows
        return rows.reshape(-1, self.size // 2, 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)


class Attend:
    """One layer's attention, from unrotated rows of [queries; keys; values] to the attended heads."""

    def __init__(
        self,
        load: Loader,
        heads: Heads,
        rotary: Rotary | None,
        mask: Mask = CAUSAL,
        *,
        norms: HeadNorms | None = None,
        scale: float | None = None,
        sinks: Tensor | None = None,
        source: "Attend | None" = None,
    ) -> None:
        """`scale` and `sinks` are as in `Scoring`, with a sink for every head of the model.

        With a `source` it reads that layer's keys and values, and its rows hold only queries.
        """
        self.rotary = rotary
        self.mask = mask
        self.norms = norms
        self.scoring = Scoring(scale, None if sinks is None else load.own_part(sinks, heads.split))
        self.stores = source is None
        own_pages = Pages(load.own_heads(heads.kv_split), heads.size, mask.window)
        outline = load.outline
        self.cache_layer: int = outline.declare(SharedPages(source.cache_layer) if source else own_pages)
        outline.masks.setdefault(mask)
        if rotary:
            outline.rotaries.setdefault(rotary)
        outline.head_size = outline.head_size or heads.size
        outline.interleaved |= heads.interleaved


class Attention(Protocol):
    def __call__(self, layer: Attend, qkv: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class PagedAttention:
    """Planned once for a pass, and run in every layer."""

    cache: KVCache
    rotaries: tuple[Rotary, ...]
    rotations: list[Tensor]  # for each of those
    masks: tuple[Mask, ...]
    slots: list[object]  # for each of those
    views: list[object]

    @classmethod
    def plan(
        cls, ops: Ops, batch: Batch, cache: KVCache, rotations: Mapping[Rotary, Tensor], masks: Collection[Mask]
    ) -> Self:
        cache.expect(batch)
        masks = tuple(dict.fromkeys(masks))
        slots = [ops.plan_slots(cache.slots(batch, mask.window)) for mask in masks]
        views = [
            ops.plan_views(cache.visibility(batch, mask.window, causal=mask.causal, whole_images=mask.whole_images))
            for mask in masks
        ]
        return cls(cache, tuple(rotations), [put(each, ops.device) for each in rotations.values()], masks, slots, views)

    def __call__(self, layer: Attend, qkv: Tensor) -> Tensor:
        cache = self.cache.layers[layer.cache_layer]
        kind = self.masks.index(layer.mask)
        rotation = self.rotations[self.rotaries.index(layer.rotary)] if layer.rotary else None
        if layer.stores:
            cache.store(qkv, rotation, layer.norms, self.slots[kind])
        else:
            cache.rotate(qkv, rotation, layer.norms)
        return cache.attend(qkv, self.views[kind], scoring=layer.scoring, queries_only=not layer.stores)
