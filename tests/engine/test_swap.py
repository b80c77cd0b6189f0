"""An engine takes other drafters between two steps."""

import pytest

from foredraft import SamplingParams
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from tests.support import tiny
from tests.support.engines import complete, drain, engine_with, greedy, loaded_target

PROMPTS = [tiny.random_tokens(length, seed=length) for length in (70, 9, 100)]


def drafter_of(model, drafter):
    return load(EngineConfig(model=model, drafter=drafter, draft_tokens=3)).drafters[0]


@pytest.mark.parametrize("num_steps", [1, 9])
@pytest.mark.parametrize("model", ["tiny_llama", "tiny_hybrid"])
def test_no_reply_changes(request, tiny_drafter, model, num_steps):
    model = request.getfixturevalue(model)
    loaded, params = loaded_target(model), SamplingParams(seed=1, max_tokens=24, ignore_eos=True)
    options = {"prefix_cache_bytes": 10**7, "max_num_seqs": 2, "max_num_batched_tokens": 48}
    engine = engine_with(loaded, drafter_of(model, "ngram"), "auto", **options)
    replies = [engine.submit(prompt, params) for prompt in PROMPTS]
    for _ in range(num_steps):
        engine.step()
    engine.swap_drafters([drafter_of(model, tiny_drafter), *engine.drafters])
    drain(engine)
    assert [reply.token_ids for reply in replies] == [
        c.token_ids for c in complete(engine_with(loaded), PROMPTS, params)
    ]
    assert engine.scheduler.pages.num_used == 0


def test_the_new_drafter_proposes_as_in_a_new_engine_and_the_prefix_cache_fills_again(tiny_llama, tiny_family):
    loaded, prompt = loaded_target(tiny_llama), PROMPTS[0]
    drafts = []
    drafter = drafter_of(tiny_llama, tiny_family["dspark"])
    propose = drafter.propose
    drafter.propose = lambda *arguments: drafts.extend(made := propose(*arguments)) or made

    def answer(engine):
        drafts.clear()
        (completion,) = complete(engine, [prompt], greedy(8))
        return completion.cached_tokens, [list(draft.tokens) for draft in drafts]

    _, expected = answer(engine_with(loaded, drafter, 3))
    engine = engine_with(loaded, drafter_of(tiny_llama, tiny_family["dflash"]), 3, prefix_cache_bytes=10**7)
    answer(engine)
    engine.swap_drafters([drafter])
    assert engine.scheduler.pages.pool.num_used == 0
    assert [answer(engine), answer(engine)] == [(0, expected), (64, expected)]
