"""How many guesses of each chance a source usually has for one request. That holds at any load."""

from bisect import bisect, bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from foredraft.engine.planning.belief import Doubles

_EDGES = (0.01, 0.02, 0.035, 0.055, 0.08, 0.12, 0.17, 0.23, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94, 1.0)
_BARS = np.array(_EDGES)
_CHANCES = (_BARS[:-1] + _BARS[1:]) / 2  # of the bins
_DEPTHS = (1, 2, 3, 5, 7, 11, 15, 23, 31)

_USUAL_DECAY = 0.6  # of the hits, from one level to the next
_MEMORY_DRAFTS, _RECALLED_DRAFTS = 64, 4
_MEMORY_STEPS = 256
_PRIOR_HITS = 1.3
_MOST_CORRECTION = 2.0


class Supply:
    """Guesses are counted by depth and chance. One that several sources made is shared among them by their claims."""

    def __init__(self, max_depth: int, usual_hits: float) -> None:
        """`usual_hits` are those of the first level, until drafts show otherwise."""
        self.depths = depths_up_to(max_depth)
        hits = -np.diff(_USUAL_DECAY ** np.array(self.depths)) * usual_hits / (1 - _USUAL_DECAY)
        self._counts = np.outer(hits, np.diff(_BARS) / _CHANCES)  # [depths but 0, bins]
        self._num_drafts = np.outer(
            self.depths[1:], np.ones(len(_CHANCES))
        )  # behind each count; deep hits come in bursts
        self._hits = self._due_hits = 0.0  # at the first level
        self._tally: dict[tuple[int, int], float] = {}  # of one step, as is the next
        self._num_tallied = 0

    def above_bars(self) -> Doubles:
        """[2, depths, bars]: the rows that a draft would take if all above a bar of chance got one, and their hits."""
        # Trust follows a source's failures only by and by, and the counts hold the chances of before.
        correction = min((self._hits + _PRIOR_HITS) / (self._due_hits + _PRIOR_HITS), _MOST_CORRECTION)
        chances = np.minimum(correction * _CHANCES, _CHANCES[-1])[:, None]
        taken = chances >= _BARS
        offered = np.zeros((2, len(self.depths), len(_BARS)))
        offered[:, 1:] = self._counts.cumsum(axis=0) @ np.array([taken, taken * chances])
        return offered

    def count(self, depth: int, chance: float, share: float) -> None:
        if chance >= _EDGES[0]:
            place = min(bisect_left(self.depths, depth), len(self.depths) - 1) - 1, bisect(_EDGES, chance) - 1
            self._tally[place] = self._tally.get(place, 0) + share

    def count_draft(self, hit: bool = False, due: float = 0) -> None:
        """Whether its first level held the target's token, and the chance of that."""
        self._num_tallied += 1
        self._hits += hit
        self._due_hits += due

    def settle(self, depth: int, least_chance: float) -> None:
        """After a step's counts, which say nothing of what is deeper or less likely than was asked for."""
        num_drafts, self._num_tallied = self._num_tallied, 0
        if not num_drafts:
            return
        seen = slice(0, bisect_left(self.depths, depth)), slice(bisect_left(_EDGES, least_chance), None)
        counted = np.zeros_like(self._counts)
        for place, count in self._tally.items():
            counted[place] = count
        self._tally.clear()
        behind = self._num_drafts[seen] + num_drafts
        self._counts[seen] += (counted[seen] - num_drafts * self._counts[seen]) / behind
        self._num_drafts[seen] = np.minimum(behind, _MEMORY_DRAFTS)
        kept = _MEMORY_DRAFTS / (_MEMORY_DRAFTS + num_drafts)
        self._hits *= kept
        self._due_hits *= kept

    def age(self, num_steps: int) -> None:
        self._keep((1 - 1 / _MEMORY_STEPS) ** num_steps)

    def as_json(self) -> list[Any]:
        return [self._counts.round(5).tolist(), self._num_drafts.round(2).tolist(), self._hits, self._due_hits]

    def recall(self, kept: Sequence[Any]) -> None:
        """Today's text may be another, so it counts as only a few drafts."""
        usual = self._num_drafts
        counts, num_drafts, self._hits, self._due_hits = kept
        self._counts = np.array(counts)
        self._num_drafts = np.array(num_drafts)
        self._keep(_RECALLED_DRAFTS / max(_RECALLED_DRAFTS, float(self._num_drafts[0].max())))
        self._num_drafts = np.maximum(self._num_drafts, usual)

    def _keep(self, share: float) -> None:
        self._num_drafts *= share
        self._hits *= share
        self._due_hits *= share


def depths_up_to(max_depth: int) -> list[int]:
    """Those that a drafter is asked for, from none on."""
    return [0, *(depth for depth in _DEPTHS if depth < max_depth), max_depth]
