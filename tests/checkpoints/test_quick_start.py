"""What is read without transformers' config classes is what they would have given."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoConfig, AutoTokenizer

import foredraft.drafters
from foredraft.chat.conversation import Dialogue
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.plain_config import plain_config
from foredraft.checkpoints.rope_keys import with_one_rope
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.core.config import DEFAULT_MODEL
from tests.support import tiny
from tests.support.engines import REAL_CONFIGS

BUNDLED = Path(foredraft.drafters.__file__).parent / "bundled" / "smollm2-360m-instruct"
CHANGES = [
    {"use_sliding_window": False},
    {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    {"partial_rotary_factor": 0.5},
    {"num_key_value_heads": None},
    {"head_dim": None},
    {"num_hidden_layers": 3},
    {"num_attention_heads": 7},
]
READ = {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings", "hidden_act"}
READ |= {"num_attention_heads", "num_key_value_heads", "attention_bias", "mlp_bias", "rms_norm_eps", "layer_types"}
READ |= {"sliding_window", "tie_word_embeddings", "rope_parameters", "no_rope_layers"}


@pytest.mark.parametrize("model_type", ["llama", "smollm3", "qwen3"])
def test_a_plain_config_is_transformers_own_or_is_left_to_it(tiny_llama, model_type):
    folder = {"llama": tiny_llama, "smollm3": REAL_CONFIGS / "SmolLM3-3B", "qwen3": BUNDLED}[model_type]
    whole = json.loads((folder / "config.json").read_text())
    del whole["model_type"]
    assert plain_config(model_type, with_one_rope(whole))
    lacking = [{key: value for key, value in whole.items() if key != left_out} for left_out in whole]
    for fields in map(with_one_rope, [whole, *lacking, *(whole | change for change in CHANGES)]):
        if plain := plain_config(model_type, fields):
            reference = AutoConfig.for_model(model_type, **fields)
            assert {key: getattr(plain, key, None) for key in READ} == {
                key: getattr(reference, key, None) for key in READ
            }
            assert (getattr(plain, "head_dim", None) or plain.hidden_size // plain.num_attention_heads) == (
                getattr(reference, "head_dim", None) or reference.hidden_size // reference.num_attention_heads
            )


def assert_like_transformers(folder, digits=" 12345 \t7"):
    reference, ours = AutoTokenizer.from_pretrained(folder), Tokenizer(Checkpoint(folder))
    text = f"Cafe\u0301's {digits}\n\n{reference.eos_token} \U0001f600"
    messages = [{"role": "user", "content": text.replace(reference.eos_token, "")}]
    assert ours.encode(text) == reference.encode(text)
    assert ours.decode(ours.encode(text)) == reference.decode(reference.encode(text), skip_special_tokens=True)
    assert ours.render(Dialogue.of(messages)) == reference.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    return ours.encode(text)


def test_a_tokenizer_follows_its_config(tiny_llama, tmp_path):
    model = tiny.edited_copy(tiny_llama, tmp_path / "model")
    before = assert_like_transformers(model)
    path = Path(model, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "qwen2"}))  # which normalises the accent
    assert assert_like_transformers(model) != before


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
def test_a_template_in_a_file_of_its_own_is_used(tiny_llama, tmp_path, name):
    path = tiny.edited_copy(tiny_llama, tmp_path) / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("a" + tiny.TEMPLATE)
    assert_like_transformers(tmp_path)


@pytest.mark.real_model
def test_the_default_models_tokenizer_splits_text_as_its_file_says():
    ours = Tokenizer(checkpoint := Checkpoint(DEFAULT_MODEL))
    original = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    assert ours.encode("Steps:\n\n1. Mix") == original.encode("Steps:\n\n1. Mix").ids
    assert_like_transformers(checkpoint.folder, digits="12345 7")  # it splits a run of spaces before one otherwise


@pytest.mark.slow
def test_a_start_imports_no_config_class(foredraft, pair):
    arguments = ["generate", "hi", *map(str, pair), "--max-tokens", "5"]
    first = foredraft(*arguments)
    script = f"import sys; from foredraft.cli import run; run({arguments}); print(*sys.modules, file=sys.stderr)"
    second = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert second.stdout.decode() == first.out
    assert not {"transformers.configuration_utils", "transformers.models", "sympy"} & set(
        second.stderr.decode().split()
    )
