"""From samples to the blocks that a batch learns from."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.samples import Sample

_CONTEXT_ROWS_PER_BLOCK = 16


@dataclass(frozen=True)
class Example:
    """Blocks in one sample: at each anchor, a draft of `draft_tokens`."""

    sample: Sample
    anchors: Tensor  # [blocks] sequence indices
    draft_tokens: int
    window: int | None = None  # how far back the drafter looks

    @cached_property
    def context(self) -> range:
        return range(max(0, int(self.anchors.min()) - self.window) if self.window else 0, int(self.anchors.max()))

    @cached_property
    def states(self) -> Tensor:
        """From the context's first row to the sample's end."""
        return self.sample.read_states(slice(self.context.start, None))


class Slots:
    """A batch's drafted tokens: every block's first, then every second, and so on.

    The examples must come longest draft first, so that the blocks at each depth are the first of those before.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        lengths = torch.cat([torch.full_like(example.anchors, example.draft_tokens) for example in examples])
        self.present = torch.arange(int(lengths[0]))[:, None] < lengths  # [depths, blocks]
        self.counts: list[int] = self.present.sum(1).tolist()  # by depth
        self.depths, self.blocks = self.present.nonzero().unbind(1)
        sizes = torch.tensor([len(example.sample.tokens) for example in examples])
        owners = torch.repeat_interleave(torch.tensor([len(example.anchors) for example in examples]))[self.blocks]
        before = torch.cat([example.anchors for example in examples])[self.blocks] + self.depths
        self.labelled = before < sizes[owners] - 1  # a block may run past its reply's end
        # A place counts through the examples' tokens end to end. The target's state there gives the label.
        self.places = (sizes.cumsum(0) - sizes)[owners] + before.minimum(sizes[owners] - 2)
        tokens = torch.cat([example.sample.tokens for example in examples])
        self.previous, self.labels = tokens[self.places], tokens[self.places + 1]


def draw_batch(samples: Sequence[Sample], recipe: Recipe, window: int | None, seed: int) -> list[Example]:
    """An example's blocks share its context.

    A batch has the same number of blocks, since each new size costs PyTorch a new kernel, unless replies are so short
    beside their prompts that the contexts would outgrow its memory.
    """
    generator, examples = random.Random(seed), []
    weights = [len(sample.anchors) for sample in samples]
    for draft_tokens, num_left in recipe.blocks_per_batch:
        context_rows_left = _CONTEXT_ROWS_PER_BLOCK * num_left
        while num_left and context_rows_left > 0:
            (sample,) = generator.choices(samples, weights)
            anchors = generator.sample(sample.anchors, min(num_left, recipe.blocks_per_example, len(sample.anchors)))
            examples.append(Example(sample, torch.tensor(anchors), draft_tokens, window))
            num_left, context_rows_left = num_left - len(anchors), context_rows_left - len(examples[-1].context)
    return examples


def tokens_by_frequency(samples: Sequence[Sample], vocab_size: int) -> Tensor:
    """A token counts for less in a prompt, and once in a sample. Among equals, a lower id is the commoner."""
    counts = torch.zeros(vocab_size)
    for sample in samples:
        counts[sample.tokens[: sample.num_prompt_tokens].unique()] += 0.25
        counts[sample.tokens[sample.num_prompt_tokens :].unique()] += 1
    return counts.argsort(descending=True, stable=True)
