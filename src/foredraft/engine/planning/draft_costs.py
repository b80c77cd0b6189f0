"""What asking one drafter costs, in the unit of `PassCosts`."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from foredraft.engine.planning.belief import Belief, Doubles

# For a call; for each level; for each request; and for each level of each request.
_USUAL_WITH_WEIGHTS = (0.1, 0.006, 0.02, 0.004)
_USUAL_WITHOUT = (0.01, 0.0001, 0.003, 0.00005)
_COMMON_SPREAD, _OWN_SPREAD = 0.9, 0.7
_NOISE, _COLD_NOISE = 0.25, 1.0
_FORGETTING = 0.004


class DraftCosts:
    def __init__(self, *, has_weights: bool) -> None:
        usual = np.log(_USUAL_WITH_WEIGHTS if has_weights else _USUAL_WITHOUT)
        self.belief = Belief(usual, _COMMON_SPREAD**2 + _OWN_SPREAD**2 * np.eye(len(usual)))
        self._is_cold = True

    def of(self, depths: Sequence[int], requests: int) -> list[float]:
        call, level, request, both = np.exp(self.belief.mean).tolist()
        return [call + depth * level + requests * (request + depth * both) if depth else 0 for depth in depths]

    def record(self, depth: int, requests: int, cost: float) -> None:
        counts = np.array([1.0, depth, requests, depth * requests])
        noise = _COLD_NOISE if self._is_cold else _NOISE
        self._is_cold = False
        self.belief.observe(partial(_log_cost, counts), math.log(max(cost, 1e-6)), noise)
        self.belief.doubt(_FORGETTING)


def _log_cost(counts: Doubles, unknowns: Doubles) -> tuple[float, Doubles]:
    parts = counts * np.exp(unknowns)
    cost = float(parts.sum())
    return math.log(cost), parts / cost
