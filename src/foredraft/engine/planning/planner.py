"""One step's plan: how deep each drafter goes, and which of the proposed tokens get a row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from foredraft.core.batch import Draft
from foredraft.engine.planning.candidates import NO_DRAFT, Node, merge, obey, to_draft
from foredraft.engine.planning.costs import Load, PassCosts
from foredraft.engine.planning.effort import Effort
from foredraft.engine.planning.trust import Trust
from foredraft.sampling.scout import Scout

_RATE_MEMORY = 30  # steps
_REMEMBERED_SALTS = 256
_PRICED_ROWS = 8  # the next few, whose mean price tells drafters what is worth proposing
_CHANCE_MARGIN = 0.6  # a drafter's own figures may be too modest
_LEAST_CHANCE = 0.01
# Beside a long prefill every row has its full price, and such passes teach nothing about costs. So only a few requests
# draft there, for whom it shortens the wait at little cost to the rest.
_LONG_PREFILL_ROWS = 128
_FEW_REQUESTS = 4
# Passes of one size would never show what a row costs, so now and then rows are taken as cheaper or dearer.
_PRICE_CYCLE = (1, 1, 1, 1.5, *[1] * 7, 0.7, *[1] * 4)


@dataclass(frozen=True, slots=True)
class Bid:
    """What a request could have verified."""

    drafts: Sequence[Draft]  # by drafter
    max_tokens: int
    context_tokens: int
    temperature: float
    cache_salt: bytes = b""
    predicted: Draft = NO_DRAFT
    scout: Scout | None = None
    max_depth: int = 0  # for the scout


@dataclass
class _Band:
    """What is known about steps with about one number of requests."""

    efforts: list[Effort]
    tokens: float
    cost: float
    num_steps: int = 0


@dataclass
class Plan:
    band: _Band
    load: Load
    num_decoding: int
    rate: float  # tokens for a unit of cost: what the time of one more row would earn in later steps
    depths: list[int]  # by drafter
    least_chance: float
    roots: list[Node] = field(default_factory=list)  # by bid
    trusts: list[Trust] = field(default_factory=list)  # by bid
    expected_tokens: float = 0.0
    worths: list[list[float]] = field(default_factory=list)  # by drafter and depth


class Planner:
    """It chooses what is verified and never what is accepted, so its use of the clock cannot change a token."""

    def __init__(self, max_depths: Sequence[int]) -> None:
        self.costs = PassCosts()
        # How well a salt's text is guessed must not show in the drafts of another.
        self._trust_of = lru_cache(_REMEMBERED_SALTS)(lambda salt: Trust())
        self._max_depths = max_depths
        self._bands: dict[int, _Band] = {}

    def begin(self, load: Load, num_decoding: int) -> Plan:
        """`load` is the pass without any draft."""
        key = round(2 * math.log2(num_decoding))
        band = self._bands.get(key)
        if band is None:
            cost = self.costs.of(Load(num_decoding, load.context_tokens, load.context_tokens))
            band = self._bands[key] = _Band([Effort(depth) for depth in self._max_depths], num_decoding, cost)
        rate = band.tokens / band.cost
        price = rate * self.costs.of_more_rows(load.rows, _PRICED_ROWS)[-1] / _PRICED_ROWS
        crowded = num_decoding > _FEW_REQUESTS and load.rows - num_decoding >= _LONG_PREFILL_ROWS
        depths = [0 if crowded else effort.choose(rate) for effort in band.efforts]
        return Plan(band, load, num_decoding, rate, depths, min(0.5, max(_LEAST_CHANCE, _CHANCE_MARGIN * price)))

    def select(self, plan: Plan, bids: Sequence[Bid], spare_rows: int) -> list[Draft]:
        """The likeliest nodes of all requests, as many as earn more than their rows cost."""
        rate = plan.rate * _PRICE_CYCLE[plan.band.num_steps % len(_PRICE_CYCLE)]
        plan.roots = [merge(bid.drafts, bid.predicted) for bid in bids]
        plan.trusts = [self._trust_of(bid.cache_salt) for bid in bids]
        offers: list[tuple[float, Node, int]] = []
        for bid, root, trust in zip(bids, plan.roots, plan.trusts, strict=True):
            if bid.scout:
                obey(root, bid.scout, bid.max_depth)
            nodes = sorted(trust.rate(root, bid.temperature, plan.least_chance), key=lambda node: -node.chance)
            attention = rate * self.costs.of_attention(bid.context_tokens)
            offers += [(node.chance - attention, node, bid.context_tokens) for node in nodes[: bid.max_tokens]]
        offers.sort(key=lambda offer: -offer[0])  # a child is never likelier than its parent, and the sort is stable
        del offers[spare_rows:]
        plan.worths = [[0.0] * depth for depth in plan.depths]
        if not offers:  # the usual step while the drafters rest, which should cost as little as it can
            return [NO_DRAFT] * len(bids)
        prices = rate * self.costs.of_more_rows(plan.load.rows, len(offers))
        count = int((np.cumsum([0, *(offer[0] for offer in offers)]) - prices).argmax())

        price = prices[count] / max(count, 1)
        for gain, node, _ in offers[:count]:
            node.verified = True
            plan.expected_tokens += node.chance
            share = (gain - price) / sum(node.claims.values())
            for source, claim in node.claims.items():
                if source >= 0:  # a drafter
                    plan.worths[source][node.depth - 1] += share * claim
        attended = plan.load.attended_tokens + sum(context for _, _, context in offers[:count])
        plan.load = Load(plan.load.rows + count, plan.load.context_tokens, attended)
        return [to_draft(root) for root in plan.roots]

    def learn(
        self,
        plan: Plan,
        tokens: Sequence[Sequence[int]],
        drafting: Sequence[tuple[float, int]],
        pass_seconds: float | None,
    ) -> None:
        """`tokens` are the target's, for each bid. `drafting` has each drafter's seconds and number of requests.

        A pass that held a prefill has no `pass_seconds`: its rows are of another kind.
        """
        for trust, root, own in zip(plan.trusts, plan.roots, tokens, strict=True):
            trust.learn(root, own)
        if pass_seconds is not None:
            self.costs.record(plan.load, pass_seconds)
        if not self.costs.slowness:
            return
        band = plan.band
        step_cost = self.costs.of(plan.load)
        for effort, depth, worths, (seconds, count) in zip(
            band.efforts, plan.depths, plan.worths, drafting, strict=True
        ):
            cost = seconds / self.costs.slowness
            if count:
                effort.record(depth, [worth / count for worth in worths], cost / count, count)
            effort.end_step(step_cost / plan.num_decoding)
        if pass_seconds is not None:
            step_cost += min(sum(seconds for seconds, _ in drafting) / self.costs.slowness, 4 * step_cost)
            band.num_steps += 1
            weight = 1 / min(band.num_steps + 1, _RATE_MEMORY)
            band.tokens += weight * (plan.num_decoding + plan.expected_tokens - band.tokens)
            band.cost += weight * (step_cost - band.cost)
