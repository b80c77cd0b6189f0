"""Passes over persistent buffers. With a GPU they are real graphs."""

import pytest
import torch

from foredraft import SamplingParams
from foredraft.core.batch import Batch, Span, chain_parents
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from foredraft.ops.cuda import graphs
from foredraft.ops.cuda.backend import CudaOps
from foredraft.ops.protocol import run_directly
from tests.support import tiny
from tests.support.engines import greedy

SMALL = {"kv_cache_memory_bytes": 4_000_000, "max_num_seqs": 3}
NUM_TOKENS = 60 if torch.cuda.is_available() else 5  # the interpreter takes a second for a pass
REQUESTS = [
    (29, greedy(NUM_TOKENS, ignore_eos=True)),
    (4, SamplingParams(temperature=0.8, top_k=40, seed=3, max_tokens=NUM_TOKENS, ignore_eos=True)),
]


def passes():
    """Four passes that share a bucket, with other tokens, trees, pages, contexts and numbers of rows."""
    lengths = [0, 0, 0]
    for step, (sizes, pages) in enumerate([((9, 6), (0, 1)), ((5, 9), (1, 2)), ((8, 8), (2, 0)), ((5, 5), (0, 1))]):
        spans = []
        for size, id in zip(sizes, pages, strict=True):
            parents = [*chain_parents(size - 2), size - 4, size - 2 - step % 2]
            own = [2 * id + 1, 2 * id + 2]
            spans.append(Span(id, tiny.random_tokens(size, step + id), parents, lengths[id], own, num_tentative=3))
            lengths[id] += size - 2
        yield Batch.of(spans), [[*range(len(span.tokens) - 3), len(span.tokens) - 2] for span in spans]


def contents(cache):
    (bank,) = cache.kv.banks
    return [bank.keys, bank.values, *(part for parts in cache.recurrent.parts.values() for part in parts)]


@pytest.mark.slow
def test_replays_with_changed_inputs_equal_the_eager_path_and_padding_touches_nothing(gpu, tiny_hybrid):
    target = load(EngineConfig(model=tiny_hybrid, drafter="none", backend="cuda")).target
    replayed, eager = target.new_cache(8, 4), target.new_cache(8, 4)
    eager.replay = eager.recurrent._replay = run_directly
    for part in (*contents(replayed), *contents(eager)):
        part.fill_(7)  # page 0 and seat 3 are nobody's, and a seat is cleared when it is taken
    earlier = []
    for batch, paths in passes():
        found, expected = (target.forward(batch, cache, taps=[1, 4]) for cache in (replayed, eager))
        earlier.append(((found.hidden, found.features), (expected.hidden, expected.features)))
        for cache in (replayed, eager):
            cache.commit(batch.spans, paths)
        for own, wanted in zip(contents(replayed), contents(eager), strict=True):
            torch.testing.assert_close(own.cpu(), wanted.cpu(), rtol=0, atol=1e-4)
    for found, expected in earlier:  # a later replay must not overwrite them
        torch.testing.assert_close([each.cpu() for each in found], [each.cpu() for each in expected], rtol=0, atol=1e-4)
    assert (len(replayed.replay), len(replayed.recurrent._replay)) == (1, 1)
    keys, _, states, *_ = contents(replayed)
    assert all((part.cpu() == 7).all() for part in (keys[:, [0, 7]], states[3]))


@pytest.mark.thorough
@pytest.mark.parametrize("draft_tokens", [2, "auto"])
@pytest.mark.parametrize("method", ["dflash", "dflash2", "dspark", "eagle3", "mtp", "model", "hybrid", "experts"])
def test_graphs_give_the_tokens_and_drafts_of_eager_launches(gpu, drafted_models, monkeypatch, method, draft_tokens):
    """A read-back in a pass would fail its capture."""

    def run():
        config = EngineConfig(backend="cuda", draft_tokens=draft_tokens, **SMALL | drafted_models[method])
        engine = load(config).engine()
        replies = [engine.submit(tiny.random_tokens(size, size), params) for size, params in REQUESTS]
        drafts = []
        while not engine.scheduler.idle:
            engine.step()
            drafts += [list(reply.last_step.draft.tokens) for reply in replies if reply.last_step]
        return engine, [reply.token_ids for reply in replies], drafts

    engine, tokens, drafts = run()
    for cache in (engine.cache, *(each.cache for each in engine.drafting.followers if each.drafter.taps)):
        assert len(cache.replay)
        assert all(cache.replay._graphs.values())
    monkeypatch.setattr(CudaOps, "replay", lambda self: run_directly)
    _, eager_tokens, eager_drafts = run()
    assert tokens == eager_tokens
    if draft_tokens != "auto":  # a planner goes by the clock
        assert any(drafts)
        assert drafts == eager_drafts


def test_a_size_whose_buffers_would_be_too_many_runs_without_a_graph(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_REPLAY_BYTES", 100)
    captured, first_runs = [], []
    replay = graphs.Graphs(lambda run: captured.append(run) or run, lambda: first_runs.append(1))

    def double(rows):
        return [2 * rows]

    for size in (4, 16, 16, 3):
        assert replay(double, torch.arange(size).float())[0][:size].tolist() == list(range(0, 2 * size, 2))
    assert (len(captured), len(first_runs)) == (1, 2)


@pytest.mark.slow
def test_the_pretended_gpu_catches_what_a_real_one_would(pretended, tiny_llama):
    ops = load(EngineConfig(model=tiny_llama, drafter="none", backend="cuda")).target.ops
    remote, factors = torch.ones(2).to(ops.device), iter([2, 3, 4])
    with pytest.raises(AssertionError, match="both devices"):
        remote + torch.ones(2)
    with pytest.raises(AssertionError, match="reads back"):
        ops.replay()(lambda rows: [rows * rows[0].item()], remote)

    def with_a_constant(rows):
        return [rows * next(factors)]

    replay = ops.replay()
    assert [replay(with_a_constant, remote * each)[0].tolist() for each in (1, 1, 5)] == [[2, 2], [3, 3], [15, 15]]
