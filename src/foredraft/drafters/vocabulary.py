"""A drafter's checked weights, and its way in from tokens and back out: its own tables, or the target's."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.entries import Resized
from foredraft.checkpoints.packed_cache import PackedCache
from foredraft.checkpoints.weights import Weights, require_memory
from foredraft.core.errors import DrafterMismatchError, TensorError
from foredraft.drafters.spec import FeatureSpec
from foredraft.layers.loader import Loader
from foredraft.layers.outline import Shapes
from foredraft.ops.formats import Format
from foredraft.ops.protocol import Ids, Linear, Ops
from foredraft.ops.weight import Weight
from foredraft.target.decoder import Target
from foredraft.target.spec import HEAD

TOKEN_OFFSETS = "d2t"

EMBEDDING = "embed_tokens.weight"
_ROWS_AT_ONCE = 1024
_SAMPLED_ROWS = 16
# Trainers' own tensors, and DSpark's estimate of acceptance, which the planner's own counts replace.
_UNUSED = ("t2d", "verifier_lm_head.", "verifier_norm.", "confidence_head.proj.")


def open_weights(
    checkpoint: Checkpoint, spec: FeatureSpec, renamed: Mapping[str, str] | None = None
) -> tuple[Weights, Shapes]:
    """With the shapes of the tensors that are used."""
    weights = Weights(checkpoint, renamed)
    rows = {EMBEDDING: spec.vocab_size, HEAD: spec.draft_vocab_size}
    shapes = spec.tensor_shapes() | {name: (n, spec.stack.hidden_size) for name, n in rows.items() if name in weights}
    if spec.stored_vocab_size != spec.vocab_size:
        _fit_tables(weights, shapes, spec)
    weights.check(shapes, unchecked=lambda name: name == TOKEN_OFFSETS or name.startswith(_UNUSED))
    return weights, shapes


def _fit_tables(weights: Weights, shapes: Shapes, spec: FeatureSpec) -> None:
    for name in filter(weights.__contains__, shapes):
        entry, row = weights.entry(name), shapes[name][1:]
        if row and (shapes[name], entry.shape) == ((spec.vocab_size, *row), (spec.stored_vocab_size, *row)):
            weights.put(name, Resized.of(entry, spec.vocab_size))
    if (
        TOKEN_OFFSETS in weights
        and spec.draft_vocab_size == spec.vocab_size
        and not weights.tensor(TOKEN_OFFSETS).any()
    ):
        weights.discard([TOKEN_OFFSETS])


@contextmanager
def loading(name: str, ops: Ops, weights: Weights, shapes: Shapes, precision: str) -> Iterator[Loader]:
    """All of a drafter's matrices are to be taken within the block."""
    chosen = weights.precision(precision, ops.formats)
    formats = weights.formats(shapes, chosen)
    require_memory(name, shapes, formats, ops.device)
    cache = PackedCache(ops, weights, shapes, formats, recipe=str(chosen.format))
    with cache.packing() as packing:
        if not cache.kept_as:
            weights.check_finite(shapes)
        yield Loader(ops, weights, chosen, packing=packing)


class DraftVocabulary:
    def __init__(self, name: str, spec: FeatureSpec, weights: Weights, target: Target, load: Loader) -> None:
        if spec.stack.hidden_size != target.spec.hidden_size and not (EMBEDDING in weights and HEAD in weights):
            raise DrafterMismatchError(f"{name} is not as wide as its target, so it needs {EMBEDDING} and {HEAD}")
        hidden_size = spec.stack.hidden_size
        self.embedding = (
            load.table(EMBEDDING, spec.vocab_size, hidden_size) if EMBEDDING in weights else target.embedding
        )
        self.token_ids = draft_token_ids(name, spec, weights)  # of the head's rows; None for the whole vocabulary
        if HEAD in weights:
            self.head = load.linear(load.matrix(HEAD.removesuffix(".weight"), spec.draft_vocab_size, hidden_size))
        elif self.token_ids is not None or shrinks_head(target, load.format):
            ids = np.arange(spec.vocab_size) if self.token_ids is None else self.token_ids
            self.head = copy_of_head(target, ids, load.format)
        else:
            self.head = target.head


def shrinks_head(target: Target, format: Format) -> bool:
    if target.weights.stored_format(target.spec.embedding_name).in_blocks and format.in_blocks:
        return False  # the format is then the file's, and nobody asked for it
    can_become = format.is_roundable or not format.is_quantised
    return can_become and format.bytes_per_weight < target.formats[HEAD].bytes_per_weight


def copy_of_head(target: Target, ids: Ids, format: Format) -> Linear:
    """The drafter's own, so that it can be smaller than the target's without changing the output."""

    def copied() -> Weight:
        chunks = np.array_split(ids, -(-len(ids) // _ROWS_AT_ONCE))
        return Weight.joined([Weight.of(target.head.rows(chunk.tolist()).cpu()).to(format) for chunk in chunks])

    name = HEAD if HEAD in target.weights else target.spec.embedding_name
    sample = target.head.rows(ids[:: -(-len(ids) // _SAMPLED_ROWS)].tolist())  # shows the head's precision and adapter
    recipe = hashlib.sha256(ids.tobytes() + sample.cpu().numpy().tobytes()).hexdigest()
    shapes: Shapes = {name: (len(ids), target.spec.hidden_size)}
    with PackedCache(target.ops, target.weights, shapes, {name: format}, recipe=recipe).packing() as packing:
        return packing.matrix(target.ops, name, copied)


def draft_token_ids(name: str, spec: FeatureSpec, weights: Weights) -> Ids | None:
    if TOKEN_OFFSETS not in weights:
        if spec.draft_vocab_size < spec.vocab_size:
            raise TensorError(f"{name} lacks the tensor {TOKEN_OFFSETS}, which its draft_vocab_size calls for")
        return None
    offsets = weights.tensor(TOKEN_OFFSETS)
    if offsets.shape != (spec.draft_vocab_size,) or offsets.dtype not in (torch.int64, torch.int32):
        raise TensorError(f"{TOKEN_OFFSETS} of {name} must hold {spec.draft_vocab_size} integers")
    ids: Ids = (offsets + torch.arange(len(offsets))).numpy()
    if ids.min() < 0 or ids.max() >= spec.vocab_size or len(np.unique(ids)) < len(ids):
        raise TensorError(f"{TOKEN_OFFSETS} of {name} must lead to distinct tokens; it holds offsets, not ids")
    return ids
