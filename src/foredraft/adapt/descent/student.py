"""The drafter in training: the modules that serve it, run on a batch of examples."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.adapt.descent.blocks import BlockAttention
from foredraft.adapt.descent.examples import Example, Slots
from foredraft.adapt.descent.parameters import Parameters
from foredraft.drafters.dflash.network import DFlashBlocks, DFlashContext, places_in_blocks
from foredraft.drafters.dflash2 import DFlash2Blocks, DFlash2Spec, Selector
from foredraft.drafters.dspark import DSparkSpec, MarkovHead
from foredraft.drafters.vocabulary import EMBEDDING
from foredraft.layers.loader import Loader, Tensors
from foredraft.layers.precision import Precision
from foredraft.ops.device import put
from foredraft.ops.formats import Format
from foredraft.target.spec import HEAD

_ROW_MULTIPLE = 128  # few sizes, since each new one costs PyTorch a new kernel


@dataclass(frozen=True)
class Guesses:
    """For each slot, given the true tokens before it."""

    logits: Tensor  # [slots, columns]
    candidates: Tensor | None = None  # [slots, top k] columns, if a selector has the last word
    scores: Tensor | None = None  # [slots, top k]

    def best_columns(self) -> Tensor:
        if self.candidates is None or self.scores is None:
            return self.logits.argmax(1)
        return self.candidates.gather(1, self.scores.argmax(1, keepdim=True))[:, 0]


def guess(parameters: Parameters, examples: Sequence[Example], slots: Slots, columns: Tensor) -> Guesses:
    """`columns` are the token ids to give logits for, all in the drafter's vocabulary."""
    spec = parameters.spec
    ops = parameters.ops
    load = Loader(ops, Tensors(parameters.tensors(slots.previous, columns)), Precision(Format.FP32))
    hidden = _hidden(parameters, load, examples, slots)
    logits = spec.scaled(ops.multiply(hidden, parameters.rows(HEAD, columns)))
    in_order = range(len(hidden))  # the tables of previous tokens have a row for each slot
    if isinstance(spec, DFlash2Spec):
        selector = Selector(spec, load)
        best, candidates = logits.topk(spec.selector_top_k)
        return Guesses(
            logits, candidates, best + selector.shifts(selector.predecessors.rows(in_order), hidden, candidates)
        )
    if isinstance(spec, DSparkSpec) and spec.rank:
        head = MarkovHead(spec, load)
        states = hidden.new_zeros(slots.counts[0], spec.rank)
        shifts = []
        embedded = head.embedding.rows(in_order).to(hidden.dtype)
        for previous, own in zip(embedded.split(slots.counts), hidden.split(slots.counts), strict=True):
            shift, states = head.step(previous, own, states[: len(own)])
            shifts.append(shift)
        logits = head.output.add_to(logits, torch.cat(shifts))
    return Guesses(logits)


def padded(rows: Tensor) -> Tensor:
    return functional.pad(rows, (0, 0, 0, -len(rows) % _ROW_MULTIPLE))


def _hidden(parameters: Parameters, load: Loader, examples: Sequence[Example], slots: Slots) -> Tensor:
    spec = parameters.spec
    ops = parameters.ops
    features = torch.cat([e.states[: len(e.context), : spec.feature_size] for e in examples])
    features = padded(features).to(ops.device) * parameters.feature_scales
    context = DFlashContext(spec, load)(features)
    attention = BlockAttention(ops, spec, examples, context)
    sizes = torch.cat([torch.full_like(e.anchors, spec.block_rows(e.draft_tokens)) for e in examples])
    starts = sizes.cumsum(0) - sizes
    embedded = parameters.mask.repeat(int(sizes.sum()), 1)
    embedded[starts.to(ops.device)] = parameters.rows(EMBEDDING, slots.previous[: len(sizes)]).float()
    blocks = DFlash2Blocks(spec, load) if isinstance(spec, DFlash2Spec) else DFlashBlocks(spec, load)
    hidden = blocks(embedded * spec.embedding_scale, attention, put(places_in_blocks(sizes.tolist()), ops.device))
    return hidden.index_select(0, (starts[slots.blocks] + slots.depths + spec.block_rows(0)).to(ops.device))
