"""A model's GGUF gives the logits of transformers, whichever converter wrote it."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from foredraft import models
from foredraft.checkpoints import weights
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.ops.cpu import CpuOps
from foredraft.target.decoder import Target
from foredraft.target.spec import TargetSpec
from tests.support import dense, tiny
from tests.support.engines import loaded_target, logits_in_chunks
from tests.support.gguf_files import ROUND_SIZES, Contents
from tests.support.gguf_models import MODELS, converted
from tests.support.gguf_targets import TOKENS, logits_of, target_of


@cache
def model_of(name):
    return MODELS[name]()


@cache
def contents_of(name):
    return converted(model_of(name))


VARIANTS = ("mistral", "smolvlm", "olmo2", "phi3", "qwen3_vl", "gemma4 dense", "gemma4 unified", "lfm2")  # of others


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * (name in VARIANTS)) for name in MODELS]
)
@torch.no_grad()
def test_logits_are_those_of_transformers(tmp_path, name):
    path = contents_of(name).write(tmp_path / "model.gguf")
    expected = model_of(name)(torch.tensor([TOKENS]), use_cache=False).logits[0]
    torch.testing.assert_close(logits_of(path), expected, rtol=0, atol=3e-4)


def test_every_architecture_has_a_model_here():
    covered = {name.partition(" ")[0] for name in MODELS} | {"olmo"}
    assert {path.stem for path in Path(models.__path__[0]).glob("[!_]*.py")} <= covered


@pytest.mark.parametrize(
    ("name", "kind"),
    [("llama", "Q4_0"), ("qwen3_5_moe", "Q8_0"), ("gpt_oss", "MXFP4")],
)
def test_quantised_rows_and_columns_are_moved_exactly(tmp_path, name, kind):
    sizes = {
        "llama": {},
        "qwen3_5_moe": tiny.HYBRID | tiny.EXPERTS | {"moe_intermediate_size": 32, "linear_value_head_dim": 16},
        "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    }
    model = tiny.target(name.replace("_moe", "_moe_text"), **ROUND_SIZES | sizes[name])
    contents = converted(model).quantised(kind)
    path, plain = contents.write(tmp_path / "rounded.gguf"), contents.dequantised().write(tmp_path / "plain.gguf")
    assert torch.equal(logits_of(path, "fp32"), logits_of(plain))
    formats = target_of(path).formats
    assert {str(formats[each]).upper() for each in formats if each.endswith(("o_proj.weight", "out_proj.weight"))} == {
        kind
    }


def test_mixed_types_stay_as_they_are_stored(tmp_path, llama):
    kinds = {"attn_q": "Q4_0", "attn_k": "F16", "attn_v": "Q8_0", "ffn_gate": "Q5_1", "ffn_up": "BF16"}
    names = {f"blk.0.{module}.weight": kind for module, kind in kinds.items()}
    mixed = llama.edited(tensors={name: llama.quantised(kind).tensors[name] for name, kind in names.items()})
    path = mixed.write(tmp_path / "mixed.gguf")
    formats = target_of(path).formats
    modules = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    assert [formats[f"model.layers.0.{module}.weight"].name for module in modules] == [
        "Q4_0",
        "FP16",
        "Q8_0",
        "Q5_1",
        "BF16",
    ]
    torch.testing.assert_close(logits_of(path), logits_of(path, "fp32"), rtol=0, atol=0.5)


def test_a_quantised_file_is_not_taken_to_need_the_memory_of_bf16(tmp_path, llama, monkeypatch):
    path = llama.quantised("Q4_0").write(tmp_path / "model.gguf")
    monkeypatch.setattr(weights, "free_bytes", lambda device: path.stat().st_size)
    assert loaded_target(path).target.weight_bytes < path.stat().st_size


def fused(contents, *modules, name):
    tensors = {}
    for first in (each for each in contents.tensors if f".{modules[0]}." in each):
        parts = [first.replace(modules[0], module) for module in modules]
        axis = "_exps" in name
        tensors |= dict.fromkeys(parts)
        tensors[first.replace(modules[0], name)] = np.concatenate([contents.tensors[part] for part in parts], int(axis))
    return contents.edited(tensors=tensors)


def renamed(contents, architecture=None, **names):
    """In keys and in tensors. Two underscores stand for a dot."""

    def new(name):
        for old, other in names.items():
            name = re.sub(rf"(^|(?<=\.)){old.replace('__', '[.]')}(?=\.|$)", other, name)
        return re.sub(rf"^{contents.architecture}\.", f"{architecture}.", name) if architecture else name

    keys, tensors = ({new(name): each for name, each in items.items()} for items in (contents.keys, contents.tensors))
    return Contents(architecture or contents.architecture, keys, tensors)


def with_fused_qkv(contents):
    return fused(contents, "attn_q", "attn_k", "attn_v", name="attn_qkv")


def with_merged_delta_inputs(contents):
    merged = fused(contents, "ssm_beta", "ssm_alpha", name="ssm_beta_alpha")
    return with_fused_qkv(fused(merged, "attn_qkv", "attn_gate", name="attn_qkv_gate"))


def as_llama_quantize_leaves_it(contents):
    gates = {name: tensor[0] for name, tensor in contents.tensors.items() if "gate_inp_shexp" in name}
    return fused(contents.edited(tensors=gates), "ffn_gate_exps", "ffn_up_exps", name="ffn_gate_up_exps")


def ollamas_gpt_oss(contents):
    names = {"attn_output": "attn_out", "attn_sinks__weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
    return renamed(with_fused_qkv(contents).edited({".rope.scaling.type": None}), "gptoss", **names)


def ollamas_gemma3(contents):
    keys = {".attention.layer_norm_rms_epsilon": None, ".mm.tokens_per_image": 256, ".vision.block_count": 2}
    tower = {"v.patch_embedding.weight": np.ones((2, 2), np.float32), "mm.mm_soft_emb_norm.weight": np.ones(2, "f")}
    names = {"rope__freq_base": "rope.global.freq_base", "rope__freq_base_swa": "rope.local.freq_base"}
    return renamed(contents.edited(keys, tower), **names)


OTHER_FORMS = {
    "fused q, k and v": ("llama", with_fused_qkv),
    "merged inputs of the delta rule": ("qwen3_5", with_merged_delta_inputs),
    "fused experts and a flat gate": ("qwen3_5_moe", as_llama_quantize_leaves_it),
    "the first key of a linear RoPE": (
        "tied llama",
        lambda contents: renamed(
            contents.edited({".rope.scaling.type": None}), rope__scaling__factor="rope.scale_linear"
        ),
    ),
    "Qwen1.5's key without effect": ("qwen2", lambda contents: contents.edited({".use_parallel_residual": True})),
    "Ollama's gpt-oss": ("gpt_oss", ollamas_gpt_oss),
    "Ollama's Gemma 3": ("gemma3", ollamas_gemma3),
    "Ollama's OLMo 3": ("olmo3", lambda contents: renamed(contents, "olmo3")),
    "Ollama's LFM2": ("lfm2", lambda contents: renamed(contents, token_embd_norm="output_norm")),
    "Ollama's Ministral": (
        "ministral3",
        lambda contents: renamed(
            contents, attention__temperature_scale="rope.scaling_beta", yarn_log_multiplier="mscale_all_dim"
        ),
    ),
    "Ollama's Qwen2.5-VL": (
        "qwen2_5_vl",
        lambda contents: renamed(contents, "qwen25vl", dimension_sections="mrope_section"),
    ),
    "Ollama's Qwen3.5": (
        "qwen3_5",
        lambda contents: renamed(contents.edited({".attention.head_count_kv": [0, 0, 2, 0]}), ssm_dt__bias="ssm_dt"),
    ),
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_another_form_of_a_file_has_the_same_config_and_tensors(tmp_path, form):
    name, change = OTHER_FORMS[form]
    usual = contents_of(name)
    other = change(usual)
    assert (other.keys.keys(), other.tensors.keys()) != (usual.keys.keys(), usual.tensors.keys())
    first, second = Checkpoint(usual.write(tmp_path / "usual")), Checkpoint(other.write(tmp_path / "other"))
    assert first.gguf.dialect.config == second.gguf.dialect.config
    expected, found = (dict(each.gguf.dialect.entries()) for each in (first, second))
    assert expected.keys() == found.keys()
    assert all(torch.equal(expected[each].numbers(), found[each].numbers()) for each in expected)


@pytest.mark.parametrize(("layers", "scalar", "stretch"), [(26, 16, None), (34, 16, 8.0), (62, 12, 8.0)])
def test_what_a_gemma_3s_file_does_not_say_follows_from_its_size(tmp_path, layers, scalar, stretch):
    silent = {".block_count": layers, ".rope.scaling.type": None, ".rope.scaling.factor": None}
    config = Checkpoint(contents_of("gemma3").edited(silent).write(tmp_path / "model.gguf")).config
    assert config["query_pre_attn_scalar"] == scalar
    assert config["rope_parameters"]["full_attention"].get("factor") == stretch


def test_a_long_context_takes_phis_long_factors(tmp_path):
    model = dense.phi(32)
    checkpoint = Checkpoint(converted(model).write(tmp_path / "model.gguf"))
    target = Target(CpuOps(1), checkpoint, TargetSpec.read(checkpoint, max_model_len=100))
    expected = model(torch.tensor([TOKENS]), use_cache=False).logits[0].detach()
    torch.testing.assert_close(logits_in_chunks(target, TOKENS, 37)[0], expected, rtol=0, atol=3e-4)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_the_axes_of_m_rope_are_kept_although_text_cannot_tell(tmp_path, name):
    config = TargetSpec.read(Checkpoint(contents_of(name).write(tmp_path / "model.gguf"))).config
    assert (
        config.rope_parameters["mrope_section"]
        == model_of(name).config.get_text_config().rope_parameters["mrope_section"]
    )
