"""The decoder whose output is the product's output."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from foredraft.batch import Batch
from foredraft.cache.kv import KVCache
from foredraft.errors import CheckpointError
from foredraft.layers.attention import PagedAttention
from foredraft.layers.stack import Stack
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.spec import EMBEDDING, HEAD, TargetSpec
from foredraft.models.weights import PRECISIONS, Weights, require_memory
from foredraft.ops.protocol import Ops


@dataclass(frozen=True, slots=True)
class TargetOutput:
    hidden: Tensor  # [rows, hidden_size], after the final norm
    features: Tensor | None  # [rows, taps * hidden_size]


class Target:
    def __init__(self, ops: Ops, checkpoint: Checkpoint, spec: TargetSpec, precision: str = "auto") -> None:
        # The least that it can need is known from the config, which spares a hopeless download.
        require_memory(spec.name, spec.tensor_shapes(own_head=not spec.tied), PRECISIONS.get(precision, torch.bfloat16))
        weights = Weights(checkpoint)
        weights.check(spec.tensor_shapes(own_head=not spec.tied or HEAD in weights), unchecked=_is_derived)
        own_head = not spec.tied or (HEAD in weights and not torch.equal(weights.read(HEAD), weights.read(EMBEDDING)))
        self.dtype = weights.dtype_for(precision)
        require_memory(spec.name, spec.tensor_shapes(own_head=own_head), self.dtype)

        self.ops = ops
        self.spec = spec
        self.cache_shape = spec.stack.cache_shape(self.dtype)
        self.embedding = ops.linear([weights.read(EMBEDDING)], self.dtype)
        self.head = ops.linear([weights.read(HEAD)], self.dtype) if own_head else self.embedding
        self._stack = Stack(ops, spec.stack, weights.read, "model.", self.dtype)

    def forward(self, batch: Batch, cache: KVCache, taps: Sequence[int] = ()) -> TargetOutput:
        attention = PagedAttention(self.ops, batch, cache, self.spec.rotary(batch.positions), self.spec.stack.masks)
        hidden, tapped = self._stack(self.embedding.rows(batch.tokens), attention, taps)
        return TargetOutput(hidden, torch.cat(tapped, dim=1) if tapped else None)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        if not numpy.isfinite(logits.numpy().max()):
            raise CheckpointError(f"{self.spec.name} gives logits that are not finite; its weights are damaged")
        return logits


def _is_derived(tensor_name: str) -> bool:
    """Old checkpoints store rotary frequencies, which the config determines."""
    return tensor_name.endswith("rotary_emb.inv_freq")
