"""The drafters' side of a step: asking for drafts, and showing them what was committed."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.cache.shapes import NO_CACHE
from foredraft.core.batch import PAGE_SIZE, Draft, Span, chain_parents
from foredraft.drafters import prediction
from foredraft.drafters.protocol import Drafter, DraftQuery, Learner, Lesson
from foredraft.engine.following import Follower
from foredraft.engine.health import DraftHealth
from foredraft.engine.limits import Limits
from foredraft.engine.planning.candidates import NO_DRAFT, merge, to_draft
from foredraft.engine.planning.costs import Load
from foredraft.engine.planning.planner import Bid, Plan, Planner
from foredraft.engine.step import Outcome, Part, Rows, TargetPass, select
from foredraft.sampling.sampler import Sampler

MAX_TREE_TOKENS = 63


@dataclass(frozen=True, slots=True)
class Offer:
    """One drafter's guesses in a step."""

    follower: Follower
    drafts: Mapping[int, Draft]  # by request id; none if it rests
    seconds: float = 0.0  # that resting would have spared

    def with_more(self, seconds: float) -> "Offer":
        return replace(self, seconds=self.seconds + seconds)


@dataclass(frozen=True, slots=True)
class Proposal:
    drafts: Mapping[int, Draft]  # what the target is to verify, by the id of each request that has room for a draft
    offers: Sequence[Offer]  # one from each drafter
    plan: Plan | None = None
    made_at: float = 0.0


class Drafting:
    def __init__(self, drafters: Sequence[Drafter], caches: Sequence[ModelCache], sampler: Sampler, limits: Limits):
        self._taps = list(drafters[0].taps) if drafters else []
        self._taps += sorted({tap for drafter in drafters for tap in drafter.taps} - set(self._taps))
        self.followers = [Follower(*each, self._taps) for each in zip(drafters, caches, strict=True)]
        self.planner = Planner([each.max_depth for each in drafters]) if limits.planned else None
        self.clock: Callable[[], float] = time.perf_counter
        self._learners = [drafter for drafter in drafters if isinstance(drafter, Learner)]
        self._sampler = sampler
        self._limits = limits
        self._nothing = Proposal({}, [Offer(follower, {}) for follower in self.followers])
        # A lookup has no weights to be wrong, and a planner stops paying for one that finds little.
        judged = [each for each in self.followers if not limits.planned or _has_weights(each.drafter)]
        self._healths = {follower: DraftHealth() for follower in judged}

    def max_draft_tokens(self, speculate: bool, has_prediction: bool) -> int:
        if self.planner:
            return MAX_TREE_TOKENS if speculate or has_prediction else 0
        predicted = min(prediction.MAX_DRAFT_TOKENS, self._limits.max_rows - 1) if has_prediction else 0
        return max(predicted, self._limits.draft_tokens * len(self.followers) if speculate else 0)

    def taps(self, parts: Sequence[Part]) -> Sequence[int]:
        return self._taps if any(part.reply.request.speculate for part in parts) else ()

    def propose(self, parts: Sequence[Part]) -> Proposal:
        with_room = [part for part in parts if part.work.max_depth]
        if not with_room:
            return self._nothing
        if self.planner:
            return self._plan_trees(self.planner, parts, with_room)
        return self._draft_chains(with_room)

    def observe(self, proposal: Proposal, outcomes: Sequence[Outcome], features: Tensor | None) -> list[Offer]:
        """Show the drafters the committed rows, which may wait for one that rests. Returns the offers at full cost."""
        followed = [outcome for outcome in outcomes if outcome.rows.reply.request.speculate]
        if not followed:
            return list(proposal.offers)
        resting = [offer.follower for offer in proposal.offers if proposal.plan and not offer.drafts]
        for outcome in followed:
            own = None if features is None else select(features, [outcome.rows.start + row for row in outcome.path])
            if own is not None and resting and len(outcomes) > 1:
                own = own.clone()  # a view would keep the whole pass alive while it waits
            span = _committed(outcome)
            for follower in self.followers:
                follower.add(span, own)
        everyone = [outcome.rows.span.request_id for outcome in followed]
        due = [outcome.rows.span.request_id for outcome in followed if _cannot_wait(outcome.rows)]
        offers = []
        for offer in proposal.offers:
            started = self.clock()
            offer.follower.catch_up(due if offer.follower in resting else everyone)
            resting_would_spare_it = offer.drafts and not due
            offers.append(offer.with_more(self.clock() - started) if resting_would_spare_it else offer)
        return offers

    def teach(self, target_pass: TargetPass) -> None:
        """Before the replies are extended."""
        if not self._learners:
            return
        lessons = [
            Lesson(rows.reply.request.learning_salt, rows.walk)
            for rows in target_pass.requests
            if rows.walk and rows.reply.request.speculate
        ]
        is_whole = len(target_pass.logits) == sum(walk.num_rows for walk in target_pass.walks)
        for learner in self._learners if lessons else ():
            learner.learn(lessons, target_pass.logits if is_whole else target_pass.logits[:0])

    def learn(
        self,
        proposal: Proposal,
        offers: Sequence[Offer],
        requests: Sequence[Rows],
        pass_seconds: float | None,
        *,
        timed: bool,
    ) -> None:
        """From the target's tokens, and from the step's times unless they say nothing about later steps."""
        if not proposal.drafts:
            return
        walks = {rows.span.request_id: rows.walk for rows in requests if rows.walk}
        for offer in offers:
            if health := self._healths.get(offer.follower):
                for id, draft in offer.drafts.items():
                    if draft.tokens or _has_weights(offer.follower.drafter):
                        health.record(1 + draft.num_right(walks[id].tokens), walks[id].rules.temperature)
        if self.planner and proposal.plan:
            efforts = [(offer.seconds, len(offer.drafts) if timed else 0) for offer in offers]
            self.planner.learn(proposal.plan, [walks[id].tokens for id in proposal.drafts], efforts, pass_seconds)

    def is_torn(self, request_id: int) -> bool:
        """Whether a drafter was interrupted while it took in this request's rows."""
        return any(request_id in follower.torn for follower in self.followers)

    def release(self, request_id: int) -> None:
        for follower in self.followers:
            follower.release(request_id)

    def _draft_chains(self, parts: Sequence[Part]) -> Proposal:
        """A request's own prediction drafts wherever it has found its place, and the drafters elsewhere."""
        drafts = {part.work.request.id: _predicted(part) for part in parts}
        unpredicted = [part for part in parts if not drafts[part.work.request.id].tokens]
        offers = [self._ask(follower, unpredicted, self._limits.draft_tokens) for follower in self.followers]
        for part in unpredicted:
            drafts[part.work.request.id] = _united(_offered(offers, part), part.work.max_draft_tokens)
        return Proposal(drafts, offers)

    def _plan_trees(self, planner: Planner, parts: Sequence[Part], with_room: Sequence[Part]) -> Proposal:
        predictions = {part.work.request.id: _predicted(part) for part in with_room}
        plan = planner.begin(_load(parts), sum(not part.is_prefill for part in parts))
        offers = [
            self._ask(follower, with_room, depth, plan.least_chance)
            for follower, depth in zip(self.followers, plan.depths, strict=True)
        ]
        started = self.clock()
        bids = [_bid(part, offers, predictions[part.work.request.id]) for part in with_room]
        chosen = planner.select(plan, bids, max(part.work.spare_rows for part in parts))
        offers = _charged(offers, self.clock() - started)
        return Proposal(dict(zip(predictions, chosen, strict=True)), offers, plan, made_at=self.clock())

    def _ask(self, follower: Follower, parts: Sequence[Part], depth: int, least_chance: float | None = None) -> Offer:
        queries = [_query(part, depth, least_chance) for part in parts if depth and part.work.request.speculate]
        if not queries:
            return Offer(follower, {})
        ids = [query.request_id for query in queries]
        follower.catch_up(ids)
        started = self.clock()
        drafts = follower.drafter.propose(queries, follower.cache, self._sampler)
        return Offer(follower, dict(zip(ids, drafts, strict=True)), self.clock() - started)


def _has_weights(drafter: Drafter) -> bool:
    return bool(drafter.taps) or drafter.cache_shape != NO_CACHE


def _predicted(part: Part) -> Draft:
    if not part.reply.prediction:
        return NO_DRAFT
    request = part.work.request
    return part.reply.prediction.propose(request.tokens, part.work.max_depth, request.num_prompt_tokens)


def _query(part: Part, depth: int, least_chance: float | None) -> DraftQuery:
    request = part.work.request
    return DraftQuery(
        request_id=request.id,
        tokens=request.tokens,
        pages=request.pages,
        max_tokens=min(depth, part.work.max_depth),
        rules=part.reply.rules,
        timeline=request.timeline,
        least_chance=least_chance,
        salt=request.learning_salt,
        quotable=part.reply.extras.quotable,
    )


def _offered(offers: Sequence[Offer], part: Part) -> list[Draft]:
    return [offer.drafts.get(part.work.request.id, NO_DRAFT) for offer in offers]


def _united(chains: Sequence[Draft], max_tokens: int) -> Draft:
    """A lone chain stays as it is, with the probabilities that the ratio rule needs."""
    given = [chain for chain in chains if chain.tokens]
    if len(given) <= 1:
        return given[0] if given else NO_DRAFT
    tree = to_draft(merge(given, verified=True))
    return Draft(tree.tokens[:max_tokens], tree.parents[:max_tokens])


def _load(parts: Sequence[Part]) -> Load:
    """Of the pass without any draft."""
    rows = context_tokens = attended_tokens = 0
    for part in parts:
        work = part.work
        rows += work.num_tokens
        context_tokens += work.request.num_cached
        attended_tokens += work.num_tokens * work.request.num_cached
    return Load(rows, context_tokens, attended_tokens)


def _bid(part: Part, offers: Sequence[Offer], predicted: Draft) -> Bid:
    guide = part.reply.rules.guide
    return Bid(
        drafts=_offered(offers, part),
        max_tokens=part.work.max_draft_tokens,
        context_tokens=part.work.request.num_cached,
        temperature=part.reply.rules.temperature,
        cache_salt=part.work.request.cache_salt,
        predicted=predicted,
        scout=guide.scout() if guide else None,
        max_depth=part.work.max_depth,
    )


def _charged(offers: Sequence[Offer], choosing_seconds: float) -> list[Offer]:
    """Each drafter pays for the planner's time by the tokens that it offered."""
    sizes = [sum(len(draft.tokens) for draft in offer.drafts.values()) for offer in offers]
    return [
        offer.with_more(choosing_seconds * size / sum(sizes)) if size else offer
        for offer, size in zip(offers, sizes, strict=True)
    ]


def _committed(outcome: Outcome) -> Span:
    span = outcome.rows.span
    tokens = [span.tokens[row] for row in outcome.path]
    return Span(span.request_id, tokens, chain_parents(len(tokens)), span.num_cached, span.pages, span.timeline)


def _cannot_wait(rows: Rows) -> bool:
    """A resting drafter takes in a prompt at once, and a reply's rows before their page is shared or given back."""
    request = rows.reply.request
    turns_page = (rows.span.num_cached - 1) // PAGE_SIZE != (request.num_cached - 1) // PAGE_SIZE
    return turns_page or rows.span.num_certain > 1 or not rows.reply.steps or request.num_cached in request.pauses
