"""A drafter proposes the same from its GGUF as from its safetensors, and for its target's GGUF too."""

import json

import gguf
import pytest
import torch
from safetensors.torch import load_file

from foredraft import LLM, ForedraftError
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from tests.support import mtp, tiny, vision
from tests.support.engines import complete, engine_with, greedy
from tests.support.families import saved, speculator
from tests.support.gguf_files import ROUND_SIZES, Contents, vocabulary
from tests.support.gguf_models import converted, in_pairs
from tests.support.proposals import Spy, quick_only, reference_target

PROMPT = tiny.random_tokens(40, seed=0)
PARAMS = greedy(10, ignore_eos=True)
COPIED_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    **{key: key for key in ("block_size", "sample_from_anchor", "final_logit_softcapping", "norm_before_fc")},
    **{key: key for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")},
    "norm_before_residual": "norm_before_residual",
}
OWN_NAMES = {  # those that the package's table lacks
    "fc": "fc",
    "d2t": "d2t",
    "hidden_norm": "enc.output_norm",
    "input_norm": "enc.output_norm",
    "layers.0.hidden_norm": "blk.0.attn_norm_2",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
    "candidate_selector.hidden_projection": "selector_hidden",
    **{
        f"layers.{layer}.{part}_conv.{kernel}": f"blk.{layer}.{short}_conv_{stored}"
        for layer in range(2)
        for part, short in (("attention", "attn"), ("mlp", "ffn"))
        for kernel, stored in (("base_kernel", "base"), ("kernel_projection", "proj"))
    },
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 9}
SCALED = {"input_embedding_scale": 2.0, "output_multiplier": 0.5, "final_logit_softcapping": 3.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def dspark(folder, **keys):
    return saved(speculator("dspark", reference_target(), markov_rank=6, markov_head_type="vanilla", **keys), folder)


def eagle3(folder, layers=None, **keys):
    return saved(speculator("eagle3", reference_target(), {"model_type": "llama", **(layers or {})}, **keys), folder)


DRAFTERS = {
    "dflash": lambda folder: tiny.save_drafter(folder, tiny.drafter(SCALED, **SLIDING)),
    "dflash2": lambda folder: tiny.save_drafter(folder, tiny.dflash2(is_causal=False, **SLIDING)),
    "dspark": lambda folder: dspark(folder, draft_vocab_size=200, sample_from_anchor=False),
    "eagle3": lambda folder: eagle3(folder, draft_vocab_size=90, norm_before_residual=False),
    "eagle3 with norms": lambda folder: eagle3(
        folder, {"rope_parameters": LLAMA3}, norm_before_residual=True, norm_before_fc=True
    ),
}


def converted_drafter(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= config.get("transformer_layer_config", {}) | config.get("dflash_config", {})
    eagle_taps, rope = config.get("eagle_aux_hidden_state_layer_ids"), config["rope_parameters"]
    taps = eagle_taps or config.get("aux_hidden_state_layer_ids") or [id + 1 for id in config["target_layer_ids"]]
    keys = {f".{key}": config.get(name) for key, name in COPIED_KEYS.items()}
    keys |= {".target_layers": taps, ".rope.freq_base": rope["rope_theta"]}
    keys["tokenizer.ggml.mask_token_id"] = config.get("mask_token_id")
    if config.get("use_sliding_window"):
        keys[".attention.sliding_window"] = config["sliding_window"]
        keys[".attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
    table, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module = name.removesuffix(".weight").removesuffix(".bias")
        if eagle_taps and module.endswith(("q_proj", "k_proj")):
            tensor = in_pairs(tensor, config["head_dim"])
        if name != "t2d":
            stored = OWN_NAMES.get(module) or table.get_name(module) or table.get_name(f"model.{module}")
            ids = torch.arange(len(tensor)) if name == "d2t" else 0
            tensors[stored + name.removeprefix(module)] = (tensor + ids).numpy()
    if rope["rope_type"] == "llama3":
        scaled = tiny.target(head_dim=16, rope_parameters=rope).model.rotary_emb.inv_freq
        tensors["rope_freqs.weight"] = (rope["rope_theta"] ** -(torch.arange(8) / 8) / scaled).numpy()
    return Contents("eagle3" if eagle_taps else "dflash", vocabulary(), tensors).edited(keys)


@pytest.fixture(scope="module")
def target_file(tmp_path_factory):
    return converted(reference_target()).write(tmp_path_factory.mktemp("target") / "target.gguf")


def proposals(model, drafter):
    """The drafter's logits in each step of one reply."""
    loaded = load(EngineConfig(model=model, drafter=drafter, draft_tokens=3, draft_weights="fp32"))
    spy = Spy(loaded.drafters[0], {0: PROMPT + complete(engine_with(loaded), [PROMPT], PARAMS)[0].token_ids})
    complete(engine_with(loaded, spy, 3), [PROMPT], PARAMS)
    assert len(spy.records) > 1
    return torch.cat([logits for _, logits, _ in spy.records])


def assert_alike(logits, expected):
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", quick_only(DRAFTERS, "dflash"))
def test_either_form_of_a_drafter_serves_either_form_of_its_target(tiny_llama, target_file, tmp_path, method):
    folder = DRAFTERS[method](tmp_path / "drafter")
    file = converted_drafter(folder).write(tmp_path / "drafter.gguf")
    expected = proposals(tiny_llama, folder)
    assert_alike(proposals(tiny_llama, file), expected)
    assert_alike(proposals(target_file, folder), expected)
    assert_alike(proposals(target_file, file), expected)


@pytest.mark.slow
def test_a_quantised_drafter_proposes_what_its_numbers_do(tmp_path):
    target = tiny.save_target(tmp_path / "target", tiny.target(**ROUND_SIZES))
    folder = tiny.save_drafter(tmp_path / "drafter", tiny.dflash2({"selector_rank": 32}, hidden_size=64))
    contents = converted_drafter(folder).quantised("Q8_0")
    file, exact = contents.write(tmp_path / "q8.gguf"), contents.dequantised().write(tmp_path / "exact.gguf")
    assert_alike(proposals(target, file), proposals(target, exact))
    assert LLM(target, drafter=file).generate([PROMPT], PARAMS)[0].token_ids == (
        LLM(target, drafter="none").generate([PROMPT], PARAMS)[0].token_ids
    )


def test_a_small_model(tiny_llama, tmp_path):
    small = tiny.target(num_hidden_layers=1)
    file = converted(small).write(tmp_path / "small.gguf")
    assert_alike(proposals(tiny_llama, file), proposals(tiny_llama, tiny.save_target(tmp_path / "small", small)))


def test_an_mtp_head_drafts_from_within_its_model_or_from_a_file_of_its_own(tiny_llama, tmp_path):
    target = tiny.target("qwen3_5_text", **tiny.HYBRID)
    tensors = mtp.Head(target.model).tensors()
    expected = proposals(vision.add_tensors(tiny.save_target(tmp_path / "folder", target), tensors), "mtp")
    whole = converted(target, tensors)
    file = whole.write(tmp_path / "whole.gguf")
    assert load(EngineConfig(model=file)).selected.method == "mtp"
    assert_alike(proposals(file, "mtp"), expected)
    trunk = [name for name in whole.tensors if name.startswith("blk.") and f"blk.{tiny.NUM_LAYERS}." not in name]
    head = whole.edited(tensors=dict.fromkeys(trunk)).write(tmp_path / "mtp-head.gguf")
    assert_alike(proposals(converted(target).write(tmp_path / "headless.gguf"), head), expected)
    with pytest.raises(ForedraftError, match=r"does not fit .*: it is the MTP head of another model"):
        LLM(tiny_llama, drafter=head)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({".target_layers": None}, "lacks the key dflash.target_layers"),
        ({".target_layers": [1, 9]}, "the target has 4 layers"),
        ({".attention.value_scale": 0.5}, "the key 'dflash.attention.value_scale'"),
        ({"tokenizer.ggml.mask_token_id": None}, "lacks the key tokenizer.ggml.mask_token_id"),
        ({"tokenizer.ggml.tokens": ["a"]}, "its vocab_size is 1"),
    ],
)
def test_a_drafter_that_cannot_serve_is_refused_with_the_cause(tiny_llama, tiny_drafter, tmp_path, keys, cause):
    with pytest.raises(ForedraftError, match=cause):
        LLM(tiny_llama, drafter=converted_drafter(tiny_drafter).edited(keys).write(tmp_path / "drafter.gguf"))
