"""From samples to the blocks that a training step learns from."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.loops import loop_start
from foredraft.train.recipe import Recipe
from foredraft.train.samples import Sample

_HELD_OUT_EVERY = 25
_MAX_HELD_OUT = 48


@dataclass(frozen=True)
class Example:
    """Blocks in one sample: at each anchor, a draft of `draft_tokens`."""

    sample: Sample
    anchors: Tensor  # [blocks] sequence indices
    draft_tokens: int

    @property
    def context_length(self) -> int:
        return int(self.anchors.max())

    @property
    def label_indices(self) -> Tensor:
        """[blocks, draft_tokens]. Those past the sample's end have no label."""
        return self.anchors[:, None] + torch.arange(1, self.draft_tokens + 1)


def anchors_of(sample: Sample) -> range:
    """Every token of the reply that has another after it."""
    return range(sample.num_prompt_tokens, len(sample.tokens) - 1)


def split(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Samples to learn from and samples to hold out, each cut where it starts to loop."""
    usable = [sample for sample in map(_without_loop, samples) if anchors_of(sample)]
    held_out = range(1, len(usable), _HELD_OUT_EVERY)[:_MAX_HELD_OUT]
    return [sample for i, sample in enumerate(usable) if i not in held_out], [usable[i] for i in held_out]


def _without_loop(sample: Sample) -> Sample:
    start = loop_start(sample.tokens[sample.num_prompt_tokens :].tolist())
    return sample if start is None else sample.truncated(sample.num_prompt_tokens + start)


def commonest_tokens(samples: Sequence[Sample], vocab_size: int, limit: int) -> Tensor:
    """Ascending ids. A token counts for less in a prompt, and among unseen ones a lower id is the commoner."""
    counts = torch.zeros(vocab_size)
    for sample in samples:
        weights = torch.where(torch.arange(len(sample.tokens)) < sample.num_prompt_tokens, 0.25, 1.0)
        counts.index_add_(0, sample.tokens, weights)
    return counts.argsort(descending=True, stable=True)[:limit].sort().values


def steps(samples: Sequence[Sample], recipe: Recipe) -> Iterator[list[Example]]:
    """Each step's examples, in an order that is the same on every run."""
    step: list[Example] = []
    for example in _examples(samples, recipe):
        step.append(example)
        if sum(len(example.anchors) for example in step) >= recipe.anchors_per_step:
            yield step
            step = []


def _examples(samples: Sequence[Sample], recipe: Recipe) -> Iterator[Example]:
    """An epoch uses every anchor once. Anchors that share an example share the cost of its context."""
    lengths, odds = zip(*recipe.draft_length_odds, strict=True)
    for epoch in itertools.count():
        generator = random.Random(epoch)
        groups = []
        for sample in samples:
            anchors = list(anchors_of(sample))
            generator.shuffle(anchors)
            count = max(1, round(len(anchors) / recipe.anchors_per_example))
            groups += [(sample, anchors[group::count]) for group in range(count)]
        generator.shuffle(groups)
        for sample, anchors in groups:
            yield Example(sample, torch.tensor(anchors), generator.choices(lengths, odds)[0])
