"""Our decoders against transformers'."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from foredraft import LLM
from foredraft.ops.formats import Format
from tests.ops.weights import assert_kept
from tests.support import tiny
from tests.support.architectures import check_logits
from tests.support.engines import SMOLLM2_135M, greedy, loaded_target, logits_in_chunks

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
SHORT = {"original_max_position_embeddings": 64, "rope_theta": 1000.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 2}

ARCHITECTURES = {
    "llama": ("llama", {}),
    "llama, tied and biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama 3 scaling": ("llama", {"rope_parameters": LLAMA3 | SHORT, "head_dim": 32}),
    "linear scaling": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "qwen2": ("qwen2", {}),
    "qwen2, yarn and windows": ("qwen2", {"rope_parameters": YARN | SHORT} | SLIDING),
    "ernie 4.5": ("ernie4_5", {"head_dim": 16}),
    "ernie 4.5, biased": ("ernie4_5", {"head_dim": 12, "use_bias": True}),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "qwen3 moe": ("qwen3_moe", tiny.EXPERTS | {"norm_topk_prob": True, "head_dim": 20}),
    "qwen3 moe, some layers, windows": (
        "qwen3_moe",
        tiny.EXPERTS
        | {"decoder_sparse_step": 2, "mlp_only_layers": [3], "use_sliding_window": True, "sliding_window": 11},
    ),
    "qwen3.5": ("qwen3_5_text", tiny.HYBRID),
    "qwen3.5, tied, biased and yarn": (
        "qwen3_5_text",
        tiny.HYBRID
        | {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "rope_parameters": tiny.HYBRID["rope_parameters"] | YARN | SHORT,
        },
    ),
    "qwen3.5, no attention": (
        "qwen3_5_text",
        tiny.HYBRID | {"layer_types": ["linear_attention"] * 4, "linear_conv_kernel_dim": 2},
    ),
    "qwen3.5 moe": ("qwen3_5_moe_text", tiny.HYBRID | tiny.EXPERTS | tiny.SHARED_EXPERT),
    "qwen3, yarn, windows and biases": ("qwen3", {"rope_parameters": YARN | SHORT, "attention_bias": True} | SLIDING),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_logits_and_taps_match_transformers(tmp_path, name):
    model_type, overrides = ARCHITECTURES[name]
    reference = tiny.target(model_type, **overrides)
    check_logits(tiny.save_target(tmp_path, reference), reference, tolerance=3e-4)


@torch.no_grad()
def test_the_older_spelling_of_rope_scaling_is_read(tmp_path):
    reference, tokens = tiny.target("qwen2", rope_parameters=YARN | SHORT), tiny.random_tokens(50, seed=0)
    path = tiny.save_target(tmp_path, reference) / "config.json"
    fields = json.loads(path.read_text())
    del fields["rope_parameters"]
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    path.write_text(json.dumps(fields | {"rope_theta": 1000.0, "rope_scaling": scaling, "max_position_embeddings": 64}))
    target = loaded_target(tmp_path).target
    assert target.spec.context_length == 256
    expected = reference(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(logits_in_chunks(target, tokens, 50)[0], expected, rtol=0, atol=3e-4)


@pytest.mark.parametrize("weights", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["llama", "qwen3 moe, some layers, windows", "qwen3.5 moe"])
def test_logits_are_bit_identical_for_any_chunk_and_thread_count(tmp_path, name, weights):
    tiny.save_target(tmp_path, tiny.target(ARCHITECTURES[name][0], **ARCHITECTURES[name][1]))
    tokens, threads = tiny.random_tokens(70, seed=0), torch.get_num_threads()
    expected, _ = logits_in_chunks(loaded_target(tmp_path, weights=weights, threads=1).target, tokens, 1)
    threaded = loaded_target(tmp_path, weights=weights, threads=3).target
    torch.set_num_threads(threads)
    for chunk in (2, 7, 33, 70):
        assert torch.equal(logits_in_chunks(threaded, tokens, chunk)[0], expected)


@pytest.mark.parametrize("name", ["qwen3 moe", "qwen3.5 moe"])
def test_experts_load_stacked_or_one_by_one(tmp_path, name):
    model = tiny.target(ARCHITECTURES[name][0], **ARCHITECTURES[name][1])
    stacked = {key: tensor for key, tensor in model.state_dict().items() if ".experts." in key}
    apart = {}
    for key, tensor in stacked.items():
        parts = ["gate", "up"] if key.endswith("gate_up_proj") else ["down"]
        for expert, matrices in enumerate(tensor):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                apart[f"{key.rpartition('.')[0]}.{expert}.{part}_proj.weight"] = matrix.clone()
    others, logits = {key: t for key, t in model.state_dict().items() if key not in stacked}, []
    for form, tensors in (("stacked", stacked), ("apart", apart)):
        save_file(others | tensors, tiny.save_target(tmp_path / form, model) / "model.safetensors")
        target = loaded_target(tmp_path / form).target
        assert ("model.layers.0.mlp.experts.down_proj" in target.formats) == (form == "stacked")
        logits.append(logits_in_chunks(target, tiny.random_tokens(20, seed=0), 20)[0])
    assert torch.equal(*logits)


def test_shards_load_like_one_file(tmp_path, tiny_llama):
    tiny.save_target(tmp_path, tiny.target(), max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    sharded, whole = (logits_in_chunks(loaded_target(path).target, [1, 2, 3], 3)[0] for path in (tmp_path, tiny_llama))
    assert torch.equal(sharded, whole)


@pytest.mark.parametrize(("stored", "kept"), [(torch.float16, Format.FP16), (torch.bfloat16, Format.BF16)])
def test_auto_precision_keeps_the_stored_numbers(tmp_path, stored, kept):
    reference = tiny.target().to(stored)
    target = loaded_target(tiny.save_target(tmp_path, reference)).target
    assert target.format is kept
    as_shorts = kept is Format.BF16 and target.ops.layout.endswith("shorts")
    assert_kept(target.head.rows(range(tiny.VOCAB_SIZE)), reference.lm_head.weight.float(), as_shorts)


@pytest.mark.real_model
def test_greedy_tokens_equal_transformers_on_smollm2():
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM2_135M, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2_135M)
    options = {"drafter": "none", "weights": "fp32", "max_num_batched_tokens": 24}
    with LLM(SMOLLM2_135M, backend="cpu", **options) as native, LLM(SMOLLM2_135M, backend="torch", **options) as twin:
        for question in ("What is the capital of France?", "Write a Python function that reverses a string."):
            messages = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            expected = reference.generate(**prompt, max_new_tokens=48, do_sample=False)[0, prompt.input_ids.shape[1] :]
            for completion in (llm.chat(messages, greedy(48)) for llm in (native, twin)):
                assert completion.token_ids == expected.tolist()
                assert completion.text == tokenizer.decode(expected, skip_special_tokens=True)
