"""Tensor parallelism, on real processes over Gloo."""

import gc
import time
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
import torch

from foredraft import ForedraftError, SamplingParams
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from tests.support import mtp, tiny
from tests.support.engines import (
    OracleDrafter,
    complete,
    engine_with,
    greedy,
    loaded_target,
    logits_in_chunks,
    on_the_second_branch,
)
from tests.support.servers import serving, wait_until

pytestmark = pytest.mark.slow

PROMPTS = [tiny.random_tokens(length, seed=length) for length in (70, 5, 33)]
SEEDED = SamplingParams(temperature=0.9, seed=2, max_tokens=20, ignore_eos=True)


def followers(parent=None):
    children = psutil.Process(parent).children(recursive=True)
    return [each for each in children if each.status() != "zombie" and "foredraft.engine.rank" in each.cmdline()]


@contextmanager
def ranked(folder, size=2, **options):
    loaded = load(EngineConfig(model=folder, tensor_parallel_size=size, **{"drafter": "none"} | options))
    try:
        yield loaded
    finally:
        loaded.target.group.close()
    assert not followers()


def tokens(completions):
    return [completion.token_ids for completion in completions]


def test_two_ranks_give_one_ranks_tokens_on_a_hybrid_with_experts_and_drafters(tmp_path):
    folder = mtp.save_with_head(tmp_path)
    alone = load(EngineConfig(model=folder, drafter="mtp", draft_tokens=3, draft_weights="fp32"))
    with ranked(folder, drafter="mtp", draft_tokens=3, draft_weights="fp32") as loaded:
        assert 2 * loaded.target.cache_shape.seat_bytes == alone.target.cache_shape.seat_bytes
        for params in (greedy(20, ignore_eos=True), SEEDED):
            expected = tokens(complete(alone.engine(), PROMPTS, params))
            assert tokens(complete(loaded.engine(), PROMPTS, params)) == expected
            oracle = OracleDrafter([a + b for a, b in zip(PROMPTS, expected, strict=True)], on_the_second_branch)
            accepted = complete(engine_with(loaded, oracle, 5), PROMPTS, params)
            assert (tokens(accepted), max(each.steps for each in accepted) < 10) == (expected, True)

        engine = replace(loaded, planned=True).engine()
        cold, warm = (complete(engine, PROMPTS[:1], SEEDED)[0] for _ in range(2))
        assert (cold.token_ids, warm.token_ids, warm.cached_tokens) == (expected[0], expected[0], 64)

        del engine  # its cache and the copies of its states go on every rank, and the next call still finds its own
        gc.collect()
        assert tokens(complete(loaded.engine(), PROMPTS, SEEDED)) == expected


@pytest.mark.parametrize("dtype", ["auto", pytest.param("int8", marks=pytest.mark.thorough)])
def test_two_ranks_free_and_reuse_the_same_frames(tmp_path, dtype):
    folder = tiny.save_target(tmp_path, tiny.target("qwen3", **tiny.SLIDING))
    prompts = [tiny.random_tokens(length, seed=length) for length in (200, 5, 130)]
    expected = tokens(complete(engine_with(loaded_target(folder, kv_cache_dtype=dtype)), prompts, SEEDED))
    oracle = OracleDrafter([a + b for a, b in zip(prompts, expected, strict=True)], on_the_second_branch)
    with ranked(folder, max_num_seqs=2, max_num_batched_tokens=30, kv_cache_dtype=dtype) as loaded:
        drafted = engine_with(loaded, oracle, 5)
        assert drafted.limits.num_frames(loaded.target.cache_shape) < drafted.limits.num_pages
        assert tokens(complete(drafted, prompts, SEEDED)) == expected
        engine = loaded.engine()
        cold, warm = (complete(engine, prompts[:1], SEEDED)[0] for _ in range(2))
        assert (cold.token_ids, warm.token_ids, warm.cached_tokens) == (expected[0], expected[0], 192)


def test_ranks_may_outnumber_the_key_heads_and_one_that_dies_stops_all(tmp_path):
    options = {"num_attention_heads": 3, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
    folder = tiny.save_target(tmp_path, tiny.target(**options))
    with ranked(folder, 3) as loaded:
        target, sequence = loaded.target, PROMPTS[2]
        expected, _ = logits_in_chunks(loaded_target(folder).target, sequence, 33)
        whole, stepwise = (logits_in_chunks(target, sequence, chunk)[0] for chunk in (33, 4))
        torch.testing.assert_close(whole, expected, rtol=0, atol=1e-4)
        assert torch.equal(whole, stepwise)

        engine = loaded.engine()
        engine.submit(sequence, greedy(200, ignore_eos=True))
        engine.step()
        started = time.monotonic()
        followers()[0].kill()
        with pytest.raises(ForedraftError, match=r"rank \d (ended with status -9|failed)"):
            complete(engine, PROMPTS, SEEDED)
        assert time.monotonic() - started < 30
        assert not followers()
        with pytest.raises(ForedraftError, match="load the model again"):
            complete(engine, PROMPTS, SEEDED)


def test_an_idle_server_stops_with_an_error_when_a_rank_dies(tiny_llama):
    with serving(tiny_llama, "--tensor-parallel-size", 2) as server:
        expected = complete(engine_with(loaded_target(tiny_llama)), PROMPTS[:1], greedy(9))[0]
        assert server.complete(PROMPTS[0], max_tokens=9).choices[0].text == expected.text
        followers(server.process.pid)[0].kill()
        assert server.process.wait(30) == 1
        wait_until(lambda: "rank 1 ended with status -9" in "".join(server.log))
