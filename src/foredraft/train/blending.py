"""Weights between those that a run learned and those of the drafter that it went on from.

A run on few replies learns them by heart, and forgets what that drafter knew. A point between the two often accepts
more than either end. After a large change of target it does not, so held-out replies decide.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from foredraft.adapt.descent import evaluation
from foredraft.adapt.descent.parameters import Parameters
from foredraft.adapt.samples import Sample, load_group

KEPT_SHARES = (1.0, 0.75, 0.5, 0.25)  # of the change
USUAL_SHARE_FOR_A_FIT = 0.75  # a run too short to tell the shares apart has too few replies to keep more

_FEWEST_PARTS = 3


def can_compare(held_out: Sequence[Sample]) -> bool:
    return sum(len(evaluation.anchor_parts(sample)) for sample in held_out) >= _FEWEST_PARTS


def compare_shares(
    parameters: Parameters,
    start_path: Path,
    held_out: Sequence[Sample],
    draft_tokens: int,
    seconds: float,
    report: Callable[[], None],
) -> list[dict[float, int]]:
    """The right guesses of each share, in as many random parts of the replies as fit the time.

    The parameters end as they began.
    """
    started, longest_pass, counts = time.monotonic(), 0.0, list[dict[float, int]]()
    first = load_group(start_path, "values")
    learned = {name: values.detach().clone() for name, values in parameters.values.items()}
    parts = [(sample, anchors) for sample in held_out for anchors in evaluation.anchor_parts(sample)]
    random.Random(0).shuffle(parts)
    try:
        elapsed = time.monotonic() - started
        for sample, anchors in parts:
            right = {}
            for share in KEPT_SHARES:
                if elapsed + longest_pass > seconds:
                    return counts
                report()
                _interpolate(parameters, first, learned, share)
                right[share] = sum(evaluation.count_right(parameters, sample, anchors, draft_tokens))
                before, elapsed = elapsed, time.monotonic() - started
                longest_pass = max(longest_pass, elapsed - before)
            counts.append(right)
        return counts
    finally:
        _interpolate(parameters, first, learned, 1)


def best_share(counts: Sequence[Mapping[float, int]], usual: float = 1.0) -> float:
    """The one that gains most over the usual one, less a standard error, so that luck seldom decides."""
    if len(counts) < _FEWEST_PARTS:
        return usual

    def sure_gain(share: float) -> float:
        gains = [right[share] - right[usual] for right in counts]
        return float(statistics.mean(gains) - statistics.stdev(gains) / len(gains) ** 0.5)

    return max([usual, *KEPT_SHARES], key=sure_gain)  # the first wins a tie


def keep_share(parameters: Parameters, start_path: Path, share: float) -> None:
    if share < 1:
        _interpolate(parameters, load_group(start_path, "values"), parameters.values, share)


@torch.no_grad()
def _interpolate(
    parameters: Parameters, first: Mapping[str, Tensor], learned: Mapping[str, Tensor], share: float
) -> None:
    for name, values in parameters.values.items():
        torch.lerp(first[name].to(values.device), learned[name], share, out=values)
