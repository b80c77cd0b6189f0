"""What a pass costs on this machine, learned from the passes that have run."""

import math
from bisect import bisect
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from foredraft.engine.planning.belief import Belief, Doubles

_Rows = TypeVar("_Rows", float, Doubles)

# The unknowns, as logarithms: the unit's seconds; the arithmetic of a row; an expert that another request adds, and one
# that a draft adds; reading a context, and one row's attention to it. Then, as it is, the arithmetic of a row that
# nothing hides, and last the logarithm of a correction at each knot.
_UNIT, _ROW, _EXPERT, _DRAFTS_EXPERT, _READ, _ATTEND, _EXPOSED, _CORRECTIONS = range(8)
_KNOTS = (1, 2, 4, 6, 7, 9, 12, 13, 18, 24, 25, 32, 48, 64, 128, 512)  # rows
_NEW_TILES = (7, 13, 25)  # the cost may jump there
_OVERLAP = 3  # how sharply a pass turns from waiting for memory to waiting for arithmetic
_CONTEXT_UNIT = 1000  # tokens

_SECOND_ROW = 0.04  # one row alone may have a faster kernel
_ATTEND_SHARE, _EXPOSED_SHARE = 0.2, 0.25  # of a row's arithmetic
_DRAFTS_EXPERT_SHARE = 0.8  # tokens of one text often choose the same experts
_SECOND_ROW_SPREAD, _TILE_SPREAD, _DOUBLING_SPREAD = 0.08, 0.035, 0.05

_NOISE, _COLD_NOISE, _PREFILL_NOISE = 0.07, 0.2, 0.15
_COLD_PASSES, _COLD_ROWS = 2, 64  # beside more rows, a cold start counts for less
_FIRST_UNIT_SPREAD = 4
_MOST_UNEXPLAINED = 0.5
_DRIFT = 0.025  # of the machine's speed, from one step to the next
_FORGETTING, _FORGETTING_WHEN_SURPRISED = 0.001, 0.3


@dataclass(frozen=True, slots=True)
class Load:
    rows: int
    context_tokens: int  # summed over the requests
    attended_tokens: int  # the same, summed over the rows
    requests: int = 1

    def with_more(self, rows: int, attended_tokens: int = 0) -> "Load":
        return Load(self.rows + rows, self.context_tokens, self.attended_tokens + attended_tokens, self.requests)


@dataclass(frozen=True, slots=True)
class Build:
    """What is known of a model's passes before any has run, in shares of a pass of one row."""

    row: float = 0.07  # its arithmetic
    context_token: float = 5e-5  # reading its keys and values
    experts: float = 0.0  # reading those that one token chooses
    chosen_share: float = 1.0  # of all experts, by one token

    def further_experts(self, rows: _Rows) -> _Rows:
        """The distinct ones that rows are expected to choose beyond the first row's, with that one's as the unit."""
        passed_over = 1 - self.chosen_share
        further: _Rows = (passed_over - passed_over**rows) / self.chosen_share
        return further


DENSE = Build()


class PassCosts:
    """The unit is a pass of one row, which `slowness` turns into seconds.

    A pass reads its weights, with each expert that any row has chosen, and meanwhile does its rows' arithmetic. It
    takes about the longer of the two. So one long prefill, or a few trees, place the whole curve.

    A shared machine's speed drifts by more than a few rows cost. That goes into `slowness`, and not into the curve.
    """

    def __init__(self, build: Build = DENSE) -> None:
        self.slowness = 0.0  # until the first pass
        self.belief = _first_belief(build)
        self._build = build
        self._num_passes = 0

    @property
    def of_arithmetic(self) -> float:
        """For one row, where memory is no limit."""
        return math.exp(self.belief.mean[_ROW]) + float(self.belief.mean[_EXPOSED])

    def of(self, load: Load) -> float:
        return math.exp(self._log_seconds(load, self.belief.mean)[0] - self.belief.mean[_UNIT])

    def of_attention(self, context: float) -> float:
        """For one more row."""
        return math.exp(self.belief.mean[_ATTEND]) * context / _CONTEXT_UNIT

    def of_more_rows(self, load: Load, count: int, hope: float = 0) -> Doubles:
        """What 0 to `count` rows of drafts add, but for their attention. `hope` lowers it by so many deviations."""
        unknowns = self.belief.mean
        if hope:
            larger = load.with_more(max(4, load.rows))
            gradient = self._log_seconds(larger, unknowns)[1] - self._log_seconds(load, unknowns)[1]
            unknowns = self.belief.lowering(gradient, hope)
        _, row, expert, drafts_expert = np.exp(unknowns[:_READ]).tolist()
        rows = np.arange(load.rows, load.rows + count + 1.0)
        apart = self._build.further_experts(load.requests)
        reading = 1 + expert * apart + drafts_expert * (self._build.further_experts(rows) - apart)
        costs = (reading**_OVERLAP + (row * rows) ** _OVERLAP) ** (1 / _OVERLAP)
        costs *= np.exp(np.interp(rows, _KNOTS, unknowns[_CORRECTIONS:]))
        costs = np.maximum.accumulate(costs + max(0, unknowns[_EXPOSED]) * rows)
        added: Doubles = costs - costs[0]
        return added

    def record(self, load: Load, seconds: float, *, is_prefill: bool = False, age: int = 1) -> None:
        """`age` is the number of steps since the last one that was recorded."""
        belief = self.belief
        logarithm = math.log(max(seconds, 1e-9))
        if not self.slowness:
            belief.mean[_UNIT] = logarithm - math.log(self.of(load))
            belief.covariance[_UNIT] = belief.covariance[:, _UNIT] = 0
            belief.covariance[_UNIT, _UNIT] = _FIRST_UNIT_SPREAD**2
        belief.covariance[_UNIT, _UNIT] += age * _DRIFT**2
        noise = _PREFILL_NOISE if is_prefill else _NOISE
        noise += _COLD_NOISE * (self._num_passes < _COLD_PASSES) * min(1, _COLD_ROWS / load.rows)
        self._num_passes += 1
        unexplained = belief.observe(partial(self._log_seconds, load), logarithm, noise)
        belief.keep_above_zero(_EXPOSED)
        self.slowness = math.exp(belief.mean[_UNIT])
        # The next passes will tell whether the machine's speed has changed, or the curve is wrong, or neither.
        unexplained = min(unexplained, _MOST_UNEXPLAINED)
        belief.doubt(_FORGETTING * age + _FORGETTING_WHEN_SURPRISED * unexplained)
        belief.covariance[_UNIT, _UNIT] += (unexplained / 2) ** 2

    def _log_seconds(self, load: Load, unknowns: Doubles) -> tuple[float, Doubles]:
        logarithms = unknowns.tolist()
        row, expert, drafts_expert, read, attend = map(math.exp, logarithms[_ROW:_EXPOSED])
        apart = self._build.further_experts(load.requests)
        expert *= apart
        drafts_expert *= self._build.further_experts(load.rows) - apart
        reading = 1 + expert + drafts_expert
        read *= load.context_tokens / _CONTEXT_UNIT
        attend *= load.attended_tokens / _CONTEXT_UNIT

        knot = min(bisect(_KNOTS, load.rows), len(_KNOTS) - 1)
        along = min(1, (load.rows - _KNOTS[knot - 1]) / (_KNOTS[knot] - _KNOTS[knot - 1]))
        knot += _CORRECTIONS
        powers = reading**_OVERLAP + (row * load.rows) ** _OVERLAP
        weights = powers ** (1 / _OVERLAP) * math.exp((1 - along) * logarithms[knot - 1] + along * logarithms[knot])
        cost = weights + read + attend + max(0, logarithms[_EXPOSED]) * (load.rows - 1)

        waiting = weights * reading**_OVERLAP / powers
        gradient = [
            cost,
            weights - waiting,
            waiting * expert / reading,
            waiting * drafts_expert / reading,
            read,
            attend,
        ]
        gradient += [load.rows - 1, *[0] * len(_KNOTS)]
        gradient[knot - 1 : knot + 1] = weights * (1 - along), weights * along
        return logarithms[_UNIT] + math.log(cost), np.array(gradient) / cost


def _first_belief(build: Build) -> Belief:
    """Each cause of error moves some of the unknowns together."""
    expert = max(build.experts, 1e-6)
    read = max(build.context_token * _CONTEXT_UNIT, 1e-3)
    usual = np.log([1, build.row, expert, _DRAFTS_EXPERT_SHARE * expert, read, _ATTEND_SHARE * build.row])
    usual = np.concatenate([usual, [_EXPOSED_SHARE * build.row, 0], [_SECOND_ROW] * (len(_KNOTS) - 1)])
    unit = np.eye(len(usual))
    causes = [
        0.9 * (unit[_ROW] + unit[_ATTEND]),
        0.25 * (unit[_EXPERT] + unit[_DRAFTS_EXPERT]),
        0.4 * unit[_DRAFTS_EXPERT],
        0.5 * unit[_READ],
        0.7 * unit[_ATTEND],
        0.8 * build.row * unit[_EXPOSED],
    ]
    for number, rows in enumerate(_KNOTS[1:], 1):
        spread = _DOUBLING_SPREAD * math.sqrt(math.log2(rows / _KNOTS[number - 1]))
        spread = _SECOND_ROW_SPREAD if rows == 2 else _TILE_SPREAD if rows in _NEW_TILES else spread
        causes.append(spread * unit[_CORRECTIONS + number :].sum(axis=0))
    return Belief(usual, np.array(causes).T @ np.array(causes))
