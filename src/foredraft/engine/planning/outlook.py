"""The speed that each choice of depths promises at one load, before any drafter is asked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foredraft.engine.planning.belief import Doubles
from foredraft.engine.planning.costs import Load, PassCosts
from foredraft.engine.planning.source import Source
from foredraft.engine.planning.supply import Supply
from foredraft.engine.planning.urgency import mean_worth

_READING_SHARE = 0.02  # of a row's arithmetic: what a drafter that has rested spends on catching up with that row
_MOST_REPAYING_STEPS = 32
_LEAST_GAIN = 0.025  # over plain decoding. The best of several estimates is too high, and a rest is cheaper than a plan
# Of the speed, and of the gain in speed. A deeper draft that promises so little less is taken, as it also shows what
# the shallower ones are worth, and is ready for a text that turns easy.
_DEPTH_TOLERANCE, _DEPTH_TOLERANCE_OF_GAIN = 0.03, 0.1

Depths = tuple[int, ...]
"""By drafter."""


@dataclass(frozen=True, slots=True)
class Crowd:
    """The requests of one step."""

    load: Load  # of the pass without any draft
    num_decoding: int
    bands: Sequence[int]  # of temperature, for each request that the drafters may be asked about
    spare_rows: int
    num_guided: int = 0  # requests with a prediction or a grammar
    tokens_left: int = _MOST_REPAYING_STEPS  # the most that any request may still get
    unread_rows: Sequence[int] = ()  # by drafter: what it must catch up with before it can draft for them all
    others_wait: bool = False  # for a seat


class Outlook:
    """A speed is in tokens for a unit of cost."""

    def __init__(self, crowd: Crowd, costs: PassCosts, sources: Sequence[Source], guides: Supply) -> None:
        load = crowd.load
        self._crowd = crowd
        self._sources = sources
        self._worth = 1 if crowd.others_wait else mean_worth(crowd.num_decoding)
        count = crowd.num_decoding
        self.plain_cost = costs.of(Load(count, load.context_tokens, load.context_tokens, count))
        self._attention = costs.of_attention(load.context_tokens / load.requests)
        self._reading_cost = _READING_SHARE * costs.of_arithmetic
        self._given = crowd.num_guided * guides.above_bars()[:, -1] if crowd.num_guided else np.zeros((2, 1))
        self._offered = [_offered(source, crowd.bands) for source in sources]
        repaying_steps = min(max(crowd.tokens_left / 2, 1), _MOST_REPAYING_STEPS)
        self._drafting_costs = []
        for number, source in enumerate(sources):
            drafting = np.array(source.costs.of(source.depths, len(crowd.bands)))
            drafting[1:] += self.catching_up(number) / repaying_steps
            self._drafting_costs.append(drafting)

    def best(self, start: Depths, row_costs: Doubles) -> tuple[Depths, float]:
        """Each drafter in turn takes its best depth beside the others', until none changes."""
        depths = list(start)
        if not depths:
            return (), float(self._speeds(self._given[:, None], np.zeros(1), row_costs).max())
        drafter = num_unchanged = 0
        while num_unchanged < len(depths):
            drafter = (drafter - 1) % len(depths)  # the last are the cheapest
            speeds = self._by_depth(drafter, depths, row_costs).max(axis=1)
            depth = self._sources[drafter].depths[int(speeds.argmax())]
            num_unchanged = num_unchanged + 1 if depth == depths[drafter] else 1
            depths[drafter] = depth
        speed = float(speeds.max())
        unaided = self.speed((0,) * len(depths), row_costs, row_costs)
        if speed < (1 + _LEAST_GAIN) * unaided:
            return (0,) * len(depths), unaided
        least = speed - min(_DEPTH_TOLERANCE * speed, _DEPTH_TOLERANCE_OF_GAIN * (speed - unaided))
        for drafter in reversed(range(len(depths))):
            speeds = self._by_depth(drafter, depths, row_costs).max(axis=1)
            depths[drafter] = self._sources[drafter].depths[int(np.flatnonzero(speeds >= min(least, speeds.max()))[-1])]
        return tuple(depths), speed

    def speed(self, depths: Depths, row_costs: Doubles, believed_row_costs: Doubles) -> float:
        """If rows are taken by their believed costs."""
        place = self._sources[0].depths.index(depths[0])
        bar = self._by_depth(0, depths, believed_row_costs)[place].argmax()
        return float(self._by_depth(0, depths, row_costs)[place, bar])

    def rows_may_pay(self, row_costs: Doubles) -> bool:
        """Whether even guesses that were free and sure would."""
        rows = np.arange(len(row_costs))
        gains = self._worth * rows * self.plain_cost / self._crowd.num_decoding - self._attention * rows - row_costs
        return bool(gains.max() > _LEAST_GAIN * self.plain_cost)

    def cost_for_one(self, drafter: int, depth: int) -> float:
        """Of asking a resting drafter about one request."""
        return self._sources[drafter].costs.of([depth], 1)[0] + self.catching_up(drafter) / len(self._crowd.bands)

    def catching_up(self, drafter: int) -> float:
        return self._reading_cost * self._crowd.unread_rows[drafter] if self._crowd.unread_rows else 0

    def _by_depth(self, drafter: int, depths: Sequence[int], row_costs: Doubles) -> Doubles:
        offered = self._offered[drafter] + self._given[:, None]
        drafting = self._drafting_costs[drafter]
        for other, depth in enumerate(depths):
            if depth and other != drafter:
                place = self._sources[other].depths.index(depth)
                offered += self._offered[other][:, place, None]
                drafting = drafting + self._drafting_costs[other][place]
        return self._speeds(offered, drafting, row_costs)

    def _speeds(self, offered: Doubles, drafting: Doubles, row_costs: Doubles) -> Doubles:
        """[depths, bars]"""
        rows, hits = offered
        most_rows = len(row_costs) - 1
        hits = self._worth * hits * np.minimum(1, most_rows / (rows + 1e-9))
        rows = np.minimum(rows, most_rows)
        costs = np.interp(rows, np.arange(len(row_costs)), row_costs) + self._attention * rows + drafting[:, None]
        speeds: Doubles = (self._crowd.num_decoding + hits) / (self.plain_cost + costs)
        return speeds


def _offered(source: Source, bands: Sequence[int]) -> Doubles:
    counts = Counter(bands) or {0: 0}
    offered: Doubles = np.sum([count * source.supplies[band].above_bars() for band, count in counts.items()], axis=0)
    return offered
