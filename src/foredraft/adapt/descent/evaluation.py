"""The accept length that a drafter in training would have when served."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from foredraft.adapt.descent.examples import Example, Slots
from foredraft.adapt.descent.parameters import Parameters
from foredraft.adapt.descent.student import guess
from foredraft.adapt.samples import Sample
from foredraft.engine.replay import steps_taken

_ANCHORS_AT_ONCE = 64
_SHORTEST_BAND = 128


@dataclass(frozen=True)
class Acceptance:
    """Counts by the band of context lengths that a step falls in. A band is named by its end."""

    tokens: Counter[int] = field(default_factory=Counter)
    steps: Counter[int] = field(default_factory=Counter)

    @property
    def accept_length(self) -> float | None:
        return self.tokens.total() / self.steps.total() if self.steps else None

    @property
    def by_context(self) -> dict[int, float]:
        return {band: self.tokens[band] / self.steps[band] for band in sorted(self.steps)}


@torch.no_grad()
def measure(
    parameters: Parameters, samples: Sequence[Sample], draft_tokens: int, seconds: float = math.inf
) -> Acceptance:
    """The replies must be greedy. A draft counts only while it is right, so the true tokens can stand in for it.

    Once `seconds` have passed, no more samples are begun.
    """
    acceptance = Acceptance()
    started = time.monotonic()
    for sample in samples:
        if acceptance.steps and time.monotonic() - started > seconds:
            break
        counts = [n for part in anchor_parts(sample) for n in count_right(parameters, sample, part, draft_tokens)]
        for place, gain in steps_taken(counts):
            band = max(_SHORTEST_BAND, 1 << sample.anchors[place].bit_length())
            acceptance.tokens[band] += gain
            acceptance.steps[band] += 1
    return acceptance


def anchor_parts(sample: Sample) -> Sequence[torch.Tensor]:
    return list(torch.tensor(sample.anchors).split(_ANCHORS_AT_ONCE))


@torch.no_grad()
def count_right(parameters: Parameters, sample: Sample, anchors: torch.Tensor, draft_tokens: int) -> list[int]:
    """For each anchor, how many of its guesses would be accepted."""
    whole = torch.cat([anchors, anchors[-1:].expand(-len(anchors) % 16)])  # few sizes, as in training
    examples = [Example(sample, whole, draft_tokens, parameters.window)]
    columns = parameters.start.token_ids
    slots = Slots(examples)
    right = columns[guess(parameters, examples, slots, columns).best_columns().cpu()] == slots.labels
    return (right & slots.labelled).view(draft_tokens, -1).cumprod(0).sum(0)[: len(anchors)].tolist()
