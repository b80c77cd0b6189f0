"""Ways to drive an engine, and a drafter that knows the answer."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from foredraft import SamplingParams
from foredraft.cache.shapes import NO_CACHE
from foredraft.core.batch import CONTEXT, Batch, Draft, Span, chain_parents, pages_for
from foredraft.core.config import EngineConfig
from foredraft.core.positions import TEXT_ONLY
from foredraft.engine.loading import load
from foredraft.engine.planning.trials import Course
from tests.support.tiny import other_than

REAL_CONFIGS = Path(__file__).parents[1] / "data" / "configs"
SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"


def greedy(max_tokens, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **options)


@cache
def loaded_target(folder, **options):
    return load(EngineConfig(model=folder, drafter="none", **options))


def engine_with(loaded, drafter=None, draft_tokens=0, **options):
    """A new engine over weights that are already loaded."""
    return replace(
        loaded,
        config=replace(loaded.config, **{"prefix_cache_bytes": 0} | options),
        drafters=drafter if isinstance(drafter, list) else [drafter] * (drafter is not None),
        draft_tokens=0 if draft_tokens == "auto" else draft_tokens,
        planned=draft_tokens == "auto",
    ).engine()


def charge_for_rows(engine):
    """Give it a clock on which a pass takes a second, and a quarter more for each row."""
    now, commit = [0.0], engine.cache.commit

    def charging(spans, paths):
        now[0] += 1 + sum(len(span.tokens) for span in spans) / 4
        commit(spans, paths)

    engine.clock, engine.cache.commit = lambda: now[0], charging


def with_free_rows(engine):
    """Every row is worth having, so that even a random drafter's trees are verified."""
    planner = engine.drafting.planner
    course = Course(tuple(drafter.max_depth for drafter in engine.drafters), 0, np.zeros(engine.limits.max_rows))
    planner._review = lambda crowd: course
    return engine


def drain(engine):
    while not engine.scheduler.idle:
        engine.step()


def complete(engine, prompts, params):
    replies = [engine.submit(prompt, params) for prompt in prompts]
    drain(engine)
    return [reply.completion(index) for index, reply in enumerate(replies)]


class OracleDrafter:
    """Replays known sequences. `shape` turns the true continuation into a draft, and may spoil it."""

    taps = (1,)
    cache_shape = NO_CACHE
    max_depth = 7

    def __init__(self, sequences, shape=Draft.chain):
        self.sequences = sequences
        self.shape = shape
        self.observed = {}
        self.features = {}
        self.released = []

    def observe(self, rows, features, cache):
        assert len(features) == len(rows.tokens)
        for span, start in zip(rows.spans, rows.row_starts, strict=False):
            if span.num_cached == 0:  # perhaps again, after a preemption
                self.observed[span.request_id], self.features[span.request_id] = [], []
            seen = self.observed[span.request_id]
            assert span.num_cached == len(seen)
            seen += span.tokens
            self.features[span.request_id].append(features[start : start + len(span.tokens)].clone())

    def propose(self, queries, cache, sampler):
        drafts = []
        for query in queries:
            known = list(query.tokens)
            assert self.observed[query.request_id] == known[:-1]
            sequence = next(sequence for sequence in self.sequences if sequence[: len(known)] == known)
            draft = self.shape((sequence[len(known) :] + [0] * query.max_tokens)[: query.max_tokens])
            drafts.append(Draft(draft.tokens[: query.max_tokens], draft.parents[: query.max_tokens]))
        return drafts

    def release(self, request_id):
        self.released.append(request_id)


def wrong_at(position):
    return lambda truth: Draft.chain([other_than(token) if i == position else token for i, token in enumerate(truth)])


def on_the_second_branch(truth):
    first, second = [*truth, 0][:2]
    return Draft([other_than(first), second, first, other_than(second), second], [CONTEXT, 0, CONTEXT, 2, 2])


def logits_in_chunks(target, tokens, chunk, taps=(), timeline=TEXT_ONLY):
    pages = list(range(pages_for(len(tokens)), 0, -1))
    cache, outputs = target.new_cache(len(pages) + 1, 1), []
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        batch = Batch.of([Span(0, part, chain_parents(len(part)), start, pages, timeline)])
        outputs.append(target.forward(batch, cache, taps))
    features = torch.cat([output.features for output in outputs]) if taps else None
    return torch.cat([target.device_logits(output.hidden) for output in outputs]), features
