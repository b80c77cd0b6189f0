"""The DFlash proposer: one pass drafts for every running request."""

import copy
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from foredraft.cache.kv import KVCache
from foredraft.cache.model import ModelCache
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.core.batch import Batch, Draft, Span, chain_parents
from foredraft.core.errors import CheckpointError
from foredraft.drafters.chains import slot_starts
from foredraft.drafters.dflash.network import DFlashBlocks, DFlashContext, places_in_blocks
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.formats import Z_LAB_TAP_IDS, DrafterConfig, TapIds
from foredraft.drafters.method import FeatureMethod
from foredraft.drafters.protocol import DraftQuery
from foredraft.drafters.trees import Growth, grow
from foredraft.drafters.vocabulary import DraftVocabulary, loading, open_weights
from foredraft.layers.attention import Attention, PagedAttention
from foredraft.layers.loader import Loader, Source
from foredraft.layers.precision import Precision
from foredraft.ops.device import put, put_numbers
from foredraft.sampling.sampler import Sampler
from foredraft.target.decoder import Target

MASK_FILE = "mask_embedding.pt"

BlockLayers = Callable[[Tensor, Attention, Tensor], Tensor]


@dataclass(frozen=True)
class Slots:
    """The drafter's output for each token to be drafted, query by query."""

    hidden: Tensor  # [slots, hidden_size]
    logits: Tensor  # [slots, draft vocabulary]
    starts: list[int]  # [queries + 1]

    def steps(self, growth: Growth) -> Iterator[tuple[list[int], list[int]]]:
        """For each step, the active queries and their slots."""
        for step, active in growth.steps():
            yield active, [self.starts[index] + step for index in active]


class DFlashDrafter:
    """Cache entry t holds the context row made from the target's features at sequence index t.

    A block's keys and values go to the entries after the context. They last for one pass: the next `observe`
    writes the committed rows over them. Rotary positions are sequence indices, whatever the target's were.
    """

    RENAMED: ClassVar[Mapping[str, str]] = {}
    rows_stand_alone = True

    def __init__(self, checkpoint: Checkpoint, spec: DFlashSpec, target: Target, precision: str = "auto") -> None:
        weights, shapes = open_weights(checkpoint, spec, self.RENAMED)
        self.checkpoint = checkpoint
        self.spec = spec
        self.taps = spec.taps
        self.max_depth = spec.trained_tokens
        self._ops = target.ops
        with loading(checkpoint.name, target.ops, weights, shapes, precision) as load:
            self._vocabulary = DraftVocabulary(checkpoint.name, spec, weights, target, load)
            self._context = DFlashContext(spec, load)
            self._load_method(load)
        self.format = load.format
        self.cache_shape = spec.stack.cache_shape(load.format)
        own_mask = read_mask(checkpoint, spec.stack.hidden_size)
        self._own_mask = None if own_mask is None else own_mask.to(target.ops.device)

    def with_layers(self, source: Source) -> Self:
        """A drafter that shares this one's embedding and head, and can use its cache. `source` is in split halves."""
        other = copy.copy(self)
        other.spec = replace(self.spec, stack=replace(self.spec.stack, interleaved=False))
        load = Loader(self._ops, source, Precision(self.format))
        other._context = DFlashContext(other.spec, load)
        other._load_method(load)
        return other

    def observe(self, rows: Batch, features: Tensor | None, cache: ModelCache) -> None:
        assert features is not None, "a DFlash spec has at least one tap"
        rotation = put(self.spec.rotary(rows.indices), self._ops.device)
        windows = [mask.window for mask in self.spec.stack.masks]
        slots = {window: self._ops.plan_slots(cache.kv.slots(rows, window)) for window in dict.fromkeys(windows)}
        cache.replay(self._store, features, rotation, [slots[window] for window in windows], cache.kv)

    def propose(self, queries: Sequence[DraftQuery], cache: ModelCache, sampler: Sampler) -> list[Draft]:
        growth = grow(queries, sampler, branching=True)
        self._draw(self._run_blocks(queries, cache), growth)
        return growth.drafts()

    def release(self, request_id: int) -> None:
        """All of a request's state is in its pages."""

    def _load_method(self, load: Loader) -> None:
        self._blocks: BlockLayers = DFlashBlocks(self.spec, load)

    def _store(self, features: Tensor, rotation: Tensor, slots: list[object], cache: KVCache) -> list[Tensor]:
        for layer, (kv, norms) in enumerate(zip(self._context(features), self._context.head_norms, strict=True)):
            cache.layers[layer].store(kv, rotation, norms, slots[layer])
        return []

    def _layers(self, embeddings: Tensor, attention: Attention, places: Tensor) -> list[Tensor]:
        return [self._blocks(self._ops.multiply_by(embeddings, self.spec.embedding_scale), attention, places)]

    def _draw(self, slots: Slots, growth: Growth) -> None:
        if not any(query.rules.adjusts for query in growth.queries):
            growth.fill(slots.logits, self._vocabulary.token_ids)
            return
        logits, ids = growth.sampler.candidates(slots.logits, self._vocabulary.token_ids)  # all slots in one read
        for _, rows in slots.steps(growth):
            growth.extend(torch.from_numpy(logits[rows]), ids[rows] if ids is not None and ids.ndim == 2 else ids)

    def _run_blocks(self, queries: Sequence[DraftQuery], cache: ModelCache) -> Slots:
        spec = self.spec
        blocks = Batch.of(map(self._block, queries))
        rotations = {spec.rotary: spec.rotary(blocks.indices)}
        attention = PagedAttention.plan(self._ops, blocks, cache.kv, rotations, spec.stack.masks)
        places = put(places_in_blocks(len(span.tokens) for span in blocks.spans), self._ops.device)
        embeddings = self._vocabulary.embedding.rows(blocks.tokens)
        if self._own_mask is not None:
            embeddings = torch.where(places[:, None] > 0, self._own_mask, embeddings)
        (hidden,) = cache.replay(self._layers, embeddings, attention, places)
        ends = blocks.row_starts[1:]
        rows = [row for query, end in zip(queries, ends, strict=True) for row in range(end - query.max_tokens, end)]
        hidden = self._rows(hidden, rows)
        logits = spec.scaled(self._vocabulary.head(hidden))
        return Slots(hidden, logits, slot_starts(queries))

    def _rows(self, values: Tensor, rows: Sequence[int]) -> Tensor:
        """PyTorch's own indexing takes several times as long."""
        return self._ops.take_rows(values, put_numbers(rows, self._ops.device))

    def _block(self, query: DraftQuery) -> Span:
        num_rows = self.spec.block_rows(query.max_tokens)
        tokens = [query.tokens[-1]] + [self.spec.mask_token] * (num_rows - 1)
        return Span(query.request_id, tokens, chain_parents(num_rows), query.anchor_index, query.pages, query.timeline)


def read_mask(checkpoint: Checkpoint, hidden_size: int) -> Tensor | None:
    path = checkpoint.find(MASK_FILE)
    if path is None:
        checkpoint.warn_if_unreachable(MASK_FILE)
        return None
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        raise CheckpointError(f"{path} is damaged, or holds more than tensors; download it again") from error
    embedding = stored.get("embedding") if isinstance(stored, dict) else stored
    if not isinstance(embedding, Tensor) or embedding.numel() != hidden_size:
        raise CheckpointError(f"{path} must hold an embedding of {hidden_size} numbers")
    return embedding.detach().float().reshape(1, -1)


def _recognise(config: DrafterConfig) -> TapIds | None:
    return Z_LAB_TAP_IDS if config.architecture == "DFlashDraftModel" else None


METHOD = FeatureMethod("dflash", _recognise, DFlashSpec.read, DFlashDrafter)
