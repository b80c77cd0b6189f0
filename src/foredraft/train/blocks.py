"""Attention for many blocks of one sample at once, each seeing what it would see when served."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.ops.protocol import HeadNorms
from foredraft.ops.reference import rotate_heads
from foredraft.train.examples import Example


class BlockAttention:
    """A block sees the context strictly before its anchor, and itself causally.

    The context row at the anchor is unknown when drafting, and would give the first label away.
    """

    def __init__(self, spec: DFlashSpec, examples: Sequence[Example], context: Sequence[Tensor]) -> None:
        """`context` has each layer's [keys; values] for the examples' context rows, end to end."""
        self._examples = examples
        self._context = context
        self._heads = spec.stack.kv_heads
        self._context_lengths = [example.context_length for example in examples]
        indices = [
            example.anchors[:, None] + torch.arange(spec.block_rows(example.draft_tokens)) for example in examples
        ]
        self.row_counts = [block_indices.numel() for block_indices in indices]
        self._rotation = spec.rotary([i for block_indices in indices for i in block_indices.flatten().tolist()])
        self._context_rotation = spec.rotary([i for length in self._context_lengths for i in range(length)])

    def __call__(self, layer: int, qkv: Tensor, norms: HeadNorms | None) -> Tensor:
        block = rotate_heads(qkv, self._rotation, norms, self._heads, self._rotation.shape[1])
        context = rotate_heads(
            self._context[layer], self._context_rotation, norms, self._heads, self._rotation.shape[1]
        )[1:]
        parts = [part.split(self.row_counts) for part in block] + [
            part.split(self._context_lengths) for part in context
        ]
        return torch.cat(list(map(_attend, [example.anchors for example in self._examples], *parts)))


def _attend(
    anchors: Tensor, queries: Tensor, keys: Tensor, values: Tensor, context_keys: Tensor, context_values: Tensor
) -> Tensor:
    """All but `anchors` are [rows, heads, head_size]. Below: b block, r and s rows in it, c context row."""
    queries, keys, values = (part.unflatten(0, (len(anchors), -1)) for part in (queries, keys, values))
    queries = queries * queries.shape[-1] ** -0.5
    num_context, num_rows = len(context_keys), queries.shape[1]
    unseen = torch.where(torch.arange(num_context) < anchors[:, None, None], 0.0, -torch.inf)
    later = torch.full((num_rows, num_rows), -torch.inf).triu(1)
    context_scores = torch.einsum("brhd,chd->hbrc", queries, context_keys) + unseen
    own_scores = torch.einsum("brhd,bshd->hbrs", queries, keys) + later
    context_weights, own_weights = (
        torch.cat([context_scores, own_scores], -1).softmax(-1).split([num_context, num_rows], -1)
    )
    attended = torch.einsum("hbrc,chd->brhd", context_weights, context_values)
    return (attended + torch.einsum("hbrs,bshd->brhd", own_weights, values)).flatten(2).flatten(0, 1)
