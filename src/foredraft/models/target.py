"""The decoder whose output is the product's output."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy
import torch
from torch import Tensor

from foredraft.batch import Batch
from foredraft.cache.model import ModelCache
from foredraft.errors import CheckpointError
from foredraft.layers.attention import PagedAttention
from foredraft.layers.stack import Addends, Stack
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.quantised_cache import QuantisedCache
from foredraft.models.spec import HEAD, MTP_PREFIX, TargetSpec
from foredraft.models.vision.tower import VisionTower
from foredraft.models.weights import PRECISIONS, Weights, require_memory
from foredraft.ops.protocol import Ops
from foredraft.ops.quantised import for_tables


@dataclass(frozen=True, slots=True)
class TargetOutput:
    hidden: Tensor  # [rows, hidden_size], after the final norm
    features: Tensor | None  # [rows, taps * hidden_size]


class Target:
    def __init__(self, ops: Ops, checkpoint: Checkpoint, spec: TargetSpec, precision: str = "auto") -> None:
        require_least_memory(spec, precision)
        prefix, embedding = spec.architecture.prefix, spec.embedding_name
        self.weights = weights = Weights(checkpoint, spec.architecture.renamed)
        spec = replace(spec, stack=spec.stack.as_stored(weights, prefix))
        weights.check(spec.tensor_shapes(own_head=not spec.tied or HEAD in weights), unchecked=partial(_is_aside, spec))
        self.vision = VisionTower(checkpoint, spec.vision, weights) if spec.vision else None
        own_head = not spec.tied or (HEAD in weights and not torch.equal(weights.read(HEAD), weights.read(embedding)))
        self.dtype = weights.dtype_for(precision)
        require_memory(spec.name, spec.tensor_shapes(own_head=own_head), self.dtype)

        self.ops = ops
        self.spec = spec
        self.cache_shape = spec.stack.cache_shape(self.dtype)
        cached, table_dtype = QuantisedCache(weights), for_tables(self.dtype)
        self.embedding = ops.linear([cached.read(embedding, table_dtype)], table_dtype)
        self.head = ops.linear([cached.read(HEAD, table_dtype)], table_dtype) if own_head else self.embedding
        self._stack = Stack(ops, spec.stack, partial(cached.read, dtype=self.dtype), prefix, self.dtype)

    def forward(self, batch: Batch, cache: ModelCache, taps: Sequence[int] = ()) -> TargetOutput:
        rotation = self.spec.rotary.on_axes(batch.positions)
        attention = PagedAttention(self.ops, batch, cache.kv, rotation, self.spec.stack.masks)
        embedded, addends = self.embed(batch)
        recurrence = cache.recurrent.begin(batch) if cache.recurrent else None
        hidden, tapped = self._stack(embedded, attention, taps, recurrence, addends)
        return TargetOutput(hidden, torch.cat(tapped, dim=1) if tapped else None)

    def embed(self, batch: Batch, ahead: int = 0) -> tuple[Tensor, Addends | None]:
        """The rows' tokens, with images in their placeholders' place. A row's token lies `ahead` of its index."""
        embedded = self.embedding.rows(batch.tokens)
        found = {
            row: states
            for span, (start, end) in zip(batch.spans, itertools.pairwise(batch.row_starts), strict=True)
            if span.timeline.images
            for row in range(start, end)
            if (states := span.timeline.image_states(batch.indices[row] + ahead)) is not None
        }
        if not found:
            return embedded, None
        rows, stacked = list(found), torch.from_numpy(numpy.stack(list(found.values())))
        embedded[rows] = stacked[:, 0]
        return embedded, Addends(rows, stacked[:, 1:])

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        if not numpy.isfinite(logits.numpy().max()):
            raise CheckpointError(f"{self.spec.name} gives logits that are not finite; its weights are damaged")
        return logits


def require_least_memory(spec: TargetSpec, precision: str) -> None:
    """The least that a model can need is known from its config, which spares a hopeless download."""
    require_memory(spec.name, spec.tensor_shapes(own_head=not spec.tied), PRECISIONS.get(precision, torch.bfloat16))


def _is_aside(spec: TargetSpec, name: str) -> bool:
    """A vision tower and an MTP head check their own tensors. Old checkpoints store rotary frequencies."""
    parts = (*(spec.vision.modules if spec.vision else ()), *([MTP_PREFIX] if spec.architecture.has_mtp else ()))
    return name.startswith(parts) or name.endswith("rotary_emb.inv_freq")
