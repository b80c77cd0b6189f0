"""Steps that depart from what seems best, to see whether it still is. A small share of the time pays for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from foredraft.engine.planning.belief import Doubles
from foredraft.engine.planning.outlook import Depths, Outlook
from foredraft.engine.planning.source import Source

_SHARE = 0.004  # of the time
_FIRST_SAVINGS, _MOST_SAVINGS = 0.5, 2.0  # passes of one row; the latter, of any size
_MOST_SHALLOW_LOSS = 0.2  # of a step. Where less drafting seems to lose more, no error in its costs can matter
_FIRST_PLAIN_STEP = 3  # drafted passes alone do not show what a plain one costs; the very first are cold
_SHORT_PROBE_DEPTH = 2
_SURPRISE_REWARD = 2.0
_EARLY_REVIEWS, _EARLY_HIT_REWARD = 20, 0.15
_HOPE = 1.5  # deviations


@dataclass(frozen=True, slots=True)
class Course:
    """How a step drafts."""

    depths: Depths
    rate: float  # tokens for a unit of cost: what the time of one more row would earn in later steps
    row_costs: Doubles  # of 0 and more rows of drafts
    probed: int | None = None  # a resting drafter, which is asked about one request only


class Trials:
    """They take turns, and each waits until the savings cover what it is expected to lose."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self.is_first_run = True
        self._num_calls = 0
        self._savings = _FIRST_SAVINGS
        self._waking_savings = 0.0  # for a probe that must first read so many rows that the others never cover it
        self._num_turns = 0
        self._probes_cost = 0.0

    def save(self, num_steps: int, step_cost: float) -> None:
        self._savings = min(self._savings + _SHARE * num_steps * step_cost, _MOST_SAVINGS * step_cost)
        self._waking_savings += _SHARE * num_steps * step_cost

    def reward(self, surprise: float) -> None:
        """A probe that hits more than was due earns another soon. One that is as good as expected earns nothing."""
        self._savings += _SURPRISE_REWARD * surprise * self._probes_cost

    def reward_early_hit(self) -> None:
        """A few misses at the start must not put a good drafter to rest for long."""
        if self.is_first_run and self._num_calls < _EARLY_REVIEWS:
            self._savings += _EARLY_HIT_REWARD

    def next(self, outlook: Outlook, best: Course, row_costs_with: Callable[[float], Doubles]) -> Course | None:
        """`row_costs_with` takes a hope, as `PassCosts.of_more_rows` does."""
        drafters = range(len(self._sources))
        self._num_calls += 1
        if self._num_calls == _FIRST_PLAIN_STEP and any(best.depths) and self.is_first_run:
            return replace(best, depths=(0,) * len(drafters))
        trials = [
            *(partial(self._deeper, drafter) for drafter in drafters),
            partial(self._other_prices, row_costs_with),
            *(partial(self._shallower, drafter) for drafter in drafters),
        ]
        for _ in trials:
            num_rounds, turn = divmod(self._num_turns, len(trials))
            course, loss = trials[turn](outlook, best, far=num_rounds % 2 == 0)
            if course and self._savings < loss < _MOST_SAVINGS * outlook.plain_cost:
                return None
            self._num_turns += 1
            if course and loss <= self._savings:
                self._savings -= loss
                self._probes_cost = loss
                return course
            if course and course.probed is not None and loss <= self._waking_savings:
                self._waking_savings = 0
                self._probes_cost = outlook.plain_cost
                return course
        return None

    def _deeper(self, drafter: int, outlook: Outlook, best: Course, *, far: bool) -> tuple[Course | None, float]:
        """A drafter's pass may pay only with many levels together, so every other trial has them all."""
        depths = self._sources[drafter].depths
        place = depths.index(best.depths[drafter])
        if place == len(depths) - 1 or not outlook.rows_may_pay(best.row_costs):
            return None, 0
        if not place:
            depth = depths[-1] if far else min(_SHORT_PROBE_DEPTH, depths[-1])
            return replace(_with_depth(best, drafter, depth), probed=drafter), outlook.cost_for_one(drafter, depth)
        course = _with_depth(best, drafter, depths[-1 if far else place + 1])
        return course, _loss(outlook, best, course)

    def _shallower(self, drafter: int, outlook: Outlook, best: Course, *, far: bool) -> tuple[Course | None, float]:
        """Steps that are all alike would never show which part of their cost is the draft's."""
        depths = self._sources[drafter].depths
        if not (place := depths.index(best.depths[drafter])):
            return None, 0
        course = _with_depth(best, drafter, depths[0 if far else max(0, place - 2)])
        loss = _loss(outlook, best, course)
        return course if loss < _MOST_SHALLOW_LOSS * outlook.plain_cost else None, loss

    def _other_prices(
        self, row_costs_with: Callable[[float], Doubles], outlook: Outlook, best: Course, *, far: bool
    ) -> tuple[Course | None, float]:
        """Passes of one size would never show what a row costs."""
        row_costs = row_costs_with(-_HOPE if far and any(best.depths) else _HOPE)
        depths, _ = outlook.best(best.depths, row_costs)
        course = replace(best, depths=depths, row_costs=row_costs)
        return course if any(depths) or any(best.depths) else None, _loss(outlook, best, course)


def _with_depth(course: Course, drafter: int, depth: int) -> Course:
    return replace(course, depths=(*course.depths[:drafter], depth, *course.depths[drafter + 1 :]))


def _loss(outlook: Outlook, best: Course, course: Course) -> float:
    woken = [drafter for drafter, depth in enumerate(course.depths) if depth and not best.depths[drafter]]
    speed = outlook.speed(course.depths, best.row_costs, course.row_costs)
    return outlook.plain_cost * max(0, 1 - speed / best.rate) + sum(map(outlook.catching_up, woken))
