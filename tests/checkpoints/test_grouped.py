"""AWQ, GPTQ and compressed-tensors checkpoints, against the same numbers written out in fp32."""

import json

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import load_file

from foredraft import LLM, ForedraftError
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.tensor_files import TensorFile
from foredraft.checkpoints.weights import Weights
from tests.support import tiny
from tests.support.adapters import loaded_with, our_logits, relative_error, trained
from tests.support.architectures import check_bit_identity, check_drafting

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32, "num_hidden_layers": 2}
MODULE = "model.layers.1.mlp.down_proj"


def rounded(matrix, bits, groups):
    """Codes, scales, zero points, and the numbers that they stand for. `groups` has each column's."""
    most, columns = 2**bits - 1, [matrix[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([reduce(each, dim=1) for each in columns], dim=1) for reduce in (torch.amin, torch.amax))
    scales = ((high - low) / most).half()
    zeros = (-low / scales).round().clamp(0, most).int()
    zeros[0, 0] = 0  # which GPTQ's first format stores as -1
    codes = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, most).int()
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def words(codes, bits, order=None):
    """Neighbours in a row share a word."""
    fields = codes.unflatten(1, (-1, 32 // bits)).numpy().astype(np.uint32) % 2**bits
    summed = sum(fields[..., place] << bits * field for field, place in enumerate(order or range(32 // bits)))
    return torch.from_numpy(np.ascontiguousarray(summed).view(np.int32))


def awq(size):
    def spell(matrix):
        codes, scales, zeros, numbers = rounded(matrix, 4, torch.arange(matrix.shape[1]) // size)
        qweight, qzeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, numbers

    return {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM", "zero_point": True}, spell


def gptq(bits, size, *, ordered=False, format="gptq"):
    def spell(matrix):
        depth = matrix.shape[1]
        groups = (torch.randperm(depth) if ordered else torch.arange(depth)) // (size if size > 0 else depth)
        codes, scales, zeros, numbers = rounded(matrix, bits, groups)
        qzeros = words(zeros.T - int(format == "gptq"), bits)
        parts = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}
        return parts | {"bias": torch.zeros(len(matrix)).half()}, numbers

    return {"quant_method": "gptq", "bits": bits, "group_size": size, "checkpoint_format": format}, spell


def compressed(format, **keys):
    """By the library itself."""
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**keys))
    compressor, arguments = BaseCompressor.get_value_from_registry(format), scheme.weights

    def spell(matrix):
        rows, depth = matrix.shape
        shapes = {"tensor": (1,), "channel": (rows, 1), "block": (-(-rows // 128), -(-depth // 128))}
        shape = shapes.get(arguments.strategy) or (rows, depth // arguments.group_size)
        state = {"weight": matrix, "weight_scale": (1 + torch.rand(shape)) * 0.4 / 2**arguments.num_bits}
        if not arguments.symmetric:
            state["weight_zero_point"] = torch.randint(-3, 3, shape, dtype=torch.int8)
        parts = compressor.compress(state, scheme)
        return parts | {"input_scale": torch.ones(1)}, compressor.decompress(parts, scheme)["weight"].contiguous()

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, spell


def compressed_in_activation_order():
    """As the library saved it before it dropped weight_g_idx."""

    def spell(matrix):
        groups = torch.randperm(matrix.shape[1]) // 32
        codes, scales, zeros, numbers = rounded(matrix, 4, groups)
        parts = {"weight_packed": pack_to_int32((codes - 8).to(torch.int8), 4), "weight_g_idx": groups.int()}
        parts |= {"weight_scale": scales, "weight_zero_point": (zeros - 8).to(torch.int8)}
        return parts | {"weight_shape": torch.tensor(matrix.shape)}, numbers

    return compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False)[0], spell


FORMS = {
    "awq": awq(64),
    "gptq with a short last group": gptq(4, 128),
    "gptq in activation order": gptq(4, 32, ordered=True),
    "gptq v2 of 8 bits by rows": gptq(8, -1, format="gptq_v2"),
    "gptq v1 of 8 bits": gptq(8, 64),
    "w4a16": compressed("pack-quantized", num_bits=4, group_size=64),
    "w4a16 with zero points": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    "w4a16 in activation order": compressed_in_activation_order(),
    "w8a16": compressed("pack-quantized", num_bits=8, strategy="channel", symmetric=False),
    "w8a8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "int8 with one scale": compressed("naive-quantized", num_bits=8, strategy="tensor", symmetric=False),
    "fp8 by rows": compressed("float-quantized", type="float", strategy="channel"),
    "fp8 with one scale": compressed("float-quantized", type="float", strategy="tensor"),
    "fp8 in blocks": compressed("float-quantized", type="float", strategy="block", block_structure=[128, 128]),
}


def save_both(folder, source, form, quantises=lambda name: "proj" in name and "0.self_attn.k_proj" not in name):
    config, spell = FORMS[form]
    torch.manual_seed(0)
    stored, widened = {}, {}
    for name, matrix in load_file(source / "model.safetensors").items():
        if quantises(name) and matrix.ndim == 2:
            parts, widened[name] = spell(matrix.float())
            stored |= {name: None} | {name.replace("weight", part): each.contiguous() for part, each in parts.items()}
    quantised = tiny.edited_copy(source, folder / "quantised", {"quantization_config": config}, stored)
    return quantised, tiny.edited_copy(source, folder / "widened", tensors=widened)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save_target(tmp_path_factory.mktemp("source"), tiny.target(**SIZES).half())


@pytest.mark.parametrize("form", FORMS)
def test_the_numbers_are_the_files_own(source, form, tmp_path):
    weights, expected = (Weights(Checkpoint(folder)) for folder in save_both(tmp_path, source, form))
    for name in expected:
        torch.testing.assert_close(weights.numbers(name), expected.numbers(name), rtol=1e-6, atol=0)


@pytest.mark.parametrize("form", ["awq", "gptq in activation order", pytest.param("w8a8", marks=pytest.mark.thorough)])
def test_logits_and_drafts(source, form, tmp_path):
    quantised, widened = save_both(tmp_path, source, form)
    loaded = loaded_with(quantised)
    assert relative_error(our_logits(loaded), our_logits(loaded_with(widened, weights="fp32"))) < 0.05
    assert loaded.target.formats[f"{MODULE}.weight"].bytes_per_weight < 1.2
    assert loaded.target.formats["lm_head.weight"].bytes_per_weight == 2
    check_bit_identity(quantised)
    check_drafting(quantised)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["awq", "gptq in activation order"])
def test_experts_and_a_head(form, tmp_path):
    model = tiny.target("qwen3_moe", **SIZES | tiny.EXPERTS | {"moe_intermediate_size": 64, "vocab_size": 264})
    source = tiny.save_target(tmp_path / "source", model)
    quantised, widened = save_both(tmp_path, source, form, lambda name: "proj" in name or "lm_head" in name)
    assert any(name.endswith("experts.0.up_proj.qweight") for name in load_file(quantised / "model.safetensors"))
    assert relative_error(our_logits(loaded_with(quantised)), our_logits(loaded_with(widened))) < 0.05


def test_under_an_adapter(source, tmp_path):
    quantised, widened = save_both(tmp_path, source, "gptq in activation order")
    trained(tiny.target(**SIZES), lora := tmp_path / "adapter", source, use_dora=True)
    expected = our_logits(loaded_with(widened, lora=lora, weights="fp32"))
    assert relative_error(our_logits(loaded_with(quantised, lora=lora)), expected) < 0.05


def test_nothing_is_unpacked_until_it_is_asked_for(source, tmp_path, monkeypatch):
    quantised, _ = save_both(tmp_path, source, "awq")
    monkeypatch.delattr(TensorFile, "read")
    assert Weights(Checkpoint(quantised)).stored_format(f"{MODULE}.weight").bits == 4


@pytest.mark.parametrize(
    ("form", "filename", "keys"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True}),
        ("gptq with a short last group", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}),
    ],
)
def test_settings_in_a_file_of_their_own(source, tmp_path, form, filename, keys):
    quantised, _ = save_both(tmp_path, source, form)
    older = tiny.edited_copy(quantised, tmp_path / "older", {"quantization_config": None})
    (older / "model.safetensors").rename(older / "gptq_model-4bit-128g.safetensors")
    with pytest.raises(ForedraftError, match=filename):
        LLM(older)
    (older / filename).write_text(json.dumps(keys))
    assert torch.equal(our_logits(loaded_with(older)), our_logits(loaded_with(quantised)))


def scheme(**keys):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4, "type": "int"} | keys}}}


@pytest.mark.parametrize(
    ("form", "keys", "tensors", "named"),
    [
        ("awq", {"version": "gemv"}, {}, "version 'gemv'"),
        ("awq", {"backend": "llm-awq"}, {}, "'llm-awq'"),
        ("awq", {}, {"qzeros": None}, f"{MODULE}.qzeros"),
        ("awq", {}, {"scales": torch.ones(3, 64)}, f"{MODULE}.qweight"),
        ("gptq v1 of 8 bits", {"bits": 3}, {}, "bits 3"),
        ("gptq v1 of 8 bits", {"checkpoint_format": "marlin"}, {}, "'marlin'"),
        ("gptq v1 of 8 bits", {"rotation": "hadamard"}, {}, "rotation"),
        ("gptq v1 of 8 bits", {}, {"qzeros": torch.zeros(3, 8).int()}, "in 2 bits"),
        ("gptq v1 of 8 bits", {}, {"g_idx": torch.arange(192).int()}, "groups without a scale"),
        ("gptq v1 of 8 bits", {}, {"bias": torch.ones(128)}, f"unknown tensor {MODULE}.bias"),
        ("w4a16", {"format": "nvfp4-pack-quantized"}, {}, "'nvfp4-pack-quantized'"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "'sparse-24-bitmask'"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, {}, "transform_config"),
        ("w4a16", scheme(num_bits=2), {}, "num_bits 2"),
        ("w4a16", scheme(symmetric=False), {}, "weight_zero_point"),
        ("w4a16", {}, {"weight_scale": torch.ones(128, 5)}, "one for each group"),
    ],
)
def test_what_cannot_be_read_is_named(source, tmp_path, form, keys, tensors, named):
    quantised, _ = save_both(tmp_path, source, form, lambda name: MODULE in name)
    config, tensors = {"quantization_config": FORMS[form][0] | keys}, {f"{MODULE}.{k}": v for k, v in tensors.items()}
    with pytest.raises(ForedraftError, match=named):
        LLM(tiny.edited_copy(quantised, tmp_path / "edited", config, tensors), drafter="none")
