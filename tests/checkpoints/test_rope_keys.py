"""A config whose RoPE is described in several places means what its tidy form means to transformers."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foredraft import ForedraftError
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.methods import recognise
from foredraft.drafters.spec import parse_layers
from foredraft.target.spec import TargetSpec
from tests.support import tiny
from tests.support.engines import REAL_CONFIGS

BASE = {"rope_theta": 1e5}
PLAIN = BASE | {"rope_type": "default"}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN, OLD_YARN = STRETCH | {"rope_type": "yarn"}, STRETCH | {"type": "yarn"}
LLAMA3 = STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 2.0}
LLAMA = tiny.TEXT_FIELDS | {"model_type": "llama"}


def spec_of(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return TargetSpec.read(Checkpoint(folder))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"rope_parameters": PLAIN, "rope_scaling": YARN}, YARN),
        ({"rope_parameters": PLAIN, "rope_scaling": OLD_YARN, "rope_theta": None}, YARN),
        ({"rope_parameters": PLAIN, "rope_scaling": None}, PLAIN),
        ({"rope_parameters": PLAIN, "rope_scaling": {}}, PLAIN),
        ({"rope_parameters": PLAIN, "rope_scaling": {"type": "default"}}, PLAIN),
        ({"rope_parameters": PLAIN | OLD_YARN}, YARN),
        ({"rope_parameters": BASE | LLAMA3, "rope_scaling": LINEAR}, LINEAR),
        ({"rope_parameters": BASE | LLAMA3, "rope_scaling": {"factor": 16.0}}, LLAMA3 | {"factor": 16.0}),
        ({"rope_parameters": YARN, "rope_scaling": {"rope_type": "default"}} | BASE, YARN),
        ({"rope_parameters": YARN | {"rope_theta": None}} | BASE, YARN),
        ({"rope_parameters": None, "rope_scaling": OLD_YARN} | BASE, YARN),
    ],
)
def test_a_flat_config(tmp_path, caplog, written, meant):
    rotary, frequencies, magnitude = spec_of(tmp_path, LLAMA | written).rotaries[0], 1e5 ** -(torch.arange(6) / 6), 1
    if meant is not PLAIN:
        tidy = AutoConfig.for_model(**LLAMA, rope_parameters=BASE | meant)
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[meant["rope_type"]](tidy)
    angles = 50 * frequencies
    torch.testing.assert_close(rotary([50])[0], magnitude * torch.cat([angles.cos(), angles.sin()]))
    assert "is not used" not in caplog.text


@pytest.mark.parametrize(
    "name", [pytest.param("Qwen3.5-35B-A3B", marks=pytest.mark.thorough), "Qwen3.5-27B", "Qwen3-VL-32B-Instruct"]
)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("within", [True, False])
def test_a_scaling_added_to_a_nested_config_keeps_its_base_share_and_sections(tmp_path, name, key, within):
    fields = json.loads((REAL_CONFIGS / name / "config.json").read_text())
    text = {k: v for k, v in fields["text_config"].items() if not k.startswith("rope_")}
    rope = AutoConfig.from_pretrained(REAL_CONFIGS / name).text_config.rope_parameters
    rope["mrope_section"] = [
        sum(rope["mrope_section"]) - 5,
        3,
        2,
    ]  # or the architecture's default would hide their loss
    own_key = "rope_parameters" if key == "rope_scaling" else "rope_scaling"
    inner, outer = ({key: YARN}, {}) if within else ({}, {key: YARN})
    found = spec_of(tmp_path, fields | outer | {"text_config": text | {own_key: rope} | inner}).rotaries[0]
    tidy = spec_of(tmp_path, fields | {"text_config": text | {"rope_parameters": rope | YARN}}).rotaries[0]
    plain = spec_of(tmp_path, fields | {"text_config": text | {"rope_parameters": rope}}).rotaries[0]
    position = [(50, 90, 7)]
    assert torch.equal(found.on_axes(position), tidy.on_axes(position))
    assert not torch.equal(found.on_axes(position), plain.on_axes(position))


@pytest.mark.parametrize("scaling", [None, YARN])
def test_of_two_bases_the_one_in_rope_parameters_counts_and_both_are_named(tmp_path, caplog, scaling):
    fields = LLAMA | {"rope_parameters": PLAIN, "rope_theta": 1e4, "rope_scaling": scaling}
    assert spec_of(tmp_path, fields).rotaries[0].base == 1e5
    assert "rope_parameters.rope_theta 100000.0, so its rope_theta of 10000.0 is not used" in caplog.text


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"factor": 4.0}, r"rope_scaling\.factor in config\.json needs a rope_type"),
        ({"rope_type": "yarn"}, r"the yarn scaling in config\.json needs factor"),
        (
            YARN | {"type": "linear"},
            r"rope_scaling\.rope_type in config\.json is yarn, but rope_scaling\.type is linear",
        ),
    ],
)
def test_a_scaling_that_is_unclear(tmp_path, scaling, message):
    with pytest.raises(ForedraftError, match=message):
        spec_of(tmp_path, LLAMA | {"rope_parameters": PLAIN, "rope_scaling": scaling})


def test_a_drafters_config_is_read_alike(tiny_drafter):
    fields = json.loads((tiny_drafter / "config.json").read_text()) | {"rope_scaling": YARN}
    assert parse_layers(recognise("", fields)).rope_parameters == YARN | {"rope_theta": 500.0}


BY_LAYER_TYPE = tiny.TEXT_FIELDS | {"layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 12}


def by_layer_type(sliding, full):
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": full}}


@pytest.mark.parametrize(
    ("model_type", "written", "full"),
    [
        ("olmo3", BASE, PLAIN),
        ("olmo3", BASE | {"rope_scaling": YARN}, BASE | YARN),
        ("olmo3", {"rope_parameters": BASE | YARN}, BASE | YARN),
        ("olmo3", {"rope_parameters": PLAIN, "rope_scaling": OLD_YARN}, BASE | YARN),
        ("olmo3", by_layer_type(PLAIN, PLAIN) | {"rope_scaling": OLD_YARN}, BASE | YARN),
        ("gemma3_text", BASE | {"rope_local_base_freq": 1e5, "rope_scaling": OLD_YARN}, BASE | YARN),
    ],
)
def test_a_rope_for_each_layer_type_loses_neither_base_nor_scaling(tmp_path, model_type, written, full):
    fields = BY_LAYER_TYPE | {"model_type": model_type}
    found = spec_of(tmp_path, fields | written).rotaries
    assert found == spec_of(tmp_path, fields | by_layer_type(PLAIN, full)).rotaries
    assert [rotary.base for rotary in found] == [1e5] * (1 if full == PLAIN else 2)
