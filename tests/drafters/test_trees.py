"""A tree's nodes against the reference packages, which know only chains."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from foredraft import SamplingParams
from foredraft.cache.model import ModelCache
from foredraft.core.batch import CONTEXT, Batch, Span, chain_parents
from foredraft.core.config import EngineConfig
from foredraft.drafters.protocol import DraftQuery
from foredraft.drafters.trees import grow
from foredraft.engine.loading import load
from foredraft.ops.cpu import CpuOps
from foredraft.sampling.draw import Draw, Rules
from foredraft.sampling.sampler import Sampler
from tests.drafters.test_speculators import SELECTOR, block_logits, eagle_logits
from tests.support import tiny
from tests.support.engines import greedy, logits_in_chunks
from tests.support.families import saved, speculator
from tests.support.strategies import path_to

DEPTH, LEAST_CHANCE = 3, 1e-4
METHODS = {
    "dflash": {},
    "dflash2": SELECTOR,
    "dspark": {"markov_rank": 7, "markov_head_type": "rnn", "draft_vocab_size": 90},
    "eagle3": {"draft_vocab_size": 90},
}


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_each_nodes_children_are_the_references_best_after_its_path(tiny_llama, tmp_path, method):
    target = tiny.target()
    model = speculator(method, target, **METHODS[method])
    loaded = load(EngineConfig(model=tiny_llama, drafter=saved(model, tmp_path), draft_weights="fp32"))
    (drafter,), ops, queries = loaded.drafters, loaded.target.ops, []
    cache = ModelCache(ops, drafter.cache_shape, 4, 2)
    for id, tokens in enumerate([tiny.random_tokens(31, 0), tiny.random_tokens(9, 1)]):
        span = Span(id, tokens[:-1], chain_parents(len(tokens) - 1), 0, [2 * id, 2 * id + 1])
        drafter.observe(Batch.of([span]), logits_in_chunks(loaded.target, tokens[:-1], 99, drafter.taps)[1], cache)
        queries.append(DraftQuery(id, tokens, span.pages, DEPTH, Rules(greedy(9), 0), least_chance=LEAST_CHANCE))
    ids = torch.arange(model.draft_vocab_size) + (model.d2t if model.use_draft_vocab else 0)
    reference = eagle_logits if method == "eagle3" else block_logits
    for query, tree in zip(
        queries, drafter.propose(queries, cache, Sampler(ops, tiny.VOCAB_SIZE, coupled=True)), strict=True
    ):
        assert tree.depth == DEPTH
        assert len(set(tree.parents)) > (DEPTH - 1 if method == "eagle3" else 2 * DEPTH)
        for parent in set(tree.parents):
            path = [] if parent == CONTEXT else [tree.tokens[node] for node in path_to(tree.parents, parent)]
            logits = reference(target, model, query.tokens, (path + [0] * DEPTH)[:DEPTH])[len(path)]
            children = [node for node, above in enumerate(tree.parents) if above == parent]
            chances, columns = logits.softmax(0).topk(len(children))
            assert [tree.tokens[node] for node in children] == ids[columns].tolist()
            assert [tree.chances[node] for node in children] == pytest.approx(chances.tolist(), rel=0.01)


@pytest.mark.parametrize("least_chance", [None, 0.01])
@pytest.mark.parametrize("temperatures", [(0, 0, 0), (0.7, 0, 1.2)])
def test_filling_all_levels_at_once_gives_the_drafts_of_extending_each(least_chance, temperatures, monkeypatch):
    monkeypatch.setattr("foredraft.drafters.chains._SCORES_AT_ONCE", 300)
    sampler, ids = Sampler(CpuOps(1), 200, coupled=True), np.arange(0, 200, 2)
    queries = [
        DraftQuery(id, [1] * (3 + id), [], depth, Rules(SamplingParams(temperature=heat, seed=id), 0))
        for id, (depth, heat) in enumerate(zip((4, 1, 6), temperatures, strict=True))
    ]
    queries = [replace(query, least_chance=least_chance) for query in queries]
    logits = 4 * torch.randn(4 + 1 + 6, len(ids), generator=torch.Generator().manual_seed(0))
    filled, extended = (grow(queries, sampler, branching=True) for _ in range(2))
    filled.fill(logits, ids)
    for depth, active in extended.steps():
        extended.extend(logits[[(0, 4, 5)[index] + depth for index in active]], ids)
    assert filled.drafts() == extended.drafts()
    assert max(draft.depth for draft in filled.drafts()) >= 4


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5, "top_k": 9}, {"temperature": 0, "presence_penalty": 2.0}])
def test_with_the_targets_logits_the_first_guess_is_the_targets_draw(options):
    sampler, logits = Sampler(CpuOps(1), 30, coupled=True), np.random.default_rng(0).normal(size=(200, 30))
    draws = [Draw(Rules(SamplingParams(seed=seed, **options), 1), [1, 2, 3], [seed % 30]) for seed in range(200)]
    tokens, chances = sampler.rank(logits.astype(np.float32), draws, None, 4)
    assert [row[0] for row in tokens] == sampler.choose(logits.astype(np.float32), draws)
    assert all(row == sorted(row, reverse=True) and 0 < sum(row) < 1.001 for row in chances)
