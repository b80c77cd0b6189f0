"""The drafters' side of a step: asking for drafts, and showing them what was committed."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.cache.shapes import NO_CACHE
from foredraft.core.batch import PAGE_SIZE, Draft, Span, chain_parents
from foredraft.core.recording import OVERHEAD
from foredraft.drafters import prediction
from foredraft.drafters.protocol import Drafter, DraftQuery, Learner, Lesson
from foredraft.engine.following import Committed, Follower, LazyFollower, can_be_lazy
from foredraft.engine.health import DraftHealth
from foredraft.engine.limits import Limits
from foredraft.engine.planning.build import build_of
from foredraft.engine.planning.candidates import NO_DRAFT, merge, to_draft
from foredraft.engine.planning.costs import Load
from foredraft.engine.planning.memory import PlanMemory
from foredraft.engine.planning.outlook import Crowd
from foredraft.engine.planning.planner import MAX_TREE_TOKENS, Bid, Plan, Planner, Times
from foredraft.engine.planning.source import Source
from foredraft.engine.planning.trust import band_of
from foredraft.engine.planning.urgency import steps_left
from foredraft.engine.step import Outcome, Part, Rows, TargetPass, select
from foredraft.ops.device import HOST
from foredraft.sampling.sampler import Sampler
from foredraft.target.decoder import Target

_PLANNING_FACTOR = 2  # learning from a step takes the planner about as long as choosing its rows


@dataclass(slots=True)
class Offer:
    """One drafter's guesses in a step."""

    follower: Follower
    drafts: Mapping[int, Draft]  # by request id; none if it rests
    seconds: float = 0.0  # that resting would have spared

    def charge(self, seconds: float) -> None:
        if self.drafts:
            self.seconds += seconds


@dataclass(slots=True)
class Proposal:
    drafts: Mapping[int, Draft]  # what the target is to verify, by the id of each request that has room for a draft
    offers: Sequence[Offer]  # one from each drafter
    plan: Plan | None = None
    all_rest: bool = False  # by the planner's choice
    prefill: Load | None = None  # of a pass that has one and no plan
    made_at: float = 0.0
    recording_before: float = 0.0  # seconds


class Drafting:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        caches: Sequence[ModelCache],
        sampler: Sampler,
        limits: Limits,
        target: Target,
    ) -> None:
        self._taps = list(drafters[0].taps) if drafters else []
        self._taps += sorted({tap for drafter in drafters for tap in drafter.taps} - set(self._taps))
        may_put_off = limits.planned and target.ops.device == HOST  # a GPU reads rows in no time, and has no room
        self.followers = [
            (LazyFollower if may_put_off and can_be_lazy(drafter) else Follower)(drafter, cache, self._taps)
            for drafter, cache in zip(drafters, caches, strict=True)
        ]
        sources = (Source(each.max_depth, has_weights=_has_weights(each)) for each in drafters)
        self.planner = Planner(list(sources), build_of(target)) if limits.planned else None
        self.memory: PlanMemory | None = None
        self.others_wait = False  # for a seat
        self.clock: Callable[[], float] = _time_but_for_recordings
        self._sampler = sampler
        self._limits = limits
        self._nothing = Proposal({}, [Offer(follower, {}) for follower in self.followers])
        self._rest = replace(self._nothing, all_rest=True)
        self._learners = {each: each.drafter for each in self.followers if isinstance(each.drafter, Learner)}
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

    @property
    def rests(self) -> bool:
        """Whether the next step needs no plan, and no room for drafts."""
        return self.planner is not None and self.planner.rests

    def propose(self, parts: Sequence[Part]) -> Proposal:
        planner = self.planner
        if planner and planner.rests and not any(part.is_prefill for part in parts):
            planner.rest(len(parts))
            return self._rest
        with_room = [part for part in parts if part.work.max_depth]
        if not planner:
            return self._draft_chains(with_room) if with_room else self._nothing
        if with_room:
            return self._stamped(self._plan_trees(planner, parts, with_room))
        if any(part.is_prefill for part in parts):
            return self._stamped(replace(self._rest if planner.rests else self._nothing, prefill=_load(parts)))
        return self._nothing

    def teach(self, proposal: Proposal, target_pass: TargetPass) -> None:
        """Before the replies are extended."""
        if not self._learners or proposal.all_rest:
            return
        lessons = [
            Lesson(rows.reply.request.learning_salt, rows.walk)
            for rows in target_pass.requests
            if rows.walk and rows.reply.request.speculate
        ]
        is_whole = len(target_pass.logits) == sum(walk.num_rows for walk in target_pass.walks)
        for offer in proposal.offers if lessons else ():
            if learner := self._learners.get(offer.follower):
                started = self.clock()
                learner.learn(lessons, target_pass.logits if is_whole else target_pass.logits[:0])
                offer.charge(seconds := self.clock() - started)
                proposal.made_at += seconds  # they are no part of the pass

    def time_pass(self, proposal: Proposal) -> Times | None:
        """Right after the target has committed it. None if no planner wants to know."""
        if not (proposal.plan or proposal.prefill):
            return None
        return Times(self.clock() - proposal.made_at, OVERHEAD.seconds - proposal.recording_before)

    def observe(self, proposal: Proposal, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        """Show the drafters the committed rows, which may wait for one that rests."""
        followed = [outcome for outcome in outcomes if outcome.rows.reply.request.speculate]
        if not followed:
            return
        # A view that waits keeps its whole pass alive, which matters if most of that is another's prompt or draft.
        copied = features is not None and 1 < len(outcomes) < len(features) // 2
        chains = [_committed(outcome, features, copied=copied) for outcome in followed]
        due = [each.rows.span.request_id for each in followed if not self.planner or _cannot_wait(each.rows)]
        for follower in self.followers:
            follower.add(chains)
        for offer in proposal.offers:
            if offer.drafts or due:
                started = self.clock()
                offer.follower.follow(list(offer.drafts), due)
                offer.charge(self.clock() - started if offer.drafts.keys() >= set(due) else 0)

    def learn(self, proposal: Proposal, requests: Sequence[Rows], times: Times | None) -> None:
        """From the target's tokens, and from the step's times unless they say nothing about later steps."""
        if self.planner and proposal.prefill:
            self.planner.learn_prefill(proposal.prefill, times)
        if not proposal.drafts:
            return
        walks = {rows.span.request_id: rows.walk for rows in requests if rows.walk}
        for offer in proposal.offers:
            if health := self._healths.get(offer.follower):
                for id, draft in offer.drafts.items():
                    if draft.tokens or _has_weights(offer.follower.drafter):
                        health.record(1 + draft.num_right(walks[id].tokens), walks[id].rules.temperature)
        if self.planner and proposal.plan:
            times = times and replace(times, drafters=[offer.seconds for offer in proposal.offers])
            self.planner.learn(proposal.plan, [walks[id].tokens for id in proposal.drafts], times)

    def is_torn(self, request_id: int) -> bool:
        """Whether a drafter was interrupted while it took in this request's rows."""
        return any(request_id in follower.torn for follower in self.followers)

    def release(self, request_id: int) -> None:
        for follower in self.followers:
            follower.release(request_id)
        if self.memory:
            self.memory.keep_if_due()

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
        askable = [part for part in with_room if part.work.request.speculate]
        plan = planner.begin(self._crowd(parts, with_room, askable))
        offers = []
        for drafter, (follower, depth) in enumerate(zip(self.followers, plan.depths, strict=True)):
            asked = [askable[planner.num_steps % len(askable)]] if drafter == plan.probed else askable
            offers.append(self._ask(follower, asked, depth, plan.least_chance))
        started = self.clock()
        chosen = planner.select(plan, [_bid(part, offers, predictions[part.work.request.id]) for part in with_room])
        _charge_by_size(offers, _PLANNING_FACTOR * (self.clock() - started))
        return Proposal(dict(zip(predictions, chosen, strict=True)), offers, plan, all_rest=not any(plan.depths))

    def _crowd(self, parts: Sequence[Part], with_room: Sequence[Part], askable: Sequence[Part]) -> Crowd:
        requests = [part.work.request for part in askable]
        return Crowd(
            load=_load(parts),
            num_decoding=sum(not part.is_prefill for part in parts),
            bands=[band_of(part.reply.rules.temperature) for part in askable],
            spare_rows=max(part.work.spare_rows for part in with_room),
            num_guided=sum(map(_is_guided, with_room)),
            tokens_left=max((request.max_length - len(request.tokens) for request in requests), default=0),
            unread_rows=[follower.num_unread(requests) for follower in self.followers],
            others_wait=self.others_wait,
        )

    def _stamped(self, proposal: Proposal) -> Proposal:
        proposal.made_at = self.clock()
        proposal.recording_before = OVERHEAD.seconds
        return proposal

    def _ask(self, follower: Follower, parts: Sequence[Part], depth: int, least_chance: float | None = None) -> Offer:
        parts = [part for part in parts if part.work.request.speculate] if depth else ()
        if not parts:
            return Offer(follower, {})
        queries = [_query(part, depth, least_chance) for part in parts]
        ids = [query.request_id for query in queries]
        follower.prepare([part.work.request for part in parts])
        started = self.clock()
        drafts = follower.drafter.propose(queries, follower.cache, self._sampler)
        return Offer(follower, dict(zip(ids, drafts, strict=True)), self.clock() - started)


def _time_but_for_recordings() -> float:
    return time.perf_counter() - OVERHEAD.seconds


def _is_guided(part: Part) -> bool:
    return bool(part.reply.prediction or part.reply.rules.guide)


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
    return Load(rows, context_tokens, attended_tokens, len(parts))


def _bid(part: Part, offers: Sequence[Offer], predicted: Draft) -> Bid:
    request = part.work.request
    guide = part.reply.rules.guide
    return Bid(
        drafts=[offer.drafts.get(request.id) for offer in offers],
        max_tokens=part.work.max_draft_tokens,
        context_tokens=request.num_cached,
        band=band_of(part.reply.rules.temperature),
        cache_salt=request.cache_salt,
        predicted=predicted,
        scout=guide.scout() if guide else None,
        max_depth=part.work.max_depth,
        steps_left=steps_left(request, part.reply.steps),
    )


def _charge_by_size(offers: Sequence[Offer], planning_seconds: float) -> None:
    sizes = [sum(1 + len(draft.tokens) for draft in offer.drafts.values()) for offer in offers]
    for offer, size in zip(offers, sizes, strict=True):
        offer.charge(planning_seconds * size / max(sum(sizes), 1))


def _committed(outcome: Outcome, features: Tensor | None, *, copied: bool) -> Committed:
    span = outcome.rows.span
    if not span.num_tentative and (not copied or len(span.tokens) > 1):  # a rest's step should cost as little as it can
        return Committed(span, features, outcome.rows.start)
    tokens = [span.tokens[row] for row in outcome.path]
    chain = Span(span.request_id, tokens, chain_parents(len(tokens)), span.num_cached, span.pages, span.timeline)
    if features is None:
        return Committed(chain, None)
    own = select(features, [outcome.rows.start + row for row in outcome.path])
    return Committed(chain, own.clone() if copied else own)


def _cannot_wait(rows: Rows) -> bool:
    """A resting drafter takes in a prompt at once, and a reply's rows before their page is shared or given back."""
    request = rows.reply.request
    turns_page = (rows.span.num_cached - 1) // PAGE_SIZE != (request.num_cached - 1) // PAGE_SIZE
    return turns_page or rows.span.num_certain > 1 or not rows.reply.steps or request.num_cached in request.pauses
