"""Checkpoints that cannot be used are refused by name."""

import json
import math
import shutil

import httpx2
import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from foredraft import LLM, ForedraftError
from foredraft.checkpoints import weights
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.target.spec import TargetSpec
from tests.support import tiny
from tests.support.engines import REAL_CONFIGS, greedy, loaded_target

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(("name", "parameters"), [("Qwen3-8B", 8_190_735_360), ("Qwen3-0.6B", 596_049_920)])
def test_real_configs_give_the_published_parameter_counts(name, parameters):
    spec = TargetSpec.read(Checkpoint(REAL_CONFIGS / name))
    assert sum(map(math.prod, spec.tensor_shapes(own_head=not spec.tied).values())) == parameters


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"num_experts_per_tok": 300}, "only 256 experts"),
        ({"linear_num_key_heads": 5}, "32 linear value heads cannot share 5"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"layer_types": ["sliding_attention"] * 40}, "layer type 'sliding_attention'"),
        ({"rope_parameters": {"rope_theta": 1e4, "mrope_section": [16, 16]}}, "mrope_section"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 2.0}}, "partial_rotary_factor"),
    ],
)
def test_a_faulty_nested_config(tmp_path, changed, named):
    fields = json.loads((REAL_CONFIGS / "Qwen3.5-35B-A3B" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"text_config": fields["text_config"] | changed}))
    with pytest.raises(ForedraftError, match=named):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quantisation 'hqq'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, {}, "hidden_act 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, {}, "rope_type 'dynamic'"),
        ({"hidden_size": "72"}, {}, "hidden_size in config.json"),
        ({"num_key_value_heads": 4}, {}, "cannot share 4"),
        ({"rms_norm_eps": "small"}, {}, "rms_norm_eps"),
        ({"intermediate_size": 101}, {}, r"gate_proj.weight of shape \[100, 72\]"),
        ({}, {UP: None}, f"lacks the tensor {UP}"),
        ({}, {"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({}, {UP: torch.zeros(100, 72, dtype=torch.int8)}, f"{UP} as I8"),
        ({}, {UP + "_scale": torch.ones(1)}, f"unknown tensor {UP}_scale"),
    ],
)
def test_a_faulty_checkpoint(tiny_llama, tmp_path, config, tensors, message):
    with pytest.raises(ForedraftError, match=message) as caught:
        LLM(tiny.edited_copy(tiny_llama, tmp_path, config, tensors))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("filename", "kept_share", "message"),
    [
        ("model.safetensors", 0.9, "model.safetensors is cut off"),
        ("model.safetensors", 0.001, "model.safetensors is cut off"),
        ("model.safetensors", 0, "model.safetensors is cut off"),
        ("model.safetensors", None, "no model.safetensors or pytorch_model.bin"),
        ("config.json", 0.5, "config.json cannot be read as JSON"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", 0.5, "tokenizer.json cannot be read as JSON"),
        ("tokenizer.json", None, "no tokenizer.json"),
    ],
)
def test_a_file_that_is_cut_off_or_missing(tiny_llama, tmp_path, filename, kept_share, message):
    path = shutil.copytree(tiny_llama, tmp_path / "model") / filename
    content = path.read_bytes()
    path.unlink()
    if kept_share is not None:
        path.write_bytes(content[: int(len(content) * kept_share)])
    with pytest.raises(ForedraftError, match=message):
        LLM(path.parent)


def test_a_missing_shard(tmp_path):
    shard = max(tiny.save_target(tmp_path, tiny.target(), max_shard_size="100KB").glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ForedraftError, match=f"lacks the weights file {shard.name}"):
        LLM(tmp_path)


def test_a_missing_folder_and_a_file_in_its_place(tiny_llama):
    with pytest.raises(ForedraftError, match="nowhere does not exist"):
        LLM(str(tiny_llama / "nowhere"))
    with pytest.raises(ForedraftError, match="is a file"):
        LLM(tiny_llama / "model.safetensors")


def unreachable(*args, **options):
    raise LocalEntryNotFoundError("No connection.\nMore advice.")


def test_an_unreachable_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(ForedraftError, match=r"nobody/nothing is not a folder.*\(No connection"):
        LLM("nobody/nothing")


def test_a_mirrors_bare_404_means_that_the_file_does_not_exist(tiny_llama, monkeypatch):
    def mirror(name, filename, revision=None):
        if (tiny_llama / filename).exists():
            return str(tiny_llama / filename)
        response = httpx2.Response(404, request=httpx2.Request("HEAD", filename))
        raise LocalEntryNotFoundError("An error happened.") from HfHubHTTPError("Not Found", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mirror)
    checkpoint = Checkpoint("nobody/nothing")
    assert checkpoint.find("special_tokens_map.json") is None
    assert str(checkpoint.lacking("special_tokens_map.json", "it has none")) == "it has none"


def test_a_model_too_big_is_refused_from_its_config_alone(monkeypatch):
    monkeypatch.setattr(weights, "free_bytes", lambda device: 4_000_000_000)
    with pytest.raises(ForedraftError, match=r"needs 16\.4 GB of memory .* 4\.0 GB is free"):
        LLM(REAL_CONFIGS / "Qwen3-8B", drafter="none")


def test_end_tokens_are_the_generation_configs_and_the_tokenizers(tiny_llama, tmp_path):
    folder = tiny.edited_copy(tiny_llama, tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 9]}))
    assert Tokenizer(Checkpoint(folder)).end_tokens == {5, 9, tiny.END}


def test_a_half_downloaded_model_says_so_when_offline(tiny_llama, tmp_path, monkeypatch, caplog):
    def cached(name, filename, revision=None):
        return str(tmp_path / filename) if (tmp_path / filename).exists() else None

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: pytest.fail("a download would wait"))
    (tiny.edited_copy(tiny_llama, tmp_path) / "generation_config.json").unlink()
    LLM("nobody/nothing", drafter="none")
    assert "if nobody/nothing has a generation_config.json" in caplog.text
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ForedraftError, match="safetensors of nobody/nothing is not downloaded"):
        LLM("nobody/nothing", drafter="none")


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_weights_that_are_not_numbers(tiny_llama, tmp_path, backend):
    folder = tiny.edited_copy(tiny_llama, tmp_path, tensors={UP: torch.full((100, 72), torch.nan)})
    with pytest.raises(ForedraftError, match="not finite"):
        LLM(folder, drafter="none", backend=backend).generate(["a"])


def test_a_model_loads_with_no_temporary_folder(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert LLM(tiny_llama, drafter="none").chat([{"role": "user", "content": "Hi"}], greedy(5)).token_ids


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_model_whose_text_files_were_saved_on_windows(tiny_llama, tmp_path, encoding):
    folder = tiny.edited_copy(tiny_llama, tmp_path / "my model")
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    clean, saved = (
        LLM(each, drafter="none").chat([{"role": "user", "content": "Hi"}], greedy(5)) for each in (tiny_llama, folder)
    )
    assert (saved.prompt_tokens, saved.token_ids) == (clean.prompt_tokens, clean.token_ids)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("tokenizer_config.json", b"{\n,}", "line 2"), ("chat_template.jinja", b"a\n\ncaf\xe9", "line 3")],
)
def test_a_faulty_tokenizer_file_is_named_with_its_line(tiny_llama, tmp_path, name, content, cause):
    (tiny.edited_copy(tiny_llama, tmp_path) / name).write_bytes(content)
    with pytest.raises(ForedraftError, match=f"{name}.*{cause}"):
        LLM(tmp_path, drafter="none")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rms_norm_eps", -1),
        ("head_dim", 10**8),
        ("num_hidden_layers", 10**7),
        ("architectures", 7),
        ("rope_theta", "a"),
    ],
)
def test_a_senseless_value_in_a_targets_config_is_named(tiny_llama, tmp_path, key, value):
    config = json.loads((tiny_llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(ForedraftError, match=f"{key} in config.json must be"):
        LLM(tmp_path, drafter="none")


def test_one_engines_threads_are_not_the_next_ones_default(tiny_llama):
    default = loaded_target(tiny_llama).threads
    loaded_target(tiny_llama, threads=default + 1)
    assert loaded_target(tiny_llama).threads == default
