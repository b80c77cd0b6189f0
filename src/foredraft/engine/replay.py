"""The target writes greedy replies once, and any drafter can then be tried on them."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.core.batch import Batch, Span, chain_parents, num_matching, pages_for
from foredraft.core.positions import TEXT_ONLY, Timeline
from foredraft.core.repetition import loop_start
from foredraft.core.request import SamplingParams
from foredraft.drafters.protocol import Drafter, DraftQuery
from foredraft.drafters.recorder import Recorder
from foredraft.engine.core import Engine
from foredraft.engine.limits import Limits
from foredraft.ops.device import put
from foredraft.sampling.draw import Rules
from foredraft.sampling.sampler import Sampler
from foredraft.target.decoder import Target

GREEDY = SamplingParams(temperature=0, repetition_penalty=1)
LEAST_GAIN = 0.01  # of the accept length
MIN_REPLIES = 4  # for a gain to be told from chance

_MIN_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Transcript:
    tokens: list[int]  # of the prompt, and of the reply up to where it starts to loop
    num_prompt_tokens: int
    looped: bool
    taps: list[int]
    states: Tensor  # [tokens read, taps, hidden_size]
    timeline: Timeline = TEXT_ONLY


def steps_taken(counts: Sequence[int | None]) -> Iterator[tuple[int, int]]:
    """The anchor and the tokens gained of each step through a reply, from the right guesses at all of its anchors."""
    anchor = 0
    while anchor < len(counts):
        gain = min(1 + (counts[anchor] or 0), len(counts) - anchor)
        yield anchor, gain
        anchor += gain


@dataclass(frozen=True)
class Acceptance:
    """For each reply and each of its tokens as the anchor: how many drafted tokens were right, or None for no draft."""

    counts: list[list[int | None]]

    @property
    def accept_length(self) -> float:
        """As the engine would get it, on the steps that carry a draft."""
        gains = [gain for own in self.counts for anchor, gain in steps_taken(own) if own[anchor] is not None]
        return sum(gains) / len(gains) if gains else 1.0

    @property
    def tokens_per_step(self) -> float:
        """As the engine reports it: a step with no draft counts too."""
        return Acceptance([[count or 0 for count in counts] for counts in self.counts]).accept_length

    @property
    def totals(self) -> list[int]:
        """Right tokens in each reply, over all anchors. It is the steadier figure for comparing two drafters."""
        return [sum(count or 0 for count in counts) for counts in self.counts]

    @property
    def num_anchors(self) -> int:
        return sum(map(len, self.counts))

    @property
    def hits(self) -> set[tuple[int, int]]:
        """The replies and anchors at which the first guess was right."""
        return {(reply, anchor) for reply, own in enumerate(self.counts) for anchor, count in enumerate(own) if count}

    @property
    def tokens_per_anchor(self) -> float:
        return 1 + sum(self.totals) / max(1, self.num_anchors)


def compare(found: Acceptance, configured: Acceptance, least_gain: float = LEAST_GAIN) -> tuple[float, bool]:
    """The gain, and whether it is clear. Anchors in a reply are not independent, so the error is taken over replies."""
    differences = [new - old for new, old in zip(found.totals, configured.totals, strict=True)]
    gain = sum(differences) / max(1, configured.num_anchors + sum(configured.totals))
    if len(differences) < MIN_REPLIES:
        return gain, False
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return gain, gain >= least_gain and statistics.mean(differences) > _MIN_STANDARD_ERRORS * standard_error


class Transcriber:
    def __init__(self, target: Target, tokenizer: Tokenizer, limits: Limits, taps: Sequence[int]) -> None:
        """`taps` must hold those of every drafter to be measured."""
        self._taps = sorted({0, *taps})
        self._recorder = Recorder(self._taps, torch.float32)
        plain = replace(limits, draft_tokens=0, planned=False)
        self.engine = Engine(target, tokenizer, [self._recorder], plain)

    def answer(
        self, prompts: Sequence[list[int]], max_tokens: int, min_tokens: int = 0, timelines: Sequence[Timeline] = ()
    ) -> list[Transcript]:
        """`timelines` are those of the prompts, if any has images."""
        params = replace(GREEDY, max_tokens=max_tokens, min_tokens=min_tokens)
        shown = zip(prompts, timelines or [TEXT_ONLY] * len(prompts), strict=True)
        replies = [self.engine.submit(prompt, params, timeline) for prompt, timeline in shown]
        while not self.engine.scheduler.idle:
            self.engine.step()
        transcripts = []
        for prompt, reply in zip(prompts, replies, strict=True):
            end = loop_start(reply.token_ids)
            states = self._recorder.take(reply.request.id).unflatten(1, (len(self._taps), -1))
            tokens = prompt + reply.token_ids[:end]
            timeline = reply.request.timeline
            transcripts.append(Transcript(tokens, len(prompt), end is not None, self._taps, states, timeline))
        return transcripts


def replay(target: Target, transcripts: Sequence[Transcript], drafter: Drafter, draft_tokens: int) -> Acceptance:
    sizes = [pages_for(len(transcript.tokens) + draft_tokens) for transcript in transcripts]
    pages = [list(range(end - size, end)) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]
    cache = ModelCache(target.ops, drafter.cache_shape, sum(sizes), len(sizes))
    sampler = Sampler(target.ops, target.spec.vocab_size, coupled=True)
    rules = Rules(GREEDY, 0)
    counts: list[list[int | None]] = [[] for _ in transcripts]
    for step in range(max(len(each.tokens) - each.num_prompt_tokens - 1 for each in transcripts)):
        spans = []
        states = []
        queries = []
        for id, each in enumerate(transcripts):
            if (anchor := each.num_prompt_tokens + step) < len(each.tokens) - 1:
                first = anchor - 1 if step else 0
                parents = chain_parents(anchor - first)
                spans.append(Span(id, each.tokens[first:anchor], parents, first, pages[id], each.timeline))
                states.append(each.states[first:anchor, [each.taps.index(tap) for tap in drafter.taps]].flatten(1))
                queries.append(DraftQuery(id, each.tokens[: anchor + 1], pages[id], draft_tokens, rules, each.timeline))
        drafter.observe(Batch.of(spans), put(torch.cat(states), target.ops.device) if drafter.taps else None, cache)
        for query, draft in zip(queries, drafter.propose(queries, cache, sampler), strict=True):
            num_right = num_matching(draft.tokens, transcripts[query.request_id].tokens[len(query.tokens) :])
            counts[query.request_id].append(num_right if draft.tokens else None)
    for id in range(len(transcripts)):
        drafter.release(id)
    return Acceptance(counts)
