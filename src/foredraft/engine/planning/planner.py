"""One step's plan: how deep each drafter goes, and which of the proposed tokens get a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

from foredraft.core.batch import Draft
from foredraft.engine.planning.belief import Doubles
from foredraft.engine.planning.candidates import NO_DRAFT, Node, merge, obey, to_draft
from foredraft.engine.planning.costs import DENSE, Build, Load, PassCosts
from foredraft.engine.planning.outlook import Crowd, Outlook
from foredraft.engine.planning.sizes import Sizes
from foredraft.engine.planning.source import Source
from foredraft.engine.planning.supply import Supply
from foredraft.engine.planning.trials import Course, Trials
from foredraft.engine.planning.trust import Trust
from foredraft.engine.planning.urgency import worths
from foredraft.sampling.scout import Scout

MAX_TREE_TOKENS = 63

_REMEMBERED_SALTS = 256
_PRICED_ROWS = 8  # the next few, whose mean price tells drafters what is worth proposing
_CHANCE_MARGIN = 0.6  # a drafter's own figures may be too modest
_LEAST_CHANCE, _MOST_LEAST_CHANCE = 0.01, 0.5
# Beside a long prefill every row has its full price. So only a few requests draft there, for whom it shortens the wait
# at little cost to the rest.
_LONG_PREFILL_ROWS = 128
_FEW_REQUESTS = 4
_TELLING_PREFILL_ROWS = 24
_NOTABLE_CHANGE = 1 / 8  # of the number of requests, which ends a rest
# Python starts from cold caches in every step, so the steps are learned from several at a time, in a review.
_MOST_STEPS_TO_REVIEW, _RESTING_STEPS_TO_REVIEW = 8, 24


@dataclass(frozen=True, slots=True)
class Bid:
    """What a request could have verified."""

    drafts: Sequence[Draft | None]  # by drafter; none from one that was not asked
    max_tokens: int
    context_tokens: int
    band: int  # of its temperature
    cache_salt: bytes = b""
    predicted: Draft = NO_DRAFT
    scout: Scout | None = None
    max_depth: int = 0  # for the scout
    steps_left: float = 1.0


@dataclass
class Plan:
    crowd: Crowd
    load: Load
    depths: Sequence[int]  # by drafter
    probed: int | None  # a drafter that is to be asked about one request only
    least_chance: float
    rate: float
    row_costs: Doubles
    age: int  # steps since the plan before
    bids: Sequence[Bid] = ()
    roots: list[Node] = field(default_factory=list)  # by bid
    likely: list[list[Node]] = field(default_factory=list)  # by bid: the nodes that reach `least_chance`


@dataclass(frozen=True, slots=True)
class Times:
    """A step's seconds."""

    target: float
    recording: float = 0.0  # of the target's pass, which `target` leaves out
    drafters: Sequence[float] = ()  # that resting would have spared


class Planner:
    """It chooses what is verified and never what is accepted, so its use of the clock cannot change a token."""

    def __init__(self, sources: Sequence[Source], build: Build = DENSE) -> None:
        self.costs = PassCosts(build)
        self.num_steps = 0
        self._sources = sources
        self._guides = Supply(MAX_TREE_TOKENS, 0)  # predictions and grammars, which cost nothing to ask
        # How well a salt's text is guessed must not show in the chances of another's guesses.
        self._unsalted_trust = unsalted = Trust()
        self._trust_of = lru_cache(_REMEMBERED_SALTS)(lambda salt: Trust() if salt else unsalted)
        self._sizes = Sizes()
        self._trials = Trials(sources)
        self._course = Course((0,) * len(sources), 1.0, np.zeros(1))
        self._reviewed: Crowd | None = None
        self._reviewed_at = self._review_at = self._rest_until = self._planned_at = 0  # in steps
        self._plain_cost = 1.0
        self._unreviewed: list[tuple[Plan, Sequence[Sequence[int]], Times | None]] = []

    @property
    def rests(self) -> bool:
        """Whether the next step needs no plan, as all drafters go on resting."""
        return self.num_steps < self._rest_until

    def rest(self, num_requests: int) -> None:
        """In place of `begin`."""
        self.num_steps += 1
        planned_for = self._reviewed.num_decoding if self._reviewed else 0
        if abs(num_requests - planned_for) >= _NOTABLE_CHANGE * planned_for:
            self._rest_until = 0

    def begin(self, crowd: Crowd) -> Plan:
        course = self._course
        if self.num_steps >= self._review_at or not _is_alike(crowd, self._reviewed):
            course = self._review(crowd)
        self.num_steps += 1
        age = self.num_steps - self._planned_at
        self._planned_at = self.num_steps
        priced = min(_PRICED_ROWS, len(course.row_costs) - 1)
        price = course.rate * float(course.row_costs[priced]) / max(priced, 1)
        least_chance = min(max(_CHANCE_MARGIN * price, _LEAST_CHANCE), _MOST_LEAST_CHANCE)
        return Plan(crowd, crowd.load, course.depths, course.probed, least_chance, course.rate, course.row_costs, age)

    def select(self, plan: Plan, bids: Sequence[Bid]) -> list[Draft]:
        """The nodes of all requests that are worth most, as many as earn more than their rows cost."""
        plan.bids = bids
        attention = plan.rate * self.costs.of_attention(1)
        offers: list[tuple[float, Node, int]] = []
        urgencies = [1.0] * len(bids) if plan.crowd.others_wait else worths([bid.steps_left for bid in bids])
        for bid, urgency in zip(bids, urgencies, strict=True):
            root = merge([draft or NO_DRAFT for draft in bid.drafts], bid.predicted)
            if bid.scout:
                obey(root, bid.scout, bid.max_depth)
            nodes = self._trust_of(bid.cache_salt).rate(root, bid.band, plan.least_chance)
            nodes.sort(key=lambda node: -node.chance)
            plan.roots.append(root)
            plan.likely.append(nodes)
            context = bid.context_tokens
            offers += [(urgency * node.chance - attention * context, node, context) for node in nodes[: bid.max_tokens]]
        offers.sort(key=lambda offer: -offer[0])  # a child is never likelier than its parent, and the sort is stable
        del offers[min(plan.crowd.spare_rows, len(plan.row_costs) - 1) :]
        if not offers:
            return [NO_DRAFT] * len(bids)
        gains = np.cumsum([0, *(offer[0] for offer in offers)]) - plan.rate * plan.row_costs[: len(offers) + 1]
        slowness = self.costs.slowness
        count = self._sizes.choose(plan.load.rows, gains, plan.rate / slowness if slowness else 0)
        for _, node, _ in offers[:count]:
            node.verified = True
        plan.load = plan.load.with_more(count, sum(context for _, _, context in offers[:count]))
        return [to_draft(root) for root in plan.roots]

    def learn(self, plan: Plan, tokens: Sequence[Sequence[int]], times: Times | None) -> None:
        """`tokens` are the target's, for each bid. A step has no `times` if they say nothing about later ones."""
        for bid, root, own in zip(plan.bids, plan.roots, tokens, strict=True):
            self._trust_of(bid.cache_salt).learn(root, own, plan.age)
        self._sizes.record(plan.load.rows, times.recording if times else 0)
        self._unreviewed.append((plan, tokens, times))

    def learn_prefill(self, load: Load, times: Times | None) -> None:
        """From a step without a plan. Only one of some length tells what a row's arithmetic costs."""
        self._review_at = self._rest_until = 0  # a request has come
        if times and load.rows >= _TELLING_PREFILL_ROWS:
            self._digest()
            self.costs.record(load, times.target, is_prefill=True)

    def as_json(self) -> list[Any]:
        """What is worth keeping for a later run: only costs and counts, and no trust that was earned under a salt."""
        self._digest()
        sources = [source.as_json() for source in self._sources]
        return [self.costs.belief.mean.tolist(), sources, self._unsalted_trust.as_json()]

    def recall(self, kept: Sequence[Any]) -> None:
        """Before the first step."""
        costs, sources, trust = kept
        self.costs.belief.recall(costs)
        for source, own in zip(self._sources, sources, strict=True):
            source.recall(own)
        self._unsalted_trust.recall(trust)
        self._trials.is_first_run = False

    def _review(self, crowd: Crowd) -> Course:
        """Settles the course of the next steps. Returns this step's, which may be a trial."""
        self._digest()
        num_steps = self.num_steps - self._reviewed_at
        self._trials.save(num_steps, self._plain_cost)
        for source in self._sources:
            for band in set(crowd.bands):
                source.supplies[band].age(num_steps)

        most_rows = MAX_TREE_TOKENS * crowd.num_decoding
        row_costs = self.costs.of_more_rows(crowd.load, most_rows)
        outlook = Outlook(crowd, self.costs, self._sources, self._guides)
        depths, rate = outlook.best(self._course.depths, row_costs[: crowd.spare_rows + 1])
        num_prefilled = crowd.load.rows - crowd.num_decoding
        if crowd.num_decoding > _FEW_REQUESTS and num_prefilled >= _LONG_PREFILL_ROWS:
            depths = (0,) * len(depths)
        self._course = Course(depths, rate, row_costs)
        trial = None
        if crowd.bands and not num_prefilled:
            trial = self._trials.next(outlook, self._course, partial(self.costs.of_more_rows, crowd.load, most_rows))

        self._plain_cost = outlook.plain_cost
        self._reviewed = crowd
        self._reviewed_at = self.num_steps
        interval = min(1 + self.num_steps // 4, _MOST_STEPS_TO_REVIEW) if any(depths) else _RESTING_STEPS_TO_REVIEW
        self._review_at = self.num_steps + (1 if trial and (trial.probed is not None or not any(depths)) else interval)
        self._rest_until = 0 if any(depths) or crowd.num_guided or num_prefilled else self._review_at
        return trial or self._course

    def _digest(self) -> None:
        for plan, tokens, times in self._unreviewed:
            self._count_supplies(plan, tokens)
            if not times:
                continue
            num_prefilled = plan.crowd.load.rows - plan.crowd.num_decoding
            if 0 < num_prefilled < _TELLING_PREFILL_ROWS:
                continue
            self.costs.record(plan.load, times.target, is_prefill=bool(num_prefilled), age=plan.age)
            for drafter, (source, seconds) in enumerate(zip(self._sources, times.drafters, strict=True)):
                if not num_prefilled and (count := sum(bid.drafts[drafter] is not None for bid in plan.bids)):
                    source.costs.record(plan.depths[drafter], count, seconds / self.costs.slowness)
        self._unreviewed.clear()

    def _count_supplies(self, plan: Plan, tokens: Sequence[Sequence[int]]) -> None:
        for bid, root, nodes, own in zip(plan.bids, plan.roots, plan.likely, tokens, strict=True):
            supplies = [source.supplies[bid.band] for source in self._sources]
            for node in nodes:
                total = sum(node.claims.values())
                for source, claim in node.claims.items():
                    (supplies[source] if source >= 0 else self._guides).count(node.depth, node.chance, claim / total)
            if bid.scout or bid.predicted is not NO_DRAFT:
                self._guides.count_draft()
            for drafter, draft in enumerate(bid.drafts):
                if draft is not None:
                    guesses = [node for node in root.children.values() if drafter in node.claims]
                    hit = any(node.token == own[0] for node in guesses)
                    due = sum(node.chance for node in guesses)
                    supplies[drafter].count_draft(hit, due)
                    if drafter == plan.probed:
                        self._trials.reward(hit - due)
                    if hit and len(plan.bids) == 1:
                        self._trials.reward_early_hit()
        self._guides.settle(MAX_TREE_TOKENS, plan.least_chance)
        for asked, depth in zip(self._sources, plan.depths, strict=True):
            for supply in asked.supplies:
                supply.settle(depth, plan.least_chance)


def _is_alike(crowd: Crowd, other: Crowd | None) -> bool:
    return (
        other is not None
        and (crowd.load.rows, crowd.num_decoding) == (other.load.rows, other.num_decoding)
        and (crowd.bands, crowd.num_guided) == (other.bands, other.num_guided)
    )
