"""Weights between those that a run learned and those of the drafter that it went on from.

A run on few replies learns them by heart, and forgets what that drafter knew. A point between the two often accepts more
than either end. After a large change of target it does not, so held-out replies decide.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from foredraft.train import evaluation
from foredraft.train.parameters import Parameters
from foredraft.train.samples import Sample, load_groups

KEPT_SHARES = (1.0, 0.75, 0.5, 0.25)  # of the change; the first of equals wins


def best_share(
    parameters: Parameters, start_path: Path, held_out: Sequence[Sample], draft_tokens: int, seconds: float
) -> float:
    """Every share is tried on the same replies, as many as `seconds` allow. The parameters end as they began."""
    started, steps = time.monotonic(), Counter[float]()
    first, learned = _first_values(start_path), {name: t.detach().clone() for name, t in parameters.values.items()}
    for sample in held_out:
        for share in reversed(KEPT_SHARES):
            _interpolate(parameters, first, learned, share)
            steps[share] += evaluation.measure(parameters, [sample], draft_tokens).steps.total()
        if time.monotonic() - started > seconds:
            break
    return min(KEPT_SHARES, key=steps.__getitem__)


def keep_share(parameters: Parameters, start_path: Path, share: float) -> None:
    if share < 1:
        _interpolate(parameters, _first_values(start_path), parameters.values, share)


def _first_values(start_path: Path) -> dict[str, Tensor]:
    return load_groups(start_path)[0]["values"]


@torch.no_grad()
def _interpolate(
    parameters: Parameters, first: Mapping[str, Tensor], learned: Mapping[str, Tensor], share: float
) -> None:
    for name, values in parameters.values.items():
        torch.lerp(first[name].to(values.device), learned[name], share, out=values)
