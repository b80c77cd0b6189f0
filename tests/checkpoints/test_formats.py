"""Readers give weights that carry their format, and a loader keeps or converts each by itself."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from foredraft import ForedraftError
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.weights import Weights
from foredraft.layers.loader import Loader, Survey
from foredraft.layers.matrices import CHANNELS
from foredraft.ops.formats import Format
from foredraft.ops.reference import TorchOps
from foredraft.ranks.group import Group

EXPERTS, OUTPUTS, INPUTS = 3, 6, 128


def mixed_tensors():
    torch.manual_seed(0)
    return {
        "experts_blocks": torch.randint(256, (EXPERTS, OUTPUTS, INPUTS // 32, 16), dtype=torch.uint8),
        "experts_scales": torch.randint(120, 130, (EXPERTS, OUTPUTS, INPUTS // 32), dtype=torch.uint8),
        "experts_bias": torch.randn(EXPERTS, OUTPUTS).bfloat16(),
        "plain.weight": torch.randn(OUTPUTS, INPUTS).bfloat16(),
        "router.weight": torch.randn(EXPERTS, INPUTS).bfloat16(),
        "limit": torch.tensor(3.0),
    }


def opened(folder, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "mxfp4"}}))
    save_file(tensors, folder / "model.safetensors")
    return Weights(Checkpoint(folder))


def second_experts_odd_rows(load):
    stacked = load.stacked("experts", EXPERTS, OUTPUTS, INPUTS, bias="experts_bias", transposed=True)
    return stacked.take(slice(1, None, 2)).of_expert(1)


def build(load):
    load.numbers("limit")
    plain = load.matrix("plain", OUTPUTS, INPUTS)
    return load.linear(second_experts_odd_rows(load), plain, load.matrix("router", EXPERTS, INPUTS, exact=True))


@pytest.mark.parametrize(
    ("option", "kept"),
    [
        ("auto", [Format.MXFP4, Format.BF16, Format.BF16]),
        ("int4", [Format.MXFP4, Format.Q5_0, Format.BF16]),
        ("bf16", [Format.BF16] * 3),
        ("fp32", [Format.FP32] * 3),
    ],
)
def test_formats_differ_within_one_product(tmp_path, option, kept):
    tensors = mixed_tensors()
    weights = opened(tmp_path, tensors)
    survey = Survey()
    build(survey)
    weights.check(survey.outline.tensors, unchecked=lambda _: False)
    ops = TorchOps()
    linear = build(Loader(ops, weights, weights.precision(option, ops.formats)))
    assert [weight.format for weight in linear.weights] == kept
    expected = convert_moe_packed_tensors(tensors["experts_blocks"], tensors["experts_scales"], dtype=torch.float32)
    assert torch.equal(weights.numbers("experts"), expected)
    assert torch.equal(linear.weights[0].floats(), expected[1].T[1::2])
    assert torch.equal(linear.biases[0], tensors["experts_bias"][1, 1::2].float())


def test_ranks_cut_mxfp4_between_its_groups_and_add_a_bias_once(tmp_path):
    weights = opened(tmp_path, mixed_tensors())
    ops = TorchOps()

    def part(group):
        load = Loader(ops, weights, weights.precision("auto", ops.formats), group)
        return load.linear(second_experts_odd_rows(load).by_columns(CHANNELS))

    first, second, whole = part(Group(0, 2)), part(Group(1, 2)), part(Group())
    assert first.weights[0].format is second.weights[0].format is Format.MXFP4
    inputs = torch.randn(2, INPUTS)
    torch.testing.assert_close(first(inputs[:, :64]) + second(inputs[:, 64:]), whole(inputs), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "changed",
    [
        {"experts_scales": None},
        {"experts_scales": torch.zeros(EXPERTS, OUTPUTS, 3, dtype=torch.uint8)},
        {"experts_scales": torch.zeros(EXPERTS, OUTPUTS, 4)},
        {"experts_blocks": torch.zeros(EXPERTS, OUTPUTS, 4, 8, dtype=torch.uint8)},
        {"experts_blocks": torch.zeros(16, dtype=torch.uint8)},
    ],
)
def test_faulty_mxfp4_is_named(tmp_path, changed):
    tensors = {name: tensor for name, tensor in (mixed_tensors() | changed).items() if tensor is not None}
    with pytest.raises(ForedraftError, match="stores experts as MXFP4"):
        opened(tmp_path, tensors)
