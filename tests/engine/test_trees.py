"""The engine under `--draft-tokens auto`."""

import itertools
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft import LLM, SamplingParams
from foredraft.core.batch import Draft
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from foredraft.engine.pace import Pace
from foredraft.engine.reply import Extras
from tests.support import families, tiny
from tests.support.engines import (
    OracleDrafter,
    charge_for_rows,
    complete,
    drain,
    engine_with,
    greedy,
    loaded_target,
    with_free_rows,
    wrong_at,
)
from tests.support.tiers import quick_only

PROMPTS = [tiny.random_tokens(5 + 13 * seed, seed) for seed in range(4)]
PARAMS = [
    greedy(50, ignore_eos=True),
    SamplingParams(seed=1, temperature=0.3, max_tokens=40, ignore_eos=True, top_p=0.9, frequency_penalty=0.5),
    SamplingParams(seed=2, max_tokens=33, ignore_eos=True, top_k=3, repetition_penalty=1.2),
    greedy(20, speculate=False),
]


def tokens_of(engine):
    replies = list(map(engine.submit, PROMPTS, PARAMS))
    drain(engine)
    assert engine.scheduler.pages.num_used == 0
    return [reply.token_ids for reply in replies]


@pytest.fixture(scope="module")
def plain(tiny_llama):
    return tokens_of(engine_with(loaded_target(tiny_llama)))


@pytest.mark.parametrize(
    "methods",
    quick_only([*([method] for method in families.METHODS), families.METHODS], ["dflash"]),
    ids="+".join,
)
def test_tokens_are_plain_decodings_with_any_drafters_merged(tiny_llama, tiny_family, plain, methods):
    loaded = load(EngineConfig(model=tiny_llama, drafter=[tiny_family[method] for method in methods]))
    engine = with_free_rows(loaded.engine())
    assert tokens_of(engine) == plain
    counts = engine.stopwatch.counts
    assert methods == ["ngram"] or counts["rows"] > 8 * counts["steps"]
    assert tokens_of(engine_with(loaded, loaded.drafters, 3)) == plain


def test_a_hybrid_verifies_trees(tmp_path):
    model = tiny.save_target(tmp_path, tiny.target("qwen3_5_text", **tiny.HYBRID))
    loaded = load(EngineConfig(model=model, drafter=[model, "ngram"], draft_weights="int4"))
    engine = with_free_rows(loaded.engine())
    assert tokens_of(engine) == tokens_of(engine_with(loaded))
    assert engine.stopwatch.counts["rows"] > 8 * engine.stopwatch.counts["steps"]


def test_no_drafter_pass_runs_under_load_and_drafting_resumes_after_it(tiny_llama, plain, monkeypatch):
    loaded, now, passes = loaded_target(tiny_llama), [0.0], []
    drafter = OracleDrafter([PROMPTS[0] + plain[0]], wrong_at(2))
    engine, forward, propose = engine_with(loaded, drafter, "auto"), loaded.target.forward, drafter.propose

    def spending(seconds, call, *arguments):
        now[0] += seconds
        return call(*arguments)

    engine.drafting.clock = lambda: now[0]
    monkeypatch.setattr(loaded.target, "forward", lambda b, *rest: spending(max(8, len(b.tokens)), forward, b, *rest))
    drafter.propose = lambda queries, *rest: passes.append(1) or spending(len(queries), propose, queries, *rest)
    for _ in range(2):
        passes.clear()
        crowded = complete(engine, PROMPTS[:1] * 32, PARAMS[0])
    assert len(passes) <= 3
    assert {tuple(completion.token_ids) for completion in crowded} == {tuple(plain[0])}
    assert complete(engine, PROMPTS[:1], PARAMS[0])[0].accept_length > 2.5


def test_an_interrupted_catching_up_ends_its_request(tiny_llama, plain):
    drafter = OracleDrafter([PROMPTS[0] + plain[0]])
    engine = with_free_rows(engine_with(loaded_target(tiny_llama), drafter, "auto"))
    begin, depths = engine.drafting.planner.begin, iter([0, 0, 7])
    engine.drafting.planner.begin = lambda *arguments: replace(begin(*arguments), depths=[next(depths)])
    reply = engine.submit(PROMPTS[0], PARAMS[0])
    for _ in range(3):
        engine.step()
    drafter.observe = Mock(side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert not engine.is_running(reply)


def test_a_drafter_that_proposes_nothing_is_reported(tiny_llama, plain, caplog):
    drafter = OracleDrafter([PROMPTS[0] + plain[0]], lambda truth: Draft())
    complete(with_free_rows(engine_with(loaded_target(tiny_llama), drafter, "auto")), PROMPTS[:1] * 2, PARAMS[0])
    assert "this drafter gains nothing" in caplog.text


def test_merged_chains_accept_what_the_better_one_would(tiny_llama, plain):
    sequences = [PROMPTS[0] + plain[0]]
    drafters = [OracleDrafter(sequences, wrong_at(1)), OracleDrafter(sequences, wrong_at(6))]
    drafters[1].taps = (3, 1)
    engine = engine_with(loaded_target(tiny_llama), drafters, 7)
    reply = engine.submit(PROMPTS[0], PARAMS[0])
    for _ in range(5):
        engine.step()
    assert reply.token_ids == plain[0][: 1 + 4 * 7]
    first, second = (torch.cat(drafter.features[0]) for drafter in drafters)
    assert torch.equal(first, second[:, tiny.HIDDEN_SIZE :])


@settings(max_examples=12)
@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 60), st.integers(4, 14))
def test_a_drafter_that_rests_at_any_time_misses_no_row(tiny_llama, plain, pattern, max_rows, pages):
    """The oracle checks, at each proposal, that it has seen all that came before."""
    loaded = loaded_target(tiny_llama)
    drafter = OracleDrafter([prompt + tokens for prompt, tokens in zip(PROMPTS, plain, strict=True)], wrong_at(2))
    memory = {"kv_cache_memory_bytes": pages * loaded.target.cache_shape.page_bytes, "max_model_len": 128}
    engine = with_free_rows(engine_with(loaded, drafter, "auto", max_num_batched_tokens=max_rows, **memory))
    begin, awake = engine.drafting.planner.begin, itertools.cycle(pattern)
    engine.drafting.planner.begin = lambda *arguments: replace(begin(*arguments), depths=[7 * next(awake)])
    assert tokens_of(engine) == plain


@pytest.mark.parametrize("method", ["dspark", "eagle3", "model"])
def test_pages_that_were_filled_while_the_drafter_rested_give_the_same_drafts(tiny_llama, tiny_family, plain, method):
    loaded, sequence = load(EngineConfig(model=tiny_llama, drafter=tiny_family[method])), PROMPTS[0] + plain[0]

    def first_draft(engine):
        reply = with_free_rows(engine).submit(sequence, greedy(9))
        engine.step()
        engine.step()
        return reply.cached_tokens, reply.last_step.draft

    cold, warm = first_draft(loaded.engine()), with_free_rows(loaded.engine())
    begin = warm.drafting.planner.begin
    warm.drafting.planner.begin = lambda *arguments: replace(begin(*arguments), depths=[0])
    complete(warm, PROMPTS[:1], PARAMS[0])
    warm.drafting.planner = loaded.engine().drafting.planner
    assert first_draft(warm) == (32, cold[1])
    assert len(cold[1].tokens) > 3


def test_a_prediction_joins_the_tree(tiny_llama, plain):
    wrong = OracleDrafter([PROMPTS[0] + plain[0]], lambda truth: Draft.chain([tiny.other_than(truth[0])]))
    engine = with_free_rows(engine_with(loaded_target(tiny_llama), wrong, "auto"))
    reply = engine.submit(PROMPTS[0], PARAMS[0], extras=Extras(prediction=plain[0]))
    engine.step()
    engine.step()
    step = reply.last_step
    assert len(step.draft.tokens) - 1 == len(step.draft.predicted) == len(step.accepted_nodes) > 11


def test_the_trees_of_a_paced_pass_keep_within_its_time(tiny_llama, plain):
    engine = with_free_rows(engine_with(loaded_target(tiny_llama), None, "auto"))
    engine.scheduler.pace, seconds = Pace(), []
    charge_for_rows(engine)
    replies = [engine.submit(PROMPTS[0], PARAMS[0], extras=Extras(prediction=plain[0])) for _ in range(12)]
    while not engine.scheduler.idle:
        started = engine.clock()
        engine.step()
        seconds.append(engine.clock() - started)
    assert [reply.token_ids for reply in replies] == [plain[0]] * 12
    assert sum(reply.steps for reply in replies) < 12 * 50 / 2
    assert max(seconds[10:]) < 9 * min(seconds)


def test_a_broken_drafter_is_reported_beside_a_lookup(tiny_llama, tiny_drafter, caplog):
    llm = LLM(tiny_llama, drafter=[tiny_drafter, "ngram"], max_num_seqs=8)
    with_free_rows(llm._engine)
    llm.generate([PROMPTS[0]] * 4, greedy(100, ignore_eos=True))
    assert "this drafter gains nothing" in caplog.text
