import pytest
import torch

from foredraft import LLM
from foredraft.core.errors import OptionError
from tests.support import gemma, tiny
from tests.support.architectures import TOKENS, check_bit_identity, check_drafting
from tests.support.engines import engine_with, greedy, loaded_target, logits_in_chunks
from tests.support.gpu import kernels

MODELS = {
    "full": tiny.target,
    "sliding": lambda: tiny.target("qwen3", **tiny.SLIDING),
    "hybrid": tiny.hybrid,
    "shared pages": lambda: gemma.text_model("small"),
}


@pytest.mark.parametrize("name", MODELS)
def test_chunks_drafts_and_prefix_hits_change_nothing(tmp_path, name):
    tiny.save_target(tmp_path, MODELS[name]())
    check_bit_identity(tmp_path, kv_cache_dtype="int8")
    check_drafting(tmp_path, kv_cache_dtype="int8")


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_logits_are_close_to_the_usual_caches(tiny_llama, backend):
    usual, _ = logits_in_chunks(loaded_target(tiny_llama, backend="cpu").target, TOKENS, 37)
    logits, _ = logits_in_chunks(loaded_target(tiny_llama, backend=backend, kv_cache_dtype="int8").target, TOKENS, 37)
    assert 1e-4 < (logits.cpu() - usual).norm() / usual.norm() < 0.05


def test_a_budget_holds_nearly_twice_the_pages(tmp_path):
    folder = tiny.save_target(tmp_path, tiny.target(head_dim=64))
    both = (loaded_target(folder, weights="bf16", kv_cache_dtype=dtype) for dtype in ("auto", "int8"))
    usual, narrow = (engine_with(loaded, kv_cache_memory_bytes=1 << 22) for loaded in both)
    assert 1.9 < narrow.limits.num_pages / usual.limits.num_pages < 2
    assert sum(bank.keys.nbytes + bank.values.nbytes for bank in narrow.cache.kv.banks) <= 1 << 22


def test_the_prefix_cache_keeps_its_usual_memory(tiny_llama, monkeypatch):
    monkeypatch.setattr("foredraft.engine.limits._LEAST_PREFIX_BYTES", 0)
    both = (loaded_target(tiny_llama, weights="bf16", kv_cache_dtype=dtype) for dtype in ("auto", "int8"))
    usual, narrow = (loaded.limits().prefix_cache_bytes for loaded in both)
    assert narrow == usual > 0


def test_python_takes_the_option_beside_a_drafter_with_pages_of_its_own(tiny_llama, tiny_drafter):
    replies = []
    for drafter in (None, tiny_drafter):
        with LLM(tiny_llama, drafter=drafter, kv_cache_dtype="int8", threads=1) as llm:
            assert llm._shared.engine.target.cache_shape.dtype == torch.int8
            replies.append(llm.generate([TOKENS], greedy(12, ignore_eos=True))[0].token_ids)
    assert replies[0] == replies[1]


@pytest.mark.parametrize("dtype", ["fp8", "q8_0"])
def test_another_engines_value_is_answered_with_ours(dtype):
    with pytest.raises(OptionError, match=r"--kv-cache-dtype\) must be auto or int8"):
        LLM(kv_cache_dtype=dtype)


@pytest.mark.slow
def test_the_triton_kernels_refuse_it(tiny_llama, monkeypatch):
    monkeypatch.setattr("foredraft.engine.loading.create_ops", lambda *_: kernels("cuda"))
    with pytest.raises(OptionError, match="no 8-bit cache; use --kv-cache-dtype auto"):
        LLM(tiny_llama, kv_cache_dtype="int8")


def test_heads_that_are_too_wide_are_refused(tiny_llama, tmp_path):
    with pytest.raises(OptionError, match="at most 1024 channels"):
        LLM(tiny.edited_copy(tiny_llama, tmp_path / "wide", {"head_dim": 2048}), kv_cache_dtype="int8")
