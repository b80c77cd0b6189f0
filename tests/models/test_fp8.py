"""Block-scaled FP8 checkpoints, against the same numbers written out in fp32."""

import pytest
import torch
from safetensors.torch import load_file

from foredraft import ForedraftError
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from foredraft.ops.formats import Format
from foredraft.ops.weight import Weight
from tests.support import tiny
from tests.support.engines import logits_in_chunks
from tests.support.gpu import kernels, on

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32, "num_hidden_layers": 2}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_value_head_dim": 32}
MODELS = {
    "dense": lambda: tiny.target("qwen3", **SIZES),
    "hybrid with experts": lambda: tiny.target(
        "qwen3_5_moe_text",
        **tiny.HYBRID | tiny.EXPERTS | tiny.SHARED_EXPERT | SIZES | DELTA | {"moe_intermediate_size": 64},
    ),
}
CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8 = torch.float8_e4m3fn
NAME = "model.layers.1.self_attn.o_proj.weight"


def save_both(folder, model):
    """As in Qwen's, the tables, routers and the delta rule's gates are left alone."""
    source, stored, widened = tiny.save_target(folder / "source", model), {}, {}
    for name, matrix in load_file(source / "model.safetensors").items():
        if "proj" in name and matrix.ndim > 1 and not name.endswith(("_a.weight", "_b.weight")):
            scales = 0.002 + 0.01 * torch.rand(*matrix.shape[:-2], *(-(-size // 128) for size in matrix.shape[-2:]))
            spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[
                ..., : matrix.shape[-2], : matrix.shape[-1]
            ]
            stored[name], stored[f"{name}_scale_inv"] = (matrix / spread).clamp(-448, 448).to(FP8), scales
            widened[name] = stored[name].float() * spread
    fp8 = tiny.edited_copy(source, folder / "fp8", {"quantization_config": CONFIG}, stored)
    return fp8, tiny.edited_copy(source, folder / "widened", tensors=widened)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    return {name: save_both(tmp_path_factory.mktemp("fp8"), build()) for name, build in MODELS.items()}


def loaded_logits(folder, **options):
    target = load(EngineConfig(model=folder, drafter="none", **options)).target
    return target, logits_in_chunks(target, tiny.random_tokens(9, 0), 9)[0].cpu()


@pytest.mark.parametrize("name", MODELS)
def test_a_cpu_widens_them(folders, name):
    fp8, widened = folders[name]
    (target, logits), (_, expected) = loaded_logits(fp8), loaded_logits(widened, weights="bf16")
    assert (target.format, torch.equal(logits, expected)) == (Format.BF16, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_keeps_them_in_8_bits(folders, name, monkeypatch):
    monkeypatch.delenv("FOREDRAFT_DEVICE")
    fp8, widened = folders[name]
    (target, logits), (_, expected) = loaded_logits(fp8, backend="cuda"), loaded_logits(widened, backend="cpu")
    layer = target.stack.layers[1]
    (matrix,) = getattr(layer, "mixer", layer).qkv._matrices
    assert matrix.values.nbytes + matrix.scales.nbytes == 256 * 128 * 17 / 16
    assert (logits - expected).norm(dim=1).median() < 0.05 * expected.norm(dim=1).median()


@pytest.mark.slow
def test_the_kernel_reads_every_fp8_number_exactly():
    numbers = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num().view(4, 64)
    ops = kernels("cuda")
    linear = ops.pack([Weight.of_fp8(numbers.to(FP8), torch.ones(1, 1), (128, 128))])
    assert torch.equal(linear(on(ops, torch.eye(64))).cpu(), numbers.T)


@pytest.mark.parametrize("format", [Format.INT8, Format.Q5_0, Format.FP8], ids=str)
@pytest.mark.parametrize("part", [slice(64, 192), slice(10, 100)], ids=str)
def test_columns_of_a_quantised_matrix_keep_their_numbers(format, part):
    weight = Weight.of_fp8(torch.randn(3, 5, 256).to(FP8), torch.rand(3, 1, 2), (128, 128)).to(format)
    cut = weight.columns(part)
    assert cut.format is (format if part.start == 64 or format.in_blocks else Format.FP32)
    assert torch.equal(cut.floats(), weight.floats()[..., part])


@pytest.mark.parametrize(
    ("config", "tensors", "named"),
    [
        ({}, {f"{NAME}_scale_inv": None}, f"{NAME}_scale_inv"),
        ({}, {f"{NAME}_scale_inv": torch.ones(2, 2)}, r"of shape \[1, 1\]"),
        ({"quantization_config": None}, {}, "F8_E4M3"),
        ({"quantization_config": CONFIG | {"weight_block_size": None}}, {}, "weight_block_size"),
        ({"quantization_config": CONFIG | {"fmt": "e5m2"}}, {}, "'e5m2'"),
        ({"quantization_config": {"quant_method": "fbgemm_fp8"}}, {}, "'fbgemm_fp8'"),
    ],
)
def test_what_cannot_be_read_is_named(folders, tmp_path, config, tensors, named):
    with pytest.raises(ForedraftError, match=named):
        loaded_logits(tiny.edited_copy(folders["dense"][0], tmp_path, config, tensors))
