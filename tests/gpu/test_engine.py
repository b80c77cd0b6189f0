"""The whole engine through the Triton kernels, and through their twins on a device."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft.core.config import EngineConfig
from foredraft.drafters.trees import Trees
from foredraft.engine.loading import load
from foredraft.engine.reply import Extras
from foredraft.ops import create_ops
from foredraft.ops.cuda import backend, linear
from foredraft.ops.formats import Format
from foredraft.ops.protocol import MOST_REPLAY_BYTES
from foredraft.sampling import processing
from foredraft.sampling.readback import shaped
from tests.support import tiny, vision
from tests.support.engines import (
    OracleDrafter,
    complete,
    drain,
    engine_with,
    greedy,
    loaded_target,
    on_the_second_branch,
)
from tests.support.gpu import with_their_tiers
from tests.support.pretend_gpu import FREE_BYTES

PROMPTS = [tiny.random_tokens(length, seed=length) for length in (29, 4)]
SEEDED = SamplingParams(temperature=0.8, top_k=40, top_p=0.9, seed=3, max_tokens=7, ignore_eos=True)
SMALL = {"kv_cache_memory_bytes": 4_000_000, "max_num_seqs": 3}


def on_gpu(model, backend="cuda", **options):
    return load(EngineConfig(model=model, backend=backend, **{"drafter": "none"} | SMALL | options))


def tokens_of(engine, params):
    replies = [engine.submit(prompt, each) for prompt, each in zip(PROMPTS, params, strict=True)]
    drain(engine)
    return [reply.token_ids for reply in replies], [reply.steps for reply in replies]


@pytest.mark.parametrize("backend", with_their_tiers(["cuda", "torch"]))
@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_accepted_trees_give_the_cpus_tokens_greedy_and_seeded(tiny_llama, tiny_hybrid, gpu, kind, backend):
    folder, params = {"llama": tiny_llama, "hybrid": tiny_hybrid}[kind], [greedy(7, ignore_eos=True), SEEDED]
    expected, _ = tokens_of(engine_with(loaded_target(folder, backend="cpu")), params)
    oracle = OracleDrafter([a + b for a, b in zip(PROMPTS, expected, strict=True)], on_the_second_branch)
    tokens, steps = tokens_of(engine_with(on_gpu(folder, backend), oracle, 5), params)
    assert tokens == expected
    assert max(steps) < 6


@pytest.mark.slow
def test_greedy_tokens_are_those_of_transformers(tiny_llama, gpu):
    with LLM(tiny_llama, drafter="none", **SMALL) as llm:
        assert llm._engine.target.ops.description.startswith("cuda")
        tokens = llm.generate(PROMPTS[:1], greedy(5, ignore_eos=True))[0].token_ids
    logits = tiny.target()(torch.tensor([PROMPTS[0] + tokens[:-1]])).logits[0, len(PROMPTS[0]) - 1 :]
    assert tokens == logits.argmax(1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        "dflash2",
        "dspark",
        "eagle3",
        "mtp",
        *(pytest.param(each, marks=pytest.mark.thorough) for each in ("dflash", "model")),
    ],
)
def test_every_drafter_proposes_what_it_does_on_the_cpu(drafted_models, gpu, method):
    def drafts(backend):
        engine = on_gpu(backend=backend, draft_tokens=2, draft_weights="fp32", **drafted_models[method]).engine()
        reply, found = engine.submit(PROMPTS[1], greedy(6, ignore_eos=True)), []
        while reply.steps < 3:
            engine.step()
            found.append(list(reply.last_step.draft.tokens))
        return found

    assert drafts("cuda") == (expected := drafts("cpu"))
    assert all(expected[1:])


@pytest.mark.slow
def test_options_that_need_whole_logits_share_a_pass_with_those_that_do_not(tiny_llama, gpu):
    def run(backend):
        engine = engine_with(on_gpu(tiny_llama, backend))
        params = [replace(SEEDED, max_tokens=3, **each) for each in ({}, {"repetition_penalty": 9}, {"seed": 4})]
        extras = [Extras(), Extras(), Extras(num_logprobs=2, prompt_logprobs=True)]
        replies = [engine.submit(PROMPTS[1], each, extras=own) for each, own in zip(params, extras, strict=True)]
        drain(engine)
        return [r.token_ids for r in replies], [s.chosen for s in replies[2].logprobs + replies[2].prompt_logprobs]

    (tokens, scores), (expected, expected_scores) = run("cuda"), run("cpu")
    assert (tokens, scores) == (expected, pytest.approx(expected_scores, abs=1e-3))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["none", "dflash2", "dflash"])
def test_a_step_reads_back_once_for_the_target_and_once_for_a_block_drafter(tiny_llama, tiny_family, pretended, method):
    drafting = {} if method == "none" else {"drafter": tiny_family[method], "draft_rope": "split-half"}
    engine = on_gpu(tiny_llama, **drafting).engine()
    replies = [engine.submit(PROMPTS[1], params) for params in (greedy(9), SEEDED)]
    engine.step()
    pretended.num_reads = 0
    engine.step()
    assert not drafting or all(reply.last_step.draft.tokens for reply in replies)
    engine.step()
    assert pretended.num_reads == 2 * (1 + bool(drafting))
    assert pretended.num_replays


@pytest.mark.slow
def test_the_bundled_method_reads_back_once_for_each_level_of_all_trees(
    tiny_llama, tiny_family, pretended, monkeypatch
):
    engine = on_gpu(tiny_llama, drafter=tiny_family["dspark"], draft_rope="split-half").engine()
    for params in (greedy(9), SEEDED):
        engine.submit(PROMPTS[1], params)
    engine.step()
    levels, extend = [], Trees.extend
    monkeypatch.setattr(
        Trees, "extend", lambda self, logits, ids: levels.append(len(logits)) or extend(self, logits, ids)
    )
    pretended.num_reads = 0
    engine.step()
    assert 1 < len(levels) <= 4
    assert pretended.num_reads == 1 + len(levels)


@pytest.mark.slow
def test_options_that_leave_one_token_are_greedy_where_logits_tie(tiny_llama, tmp_path, gpu):
    head = tiny.load_file(tiny_llama / "model.safetensors")["lm_head.weight"]
    folder = tiny.edited_copy(tiny_llama, tmp_path, tensors={"lm_head.weight": head[torch.arange(len(head)) % 32]})
    options = [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {"top_p": 1e-6, "top_k": 40}, {"min_p": 1}]
    options += [{"temperature": 1e-9}, {"top_k": 1, "logit_bias": {255: -1}}]
    params = [SamplingParams(**{"temperature": 1, "seed": 1, "max_tokens": 2} | each) for each in options]
    with LLM(folder, drafter="none", backend="cuda", **SMALL | {"max_num_seqs": 7}) as llm:
        expected, *others = [each.token_ids for each in llm.generate([PROMPTS[1]] * len(params), params)]
    assert others == [expected] * len(others)
    assert max(expected) < 32  # the first of the eight tokens that tie


@pytest.mark.slow
def test_the_pool_is_sized_by_the_gpus_free_memory(tiny_llama, pretended):
    loaded = load(EngineConfig(model=tiny_llama, drafter="none"))
    assert loaded.limits().num_pages * loaded.target.cache_shape.page_bytes == pytest.approx(
        0.9 * (FREE_BYTES - MOST_REPLAY_BYTES), rel=0.01
    )
    with pytest.raises(ForedraftError, match="takes 2 of the GPUs from number 0 on, but PyTorch sees 1"):
        load(EngineConfig(model=tiny_llama, tensor_parallel_size=2))


@pytest.mark.slow
def test_sliding_layers_take_only_their_windows_of_the_pool(tmp_path, gpu):
    folder = tiny.save_target(tmp_path, tiny.target("qwen3", **tiny.SLIDING))
    prompt, params = tiny.random_tokens(97, seed=0), greedy(4, ignore_eos=True)
    (expected,) = complete(engine_with(loaded_target(folder, backend="cpu")), [prompt], params)
    loaded = on_gpu(folder, max_num_batched_tokens=32, max_model_len=128)
    shape = loaded.target.cache_shape
    budget = 4 * shape.full_page_bytes + 3 * shape.sliding_page_bytes
    oracle = OracleDrafter([prompt + expected.token_ids], on_the_second_branch)
    engine = engine_with(loaded, oracle, 5, kv_cache_memory_bytes=budget)
    assert sum(bank.keys.nbytes + bank.values.nbytes for bank in engine.cache.kv.banks) == budget
    assert complete(engine, [prompt], params)[0].token_ids == expected.token_ids


@pytest.mark.slow
def test_images_and_their_deepstack_rows_reach_the_device(tmp_path, gpu):
    folder = vision.save(tmp_path, vision.model("qwen3_vl"))

    def reply(backend):
        with LLM(folder, drafter="none", backend=backend, **SMALL) as llm:
            return llm.chat([vision.user(vision.PICTURES[2], "And this?")], greedy(3)).token_ids

    assert reply("cuda") == reply("cpu")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
def test_two_gpus_give_the_cpus_tokens(tiny_hybrid, gpu):
    def run(**options):
        with LLM(tiny_hybrid, drafter="ngram", **SMALL | options) as llm:
            return [each.token_ids for each in llm.generate(PROMPTS, [greedy(20, ignore_eos=True), SEEDED])]

    assert run(backend="cuda", tensor_parallel_size=2) == run(backend="cpu")


@pytest.mark.slow
def test_fp16_weights_stay_fp16(tmp_path, gpu):
    folder = tiny.save_target(tmp_path, tiny.target().half())
    assert [on_gpu(folder, each).target.format for each in ("cuda", "cpu")] == [Format.FP16, Format.FP16]
    found, expected = (complete(on_gpu(folder, each).engine(), PROMPTS[1:], greedy(3)) for each in ("cuda", "cpu"))
    assert found[0].token_ids == expected[0].token_ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patched", "name", "replacement", "named"),
    [
        (linear, "normed", lambda inputs, norm, dtype: inputs.to(dtype), r"differ from their PyTorch twins \(bf16"),
        (backend.CudaOps, "pack", lambda *_, **__: 1 / 0, "do not compile or run .*ZeroDivisionError"),
    ],
)
def test_faulty_kernels_give_way_to_their_twins(gpu, monkeypatch, tmp_path, caplog, patched, name, replacement, named):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path))
    monkeypatch.setattr(patched, name, replacement)
    with caplog.at_level(logging.WARNING):
        assert create_ops("auto", 1).description == "torch (cuda:0)"
    assert "using the slower torch backend" in caplog.text
    with pytest.raises(ForedraftError, match=named):
        create_ops("cuda", 1)


@given(
    st.sampled_from([0.3, 1.0, 2.0]),
    st.integers(0, 60),
    st.sampled_from([1, 0.9, 0.2, 1e-6]),
    st.sampled_from([0, 0.1]),
)
def test_the_device_shapes_logits_as_the_host_does(temperature, top_k, top_p, min_p):
    logits = (2 * torch.randn(4, 50, generator=torch.Generator().manual_seed(top_k))).round(decimals=1)  # with ties
    logits[0, 20] = logits[0, 40] = logits[0].max()
    options = temperature, top_k, top_p, min_p
    np.testing.assert_allclose(shaped(logits, *options), processing.shape(logits.numpy(), *options), rtol=1e-5)
