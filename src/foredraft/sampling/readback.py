"""A pass's logits on their way to the host. From a GPU, most rows come back as the one token that each would give."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foredraft.ops.device import put, to_array
from foredraft.ops.protocol import DeviceRace, Floats
from foredraft.sampling import noise
from foredraft.sampling.draw import Rules
from foredraft.sampling.noise import Stream
from foredraft.sampling.processing import TEMPERATURE_RANGE
from foredraft.sampling.verify import Walk

_SHAPED_ROWS = 64  # at a time, as sorting for top-p takes ten times their memory


def read_back(logits: Tensor, walks: Sequence[Walk], race: DeviceRace | None, *, coupled: bool) -> tuple[Floats, float]:
    """The rows that the host must sample from, to which the walks then point, and the largest of all logits.

    A row's noise depends only on its depth, so every node of a tree can be drawn before any is known to be reached.
    """
    if race is None:
        return _read_on_the_host(to_array(logits), walks, coupled=coupled)
    by_shaping: defaultdict[tuple[float, int, float, float], list[Walk]] = defaultdict(list)
    whole: list[Walk] = []
    for walk in walks:
        (whole if _needs_logits(walk, coupled=coupled) else by_shaping[walk.rules.shaping]).append(walk)
    tokens = logits.argmax(1)
    for shaping, alike in by_shaping.items():
        if shaping[0] > 0:
            places, (all_rules, indices) = _rows(alike, logits.device), _draws(alike)
            keys = noise.keys([rules.seed for rules in all_rules], Stream.TARGET, indices)
            for start in range(0, len(keys), _SHAPED_ROWS):
                some = slice(start, start + _SHAPED_ROWS)
                tokens[places[some]] = race(shaped(logits[places[some]], *shaping), keys[some])
    parts = [logits.max()[None], tokens.float()]  # token ids are far below 2^24, so float32 holds them
    if whole:
        parts.append(logits[_rows(whole, logits.device)].flatten())
    peak, drawn, rows = np.split(torch.cat(parts).cpu().numpy(), [1, 1 + len(tokens)])
    for alike in by_shaping.values():
        for walk in alike:
            walk.drawn = drawn[walk.first_row : walk.first_row + walk.num_rows].astype(np.int64).tolist()
    first_row = 0
    for walk in whole:
        walk.first_row, first_row = first_row, first_row + walk.num_rows
    return rows.reshape(-1, logits.shape[1]), peak[0]


def _read_on_the_host(rows: Floats, walks: Sequence[Walk], *, coupled: bool) -> tuple[Floats, float]:
    """Finding the largest logits also draws for the plainly greedy walks."""
    best = rows.argmax(1).tolist()
    for walk in walks:
        if not walk.rules.temperature and not _needs_logits(walk, coupled=coupled):
            walk.drawn = best[walk.first_row : walk.first_row + walk.num_rows]
    peaks = [rows.item(row, token) for row, token in enumerate(best)]
    return rows, math.nan if any(map(math.isnan, peaks)) else max(peaks)


def _needs_logits(walk: Walk, *, coupled: bool) -> bool:
    """Whether its tokens depend on more than each row's own logits and noise."""
    return walk.scored or walk.rules.adjusts or walk.rules.constrains or (bool(walk.draft.tokens) and not coupled)


def shaped(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The twin of `processing.shape`, with no shape that depends on the numbers."""
    scaled = (logits - logits.amax(1, keepdim=True)) / float(np.clip(temperature, *TEMPERATURE_RANGE))
    cut = scaled < (np.log(min_p) if min_p else -np.inf)
    if 0 < top_k < scaled.shape[1]:
        scaled = scaled.masked_fill(scaled < scaled.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        descending = scaled.sort(descending=True).values
        mass = descending.exp().cumsum(1, dtype=torch.float64)
        last_kept = (mass < mass[:, -1:] * top_p).sum(1, keepdim=True)
        cut |= scaled < descending.gather(1, last_kept)
        cut |= (last_kept == 0) & (torch.arange(scaled.shape[1], device=scaled.device) > logits.argmax(1, keepdim=True))
    return scaled.masked_fill(cut, -torch.inf)


def _rows(walks: Sequence[Walk], device: torch.device) -> Tensor:
    return put(torch.tensor([walk.first_row + row for walk in walks for row in range(walk.num_rows)]), device)


def _draws(walks: Sequence[Walk]) -> tuple[list[Rules], list[int]]:
    """For each of their rows, the rules and the index of the token that it gives."""
    all_rules, indices = list[Rules](), list[int]()
    for walk in walks:
        all_rules += [walk.rules] * walk.num_rows
        indices += [len(walk.committed) + depth for depth in (0, *walk.draft.depths)]
    return all_rules, indices
