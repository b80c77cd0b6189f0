"""A drafter's way in from tokens and back out to them: its own tables, or the target's."""

import pickle
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.errors import CheckpointError
from foredraft.layers.stack import Shapes
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.target import Target
from foredraft.models.weights import Weights

TOKEN_OFFSETS = "d2t"
KEPT_TOKENS = "t2d"  # the same map as flags over the target's vocabulary; only trainers read it

_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"
_MASK_FILE = "mask_embedding.pt"


def own_table_shapes(spec: DFlashSpec, weights: Weights, target: Target) -> Shapes:
    rows = {_EMBEDDING: target.spec.vocab_size, _HEAD: spec.draft_vocab_size}
    return {name: (count, spec.stack.hidden_size) for name, count in rows.items() if name in weights}


class DraftVocabulary:
    def __init__(
        self, checkpoint: Checkpoint, spec: DFlashSpec, weights: Weights, target: Target, dtype: torch.dtype
    ) -> None:
        ops = target.ops
        self._embedding = ops.linear([weights.read(_EMBEDDING)], dtype) if _EMBEDDING in weights else target.embedding
        mask_file = checkpoint.find(_MASK_FILE)
        checkpoint.warn_if_unreachable(_MASK_FILE)
        self._mask = _read_mask(mask_file, spec) if mask_file else self._embedding.rows([spec.mask_token])
        self.target_ids = _target_ids(checkpoint.name, spec, weights, target.spec.vocab_size)
        if _HEAD in weights:
            self.head = ops.linear([weights.read(_HEAD)], dtype)
        elif TOKEN_OFFSETS in weights:
            self.head = ops.linear([target.head.rows(self.target_ids)], dtype)
        else:
            self.head = target.head

    def embed_blocks(self, anchors: Sequence[int], row_starts: Sequence[int]) -> Tensor:
        """Each block is its anchor, then masks."""
        embeddings = self._mask.repeat(row_starts[-1], 1)
        embeddings[list(row_starts[:-1])] = self._embedding.rows(anchors)
        return embeddings


def _target_ids(name: str, spec: DFlashSpec, weights: Weights, vocab_size: int) -> Sequence[int]:
    if TOKEN_OFFSETS not in weights:
        if spec.draft_vocab_size < vocab_size:
            raise CheckpointError(f"{name} lacks the tensor {TOKEN_OFFSETS}, which its draft_vocab_size calls for")
        return range(vocab_size)
    offsets = weights.read(TOKEN_OFFSETS)
    if offsets.shape != (spec.draft_vocab_size,) or offsets.dtype not in (torch.int64, torch.int32):
        raise CheckpointError(f"{TOKEN_OFFSETS} of {name} must hold {spec.draft_vocab_size} integers")
    ids = offsets + torch.arange(len(offsets))
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise CheckpointError(f"{TOKEN_OFFSETS} of {name} leads outside the vocabulary; it must hold offsets, not ids")
    return ids.tolist()


def _read_mask(path: Path, spec: DFlashSpec) -> Tensor:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        raise CheckpointError(f"{path} is damaged, or holds more than tensors; download it again") from error
    embedding = stored.get("embedding") if isinstance(stored, dict) else stored
    if not isinstance(embedding, Tensor) or embedding.numel() != spec.stack.hidden_size:
        raise CheckpointError(f"{path} must hold an embedding of {spec.stack.hidden_size} numbers")
    return embedding.detach().float().reshape(1, -1)
