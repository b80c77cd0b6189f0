import pytest
import torch
from torch.nn import functional

from foredraft.ops.cpu import CpuOps, supported_instruction_sets
from foredraft.ops.formats import Format
from foredraft.ops.protocol import SILU, Expert, Gate, Routing
from foredraft.ops.reference import TorchOps
from foredraft.ops.weight import Weight
from tests.ops.weights import SHORT_SETS, weight_in
from tests.support.gpu import KERNELS, kernels, on, with_their_tiers

BACKENDS = {"torch": TorchOps()} | {name: kernels(name, 3) for name in KERNELS}
BF16_ERRORS = {"avx512-bf16": 0.06, "cuda": 0.06} | dict.fromkeys(SHORT_SETS, 3e-3)


def mixture(dtype):
    torch.manual_seed(0)
    matrices = [[(0.2 * torch.randn(shape)).to(dtype) for shape in ((21, 45), (21, 45), (45, 21))] for _ in range(9)]
    return matrices, torch.randn(40, 45), torch.randn(40, 45), 2 * torch.randn(40, 9)


def source(matrices, formats, biases=None):
    return lambda number: Expert(*map(weight_in, formats, matrices[number]), biases and biases[number])


def random_biases():
    return [[torch.randn(size) for size in (21, 21, 45)] for _ in range(9)]


every_quantised_mix = pytest.mark.parametrize(
    "formats",
    [[Format.INT8] * 3, [Format.Q4_0] * 3, [Format.MXFP4] * 3, [Format.Q4_0, Format.FP32, Format.INT8]],
    ids=["int8", "Q4_0", "mxfp4", "mixed"],
)


@pytest.mark.parametrize("backend", with_their_tiers(BACKENDS))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("per_token", "renormalised"), [(1, False), (3, True), (9, False)])
def test_experts_give_the_weighted_sum_of_the_chosen_ones(backend, dtype, per_token, renormalised):
    matrices, residual, inputs, scores = mixture(dtype)
    shares = scores.double().softmax(1)
    shares *= shares >= shares.topk(per_token).values[:, -1:]
    shares /= shares.sum(1, keepdim=True) if renormalised else 1
    expected = residual.double()
    for share, (gate, up, down) in zip(shares.T, ([m.double() for m in each] for each in matrices), strict=True):
        expected += share[:, None] * (functional.silu(inputs.double() @ gate.T) * (inputs.double() @ up.T)) @ down.T
    experts = BACKENDS[backend].pack_experts(
        lambda number: Expert(*map(Weight.of, matrices[number])), Routing(9, per_token, renormalised)
    )
    torch.testing.assert_close(
        experts.add_to(*(on(BACKENDS[backend], each) for each in (residual, inputs, scores))).cpu(),
        expected.float(),
        rtol=0,
        atol=BF16_ERRORS.get(backend, 2e-5) if dtype == torch.bfloat16 else 2e-5,
    )


@pytest.mark.parametrize("backend", with_their_tiers(BACKENDS))
def test_biased_and_clamped_experts_are_chosen_by_a_biased_sigmoid_and_scaled(backend):
    matrices, residual, inputs, scores = mixture(torch.float32)
    ops, biases, choice_bias, scales = BACKENDS[backend], random_biases(), torch.randn(9), torch.randn(9)
    keys = scores.sigmoid() + choice_bias
    shares = scores.sigmoid() * (keys >= keys.topk(3).values[:, -1:])
    shares = shares / (shares.sum(1, keepdim=True) + 0.1) * scales
    expected = residual.clone()
    for share, own, bias in zip(shares.T, matrices, biases, strict=True):
        gates, values = (functional.linear(inputs, own[part], bias[part]).clamp(max=1.5) for part in (0, 1))
        activated = gates * (1.7 * gates).sigmoid() * (values.clamp(min=-1.5) + 1)
        expected += share[:, None] * functional.linear(activated, own[2], bias[2])
    routing = on(ops, Routing(9, 3, True, sigmoid=True, epsilon=0.1, choice_bias=choice_bias, scales=scales))
    experts = ops.pack_experts(source(matrices, [Format.FP32] * 3, biases), routing, Gate("clamped", 1.7, 1.5))
    actual = experts.add_to(*(on(ops, each) for each in (residual, inputs, scores)))
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=2e-5)


def test_native_experts_of_a_layer_must_share_their_formats():
    matrices = mixture(torch.float32)[0]
    with pytest.raises(ValueError, match="must all be q4_0"):
        CpuOps(1).pack_experts(
            lambda n: source(matrices, [Format.MXFP4 if n else Format.Q4_0] * 3)(n), Routing(9, 1, True)
        )


@pytest.mark.parametrize("isa", supported_instruction_sets())
@pytest.mark.parametrize("format", [Format.BF16, Format.INT8, Format.Q4_0, Format.MXFP4], ids=str)
def test_a_row_is_the_same_alone_and_among_others(isa, format):
    matrices, residual, inputs, scores = mixture(torch.bfloat16)
    experts = BACKENDS[isa].pack_experts(source(matrices, [format] * 3, random_biases()), Routing(9, 3, False), SILU)
    alone = [experts.add_to(*(part[row, None].clone() for part in (residual, inputs, scores))) for row in range(40)]
    assert torch.equal(torch.cat(alone), experts.add_to(residual, inputs, scores))


@pytest.mark.parametrize("isa", supported_instruction_sets())
@every_quantised_mix
def test_quantised_experts_match_their_twin(isa, formats):
    matrices, residual, inputs, scores = mixture(torch.float32)
    experts = source(matrices, formats, random_biases())
    native, twin = (BACKENDS[name].pack_experts(experts, Routing(9, 3, True)) for name in (isa, "torch"))
    errors = (native.add_to(residual.clone(), inputs, scores) - twin.add_to(residual, inputs, scores)).abs()
    assert (errors.median() < 1e-5, errors.max() < 0.03) == (True, True)  # an activation may round the other way


def test_a_pass_names_each_chosen_expert_once():
    matrices, residual, inputs, scores = mixture(torch.float32)
    scores[:, 4] = -100
    ops = CpuOps(1)
    experts, named = ops.pack_experts(source(matrices, [Format.FP32] * 3), Routing(9, 3, True)), []
    kernels = ops.kernels

    class Watched:
        def __getattr__(self, name):
            return getattr(kernels, name)

        def grouped_linear(self, rows, matrix, row_starts, output):
            named.append([expert for expert in range(9) if row_starts[expert] < row_starts[expert + 1]])
            kernels.grouped_linear(rows, matrix, row_starts, output)

    ops.kernels = Watched()
    experts.add_to(residual, inputs, scores)
    assert named == [[0, 1, 2, 3, 5, 6, 7, 8]] * 2
