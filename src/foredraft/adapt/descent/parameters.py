"""What is learned, and how it becomes a checkpoint's tensors."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from foredraft.adapt.descent.arithmetic import TrainingOps
from foredraft.adapt.fitting import FUSION
from foredraft.adapt.pieces import Pieces, finished
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.dflash2 import PREDECESSORS, SUCCESSORS
from foredraft.drafters.dspark import MARKOV_IN, MARKOV_OUT
from foredraft.drafters.vocabulary import EMBEDDING
from foredraft.ops.formats import Format
from foredraft.ops.protocol import Linear
from foredraft.target.decoder import Target
from foredraft.target.spec import HEAD

INPUT_TABLES, OUTPUT_TABLES = (MARKOV_IN, PREDECESSORS), (MARKOV_OUT, SUCCESSORS)
OWN_TABLES = (EMBEDDING, HEAD)
MASK = "mask_embedding"

_TABLES = (*INPUT_TABLES, *OUTPUT_TABLES)
_TOKENS_AT_ONCE = 4096
_ROWS_IN_A_PIECE = 2048


@dataclass(frozen=True)
class Start:
    """All that stays fixed through a run. A tensor is its base, if it has one, plus its scale times a parameter.

    The scales let one learning rate suit all matrices. With bases, weight decay leads back to the drafter of `--init`.
    """

    bases: dict[str, Tensor]
    scales: dict[str, Tensor]
    token_ids: Tensor  # the drafter's vocabulary, in the order of its head
    common_ids: Tensor  # the commonest of them


class FrozenTable:
    def __init__(self, rows: Tensor, ops: TrainingOps, token_ids: Tensor | None = None) -> None:
        self._rows = rows.to(ops.device, ops.dtype)
        self._places = None if token_ids is None else places_of(token_ids, int(token_ids.max()) + 1)
        some = self._rows[:: max(1, len(rows) // _TOKENS_AT_ONCE)].float()
        self._mean = some.mean(0).to(ops.dtype)
        self._factor = (1 / some.std(0).mean().clamp(min=1e-6)).to(ops.dtype)

    @classmethod
    def of(cls, linear: Linear, ids: Tensor, ops: TrainingOps) -> Pieces["FrozenTable"]:
        rows = torch.empty(len(ids), linear.rows([0]).shape[1], dtype=ops.dtype, device=ops.device)
        for part, some in zip(rows.split(_ROWS_IN_A_PIECE), ids.split(_ROWS_IN_A_PIECE), strict=True):
            part.copy_(linear.rows(some.tolist()))
            yield
        return cls(rows, ops, ids)

    def rows(self, ids: Tensor) -> Tensor:
        return self._rows.index_select(0, (ids if self._places is None else self._places[ids]).to(self._rows.device))

    def standardised(self, ids: Tensor) -> Tensor:
        return self.rows(ids).sub_(self._mean).mul_(self._factor)


@dataclass(frozen=True)
class Tables:
    target_head: FrozenTable
    head: FrozenTable
    embedding: FrozenTable

    @classmethod
    def read(cls, target: Target, ops: TrainingOps, start: Start) -> Pieces["Tables"]:
        bases = start.bases
        all_ids = torch.arange(target.spec.vocab_size)
        only_labels = HEAD in bases and EMBEDDING in bases
        target_head = yield from FrozenTable.of(target.head, start.token_ids if only_labels else all_ids, ops)
        head = FrozenTable(bases[HEAD], ops, start.token_ids) if HEAD in bases else target_head
        yield
        if EMBEDDING in bases:
            embedding = FrozenTable(bases[EMBEDDING], ops)
        elif target.embedding is target.head:
            embedding = target_head
        else:
            embedding = yield from FrozenTable.of(target.embedding, all_ids, ops)
        return cls(target_head, head, embedding)


class Parameters:
    """A table by token is learned as a map of the token's embedding, so that rare tokens learn from the others.

    Each common token has a row of its own on top.
    """

    def __init__(
        self,
        target: Target,
        spec: DFlashSpec,
        ops: TrainingOps,
        start: Start,
        values: dict[str, Tensor],
        tables: Tables | None = None,
    ) -> None:
        self.spec = spec
        self.ops = ops
        self.start = start
        self.window = spec.stack.cache_shape(Format.FP32).window
        self.values = {name: tensor.to(ops.device).requires_grad_() for name, tensor in values.items()}
        self._bases = {name: base.to(ops.device) for name, base in start.bases.items() if name not in OWN_TABLES}
        self._scales = {name: tensor.to(ops.device) for name, tensor in start.scales.items()}
        # A few channels dwarf the rest, and a rounded product would lose those. So the scale goes on the features.
        self.feature_scales = self._scales.pop(FUSION)
        if FUSION in self._bases:
            self._bases[FUSION] = self._bases[FUSION] / self.feature_scales
        self._common_places = places_of(start.common_ids, spec.vocab_size)
        self.draft_places = places_of(start.token_ids, spec.vocab_size)

        tables = tables or finished(Tables.read(target, ops, start))
        self.target_head = tables.target_head
        self.target_logits = partial(target.stack.logits, ops)
        self.head = tables.head
        self.embedding = tables.embedding
        self.mask = self._bases.get(MASK, self.embedding.rows(torch.tensor([spec.mask_token]))).float()

    def tensors(self, input_ids: Tensor, output_ids: Tensor) -> dict[str, Tensor]:
        """The tables by token have the rows of these ids only, and `fc` is for features times `feature_scales`."""
        names = self.spec.tensor_shapes()
        return {name: self._tensor(name, input_ids if name in INPUT_TABLES else output_ids) for name in names}

    def rows(self, name: str, ids: Tensor) -> Tensor:
        """Of the embedding or the head. A fitted drafter's are guesses, so it learns those of the common tokens."""
        frozen = (self.embedding if name == EMBEDDING else self.head).rows(ids)
        if f"{name}.own" not in self.values:
            return frozen
        common = (self._common_places[ids] >= 0).nonzero()[:, 0]
        change = self._own_rows(name, ids[common]) * self._scales[name]
        return frozen.float().index_add_(0, common.to(self.ops.device), change)

    def checkpoint(self) -> dict[str, Tensor]:
        return finished(self.checkpoint_in_pieces())

    @torch.no_grad()
    def checkpoint_in_pieces(self) -> Pieces[dict[str, Tensor]]:
        tensors = {}
        for name in self.spec.tensor_shapes():
            ids = self.start.token_ids if name == MARKOV_OUT else torch.arange(self.spec.vocab_size)
            parts = []
            for some in ids.split(_ROWS_IN_A_PIECE) if name in _TABLES else [ids]:
                parts.append(self._tensor(name, some))
                yield
            tensors[name] = torch.cat(parts)
        tensors[FUSION] = tensors[FUSION] * self.feature_scales
        own = {name: self.start.bases[name] for name in OWN_TABLES if name in self.start.bases}
        common = self.start.common_ids
        for name, places in ((EMBEDDING, common), (HEAD, self.draft_places[common])):
            if f"{name}.own" in self.values:
                change = self._own_rows(name, common) * self._scales[name]
                own[name] = own[name].index_add(0, places, change.to("cpu", own[name].dtype))
                yield
        return {name: tensor.detach().cpu() for name, tensor in tensors.items()} | own

    def _tensor(self, name: str, ids: Tensor) -> Tensor:
        base = self._bases.get(name)
        if name in _TABLES:
            tensor = self._table(name, ids)
            base = None if base is None else base[self.draft_places[ids] if name == MARKOV_OUT else ids]
        else:
            tensor = self.values[name]
        if name in self._scales:
            tensor = tensor * self._scales[name]
        return tensor if base is None else tensor + base

    def _table(self, name: str, ids: Tensor) -> Tensor:
        embedded = (self.embedding if name in INPUT_TABLES else self.head).standardised(ids)
        return self._own_rows(name, ids) + self.ops.multiply(embedded, self.values[f"{name}.map"]).float()

    def _own_rows(self, name: str, ids: Tensor) -> Tensor:
        places = self._common_places[ids].to(self.ops.device)
        return self.values[f"{name}.own"].index_select(0, places.clamp(min=0)) * (places >= 0)[:, None]


def places_of(ids: Tensor, vocab_size: int) -> Tensor:
    """For each token, its place among `ids`, or -1."""
    return torch.full((vocab_size,), -1).index_put_((ids,), torch.arange(len(ids)))
