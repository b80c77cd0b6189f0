"""The DFlash proposer: one pass drafts for every running request."""

from collections.abc import Sequence

from torch import Tensor

from foredraft.batch import Batch, Draft, Span, chain_parents
from foredraft.cache.kv import KVCache
from foredraft.drafters.dflash.network import DFlashNetwork
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.dflash.vocabulary import KEPT_TOKENS, TOKEN_OFFSETS, DraftVocabulary, own_table_shapes
from foredraft.drafters.protocol import DraftQuery
from foredraft.layers.attention import PagedAttention
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.target import Target
from foredraft.models.weights import Weights, require_memory


class DFlashDrafter:
    """Cache entry t holds the context row made from the target's features at sequence index t.

    A block's keys and values go to the entries after the context. They last for one pass: the next `observe`
    writes the committed rows over them. Rotary positions are sequence indices, whatever the target's were.
    """

    def __init__(self, checkpoint: Checkpoint, spec: DFlashSpec, target: Target, precision: str = "auto") -> None:
        weights = Weights(checkpoint)
        shapes = spec.tensor_shapes() | own_table_shapes(spec, weights, target)
        weights.check(shapes, unchecked=lambda name: name in (TOKEN_OFFSETS, KEPT_TOKENS))
        dtype = weights.dtype_for(precision)
        require_memory(checkpoint.name, shapes, dtype)
        self.spec = spec
        self.taps = spec.taps
        self.cache_shape = spec.stack.cache_shape(dtype)
        self._ops = target.ops
        self._vocabulary = DraftVocabulary(checkpoint, spec, weights, target, dtype)
        self._network = DFlashNetwork(target.ops, spec, weights.read, dtype)

    def observe(self, rows: Batch, features: Tensor | None, cache: KVCache) -> None:
        assert features is not None, "a DFlash spec has at least one tap"
        slots, rotation = self._ops.plan_slots(rows.slots), self.spec.rotary(rows.indices)
        for layer, kv, norms in zip(
            cache.layers, self._network.context(features), self._network.head_norms, strict=True
        ):
            layer.store(kv, rotation, norms, slots)

    def propose(self, queries: Sequence[DraftQuery], cache: KVCache) -> list[Draft]:
        choices = iter(self._ops.argmax(self.logits(queries, cache)))
        target_ids = self._vocabulary.target_ids
        return [Draft.chain([target_ids[next(choices)] for _ in range(query.max_tokens)]) for query in queries]

    def logits(self, queries: Sequence[DraftQuery], cache: KVCache) -> Tensor:
        """[drafted tokens of all queries, draft vocabulary]."""
        blocks = Batch.of(map(self._block, queries))
        attention = PagedAttention(self._ops, blocks, cache, self.spec.rotary(blocks.indices), self.spec.stack.masks)
        embeddings = self._vocabulary.embed_blocks([query.tokens[-1] for query in queries], blocks.row_starts)
        hidden = self._network.block(embeddings, attention)
        ends = blocks.row_starts[1:]
        rows = [row for query, end in zip(queries, ends, strict=True) for row in range(end - query.max_tokens, end)]
        return self._network.finish_logits(self._vocabulary.head(hidden[rows]))

    def release(self, request_id: int) -> None:
        """All of a request's state is in its pages."""

    def _block(self, query: DraftQuery) -> Span:
        num_rows, anchor_index = self.spec.block_rows(query.max_tokens), len(query.tokens) - 1
        tokens = [query.tokens[-1]] + [self.spec.mask_token] * (num_rows - 1)
        return Span(query.request_id, tokens, chain_parents(num_rows), anchor_index, anchor_index, query.pages)
