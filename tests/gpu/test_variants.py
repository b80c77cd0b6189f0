"""Each branch of the Triton kernels against the reference, with every tensor on the device."""

from dataclasses import replace

import pytest
import torch

from foredraft.core.batch import CONTEXT, PAGE_SIZE, Batch, Span
from foredraft.ops.cuda import check
from foredraft.ops.cuda.attention import CudaCacheLayer
from foredraft.ops.cuda.backend import CudaOps
from foredraft.ops.formats import Format
from foredraft.ops.protocol import (
    GELU,
    SIGMOID,
    ConvolutionWeights,
    Expert,
    Gate,
    HeadNorms,
    Norm,
    Routing,
    Scan,
    Scoring,
)
from foredraft.ops.reference import TorchOps
from foredraft.ops.weight import Weight

pytestmark = pytest.mark.slow

CLAMPED = Gate("clamped", slope=1.702, limit=1.5)


@pytest.fixture
def cuda(gpu):
    return CudaOps(torch.device("cuda", 0))


def assert_twins_agree(cuda, trial, tolerance=2e-5):
    found, expected = (check.run_trial(trial, ops) for ops in (cuda, TorchOps()))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("gate", [SIGMOID, GELU, CLAMPED], ids=lambda gate: gate.activation)
def test_gates_at_ordinary_and_extreme_inputs(cuda, gate):
    inputs = torch.tensor([-1e4, -95, -20, -2, -0.7, 0, 0.3, 1, 2, 20, 95, 1e4, torch.nan])[:, None]
    weights = [Weight.of(torch.tensor([[1.0], [1.0]])), Weight.of(torch.tensor([[1.0], [-2.0]]))]
    found = cuda.pack(weights, gate=gate)(inputs.to(cuda.device)).cpu()
    torch.testing.assert_close(found, TorchOps().pack(weights, gate=gate)(inputs), rtol=1e-5, atol=1e-6, equal_nan=True)


def test_every_byte_of_mxfp4_is_read_exactly(cuda):
    blocks = torch.arange(5 * 5 * 16).to(torch.uint8).view(5, 5, 16)  # five groups fill a tile and a part of one
    weight = Weight.of_mxfp4(blocks, torch.arange(115, 140, dtype=torch.uint8).view(5, 5))
    linear = cuda.pack([weight])
    assert torch.equal(linear(torch.eye(160).to(cuda.device)).cpu(), weight.floats().T)


def test_the_matrices_of_one_product_keep_their_own_formats(cuda):
    weights = [Weight.of(torch.randn(3, 40)).to(format) for format in (Format.Q4_K, Format.FP32, Format.INT8)]
    inputs = torch.randn(2, 40)
    found = cuda.pack(weights)(inputs.to(cuda.device)).cpu()
    expected = inputs @ torch.cat([weight.floats() for weight in weights]).T
    torch.testing.assert_close(found, expected, rtol=0, atol=0.3)
    torch.testing.assert_close(found[:, 3:6], expected[:, 3:6], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("up_format", "tolerance"), [(Format.FP32, 2e-5), (Format.INT8, 0.02)], ids=str)
def test_experts_with_biases_and_every_option_of_a_router_replay(cuda, up_format, tolerance):
    def trial(ops, noise):
        def expert(_):
            gate, up, down = (Weight.of(noise(*shape).cpu() / 4) for shape in ((9, 20), (9, 20), (20, 9)))
            return Expert(gate, up.to(up_format), down, [noise(size).cpu() for size in (9, 9, 20)])

        routing = Routing(3, 2, True, sigmoid=True, epsilon=0.1, choice_bias=noise(3), scales=noise(3))
        experts = ops.pack_experts(expert, routing, CLAMPED)

        def run(inputs, scores):
            return [experts.add_to(ops.zeros_like(inputs), inputs, scores)]

        replay = ops.replay()
        return torch.cat([replay(run, noise(rows, 20), noise(rows, 3))[0][:rows] for rows in (4, 3)])

    assert_twins_agree(cuda, trial, tolerance)


def test_norms_of_column_ranges_and_of_runs(cuda):
    def trial(ops, noise):
        wide = noise(3, 50)
        runs = ops.norm(wide[:, 5:35], Norm(noise(10), 1e-2))
        return ops.add_norm(wide[:, :30], runs, Norm(noise(30), 1e-2))

    assert_twins_agree(cuda, trial)


@pytest.mark.parametrize(("size", "rotated"), [(12, 0), (12, 8), (512, 128)])
def test_attention_with_sinks_normed_values_and_a_layer_that_shares_them(cuda, size, rotated):
    """The context is cut into stretches, of which only one may count the sink. Wide heads are read by half pages."""

    def trial(ops, noise):
        layer = ops.cache_layer(noise(3, 2, size, PAGE_SIZE), noise(3, 2, PAGE_SIZE, size))
        batch = Batch.of([Span(0, range(4), [CONTEXT, 0, 0, 2], 78, [2, 0, 1])])
        views = ops.plan_views(batch.visibility(window=60))
        rotation = noise(4, rotated) if rotated else None
        qkv = noise(4, 8 * size)
        norms = HeadNorms(noise(size), noise(size), 0.1, values=True)
        layer.store(qkv, rotation, norms, ops.plan_slots(batch.slots))
        queries = noise(4, 4 * size)
        layer.rotate(queries, rotation, replace(norms, key=None))
        scoring = Scoring(0.5 * size**-0.5, 3 + 2 * noise(4))
        own = layer.attend(qkv, views, scoring=scoring)
        return torch.cat([own, layer.attend(queries, views, scoring=scoring, queries_only=True)])

    assert_twins_agree(cuda, trial)


@pytest.mark.parametrize(("kernel_size", "biased"), [(1, False), (4, True)])
def test_the_short_convolution_of_trees_and_the_histories_that_it_leaves(cuda, kernel_size, biased):
    def trial(ops, noise):
        rule = ops.short_convolution(ConvolutionWeights(noise(kernel_size, 10), noise(10) if biased else None))
        histories = noise(4, kernel_size - 1, 10)
        parents = [CONTEXT, 0, 0, 2, CONTEXT, 4, 5, 6, CONTEXT]
        plan = ops.plan_scan(Scan([2, 0, 3], [0, 4, 8, 9], [1, 4, 0], parents))
        return torch.cat([rule(noise(9, 30), noise(4, 0), histories, plan), histories.flatten(0, 1)])

    assert_twins_agree(cuda, trial)


@pytest.mark.parametrize("dropped", ["scale", "sinks"])
def test_the_check_at_start_notices_an_ignored_option(cuda, monkeypatch, tmp_path, dropped):
    name = "attention with sinks over shared pages"
    attend = CudaCacheLayer.attend

    def forgetful(*arguments, scoring, **options):
        return attend(*arguments, scoring=replace(scoring, **{dropped: None}), **options)

    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path))
    monkeypatch.setattr(check, "_TRIALS", {name: check._TRIALS[name]})
    monkeypatch.setattr(CudaCacheLayer, "attend", forgetful)
    assert check.fault_of(cuda) == f"differ from their PyTorch twins ({name})"
