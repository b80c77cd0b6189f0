"""All that is known of one source of guesses."""

from collections.abc import Sequence
from typing import Any

from foredraft.engine.planning.draft_costs import DraftCosts
from foredraft.engine.planning.supply import Supply, depths_up_to

_USUAL_HITS_WITH_WEIGHTS = (0.7, 0.65, 0.55, 0.2)  # at the first level, by band of temperature
_USUAL_HITS_WITHOUT = (0.2, 0.2, 0.15, 0.05)


class Source:
    def __init__(self, max_depth: int, *, has_weights: bool = True) -> None:
        self.depths = depths_up_to(max_depth)
        self.costs = DraftCosts(has_weights=has_weights)
        usual_hits = _USUAL_HITS_WITH_WEIGHTS if has_weights else _USUAL_HITS_WITHOUT
        self.supplies = [Supply(max_depth, hits) for hits in usual_hits]

    def as_json(self) -> list[Any]:
        return [self.costs.belief.mean.tolist(), *(supply.as_json() for supply in self.supplies)]

    def recall(self, kept: Sequence[Any]) -> None:
        self.costs.belief.recall(kept[0])
        for supply, own in zip(self.supplies, kept[1:], strict=True):
            supply.recall(own)
