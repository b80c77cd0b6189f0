"""Every format's panels hold the weights' own numbers, and give the same bits in any company."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from foredraft.ops import _native, blocks
from foredraft.ops.cpu import CpuOps, supported_instruction_sets
from foredraft.ops.cpu.panels import FORMATS
from foredraft.ops.formats import BLOCK_FORMATS, GGUF_FORMATS, Format, rounded_inputs
from foredraft.ops.protocol import SILU, Expert, Norm, Routing
from foredraft.ops.reference import TorchOps
from foredraft.ops.weight import Weight
from tests.ops.weights import SHORT_SETS, weight_in

every_isa = pytest.mark.parametrize("isa", supported_instruction_sets())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def shuffled(rows, depth, bits=4):
    """As GPTQ's activation order leaves a matrix."""
    codes, zeros = torch.randint(2**bits, (rows, depth)).byte(), torch.randint(2**bits, (rows, depth // 32))
    return Weight.of_groups(codes, torch.randn(zeros.shape) / 2**bits, zeros, bits, torch.randperm(depth) // 32)


@pytest.mark.parametrize("format", [Format.FP16, *BLOCK_FORMATS], ids=str)
def test_a_format_is_multiplied_as_it_is_and_no_row_depends_on_another(format):
    for depth in (16, 600):
        weights, inputs = [weight_in(format, torch.randn(rows, depth)) for rows in (5, 130)], torch.randn(71, depth)
        numbers = Weight.joined(weights).floats()
        expected = (rounded_inputs(inputs, format) if format.rounds_inputs else inputs) @ numbers.T
        for isa in supported_instruction_sets():
            linear = CpuOps(1, isa).pack(weights)
            assert torch.equal(linear.rows(range(135)), numbers), isa
            together = linear(inputs)
            assert_near(together, expected)
            for rows in (1, 2, 3, 4, 5, 7, 8, 13):
                assert torch.equal(linear(inputs[-rows:]), together[-rows:]), (isa, rows)
            assert torch.equal(CpuOps(3, isa).pack(weights)(inputs), together), isa


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_lone_row_has_the_same_bits_in_streams_or_not(format, monkeypatch):
    """A processor chooses one way, so only this runs the other."""
    weights = [weight_in(format, matrix) for matrix in torch.randn(2, 77, 531)]
    options, inputs = {"biases": list(torch.randn(2, 77)), "norm": Norm(torch.randn(531), 1e-6)}, torch.randn(2, 531)
    kernels = _native.Kernels
    for isa, in_streams, gate in itertools.product(supported_instruction_sets(), (False, True), (None, SILU)):
        monkeypatch.setattr(_native, "Kernels", partial(kernels, in_streams=in_streams))
        linear = CpuOps(1, isa).pack(weights, **options, gate=gate)
        assert torch.equal(linear(inputs[1:]), linear(inputs)[1:]), (isa, in_streams, gate)


@pytest.mark.parametrize("format", BLOCK_FORMATS, ids=str)
def test_the_largest_codes_and_inputs_overflow_no_sum(format):
    parts = weight_in(format, torch.randn(4, 256)).unpacked()
    signs = torch.tensor([[1.0] * 256, [-1.0] * 256, [1.0, -1.0] * 128, [1.0, 1.0, -1.0, -1.0] * 64])
    codes = ((signs > 0) * (2**format.bits - 1)).byte()
    weight = Weight(format, 256, blocks.packed(format, replace(parts, codes=codes)))
    for isa in supported_instruction_sets():
        linear = CpuOps(1, isa).pack([weight])
        assert_near(linear(signs), signs @ weight.floats().T)
        assert torch.equal(linear(signs.repeat(8, 1)), linear(signs).repeat(8, 1))
        assert linear(signs.index_fill(1, torch.tensor(40), torch.nan)).isnan().all()


@pytest.mark.parametrize("isa", SHORT_SETS)
@pytest.mark.parametrize("depth", [1, 255, 513, 600])
def test_bf16_in_whole_numbers_is_far_finer_than_bf16_and_no_row_depends_on_another(isa, depth):
    sizes = 10.0 ** torch.linspace(-12, 12, 135)[:, None]
    weights, inputs = (sizes * torch.randn(135, depth)).bfloat16(), torch.randn(71, depth)
    linear = CpuOps(1, isa).pack([Weight.of(weights)])
    kept, together = linear.rows(range(135)), linear(inputs)
    assert (kept == weights).float().mean() > 0.85
    assert ((kept - weights) / sizes).abs().max() < 6e-4
    exact, coarse = (each.double() @ weights.double().T for each in (inputs, inputs.bfloat16()))
    assert ((together - exact) / sizes.T).norm() < 0.1 * ((coarse - exact) / sizes.T).norm()
    for rows in (1, 2, 3, 4, 5, 7, 8, 13):
        assert torch.equal(linear(inputs[-rows:]), together[-rows:]), rows
    assert torch.equal(CpuOps(3, isa).pack([Weight.of(weights)])(inputs), together)


@pytest.mark.parametrize("isa", SHORT_SETS)
def test_bf16_in_whole_numbers_neither_overflows_nor_hides_a_nan(isa):
    # A row is parallel to its own column, and the columns' lengths cover all between two powers of two.
    lines = torch.stack([(torch.arange(256) < count).float() for count in range(257)])
    for sign in (1, -1):
        linear = CpuOps(1, isa).pack([Weight.of((sign * 255 / 256 * lines).bfloat16())])
        torch.testing.assert_close(linear(lines), sign * 255 / 256 * lines @ lines.T, rtol=2e-4, atol=0)
    for number in (torch.nan, torch.inf):
        spoiled = lines.index_fill(1, torch.tensor(40), number)
        assert not linear(spoiled).isfinite().any()
        assert not CpuOps(1, isa).pack([Weight.of(spoiled.bfloat16())])(lines).isfinite().any()


def test_panels_are_hardly_larger_than_a_gguf_file():
    for format in GGUF_FORMATS.values():
        if format.widened in (format, Format.MXFP4):
            stored = torch.zeros(32, round(256 * format.bytes_per_weight), dtype=torch.uint8)
            (panels,) = CpuOps(1).pack([Weight.from_stored(format, stored.view(format.value_dtype))]).panel_bytes()
            assert stored.nbytes <= panels.nbytes <= 1.02 * stored.nbytes, format


@every_isa
def test_every_fp16_number_is_widened_exactly(isa):
    numbers = torch.arange(-(2**15), 2**15).short().view(torch.float16)[:, None]
    linear = CpuOps(1, isa).pack([Weight.of(numbers)])
    np.testing.assert_array_equal(linear(torch.ones(1, 1)).T, numbers.float())
    np.testing.assert_array_equal(linear.rows(range(2**16)), numbers.float())


@every_isa
def test_matrices_of_any_formats_and_orders_give_their_own_bits_in_one_call(isa):
    ops, norm, inputs = CpuOps(2, isa), Norm(torch.randn(256), 1e-6), torch.randn(5, 256)
    formats = [Format.Q4_K, Format.Q4_K, Format.Q6_K, Format.BF16, Format.Q8_0]
    weights = [weight_in(format, torch.randn(21, 256)) for format in formats]
    weights[4:4] = [shuffled(21, 256), shuffled(21, 256, 8)]
    parts = [ops.pack([weight], norm=norm) for weight in weights]
    assert torch.equal(ops.pack(weights, norm=norm)(inputs), torch.cat([part(inputs) for part in parts], dim=1))
    for weight, part in zip(weights[4:6], parts[4:6], strict=True):
        assert torch.equal(part.rows(range(21)), weight.floats())
        assert_near(part(inputs), TorchOps().pack([weight])(ops.norm(inputs, norm)))


@every_isa
@pytest.mark.parametrize("rows", [1, 5, 30])
def test_a_matrix_takes_over_no_inputs_that_were_converted_for_another_width_of_codes(isa, rows):
    ops, inputs = CpuOps(2, isa), torch.randn(rows, 256)
    formats = [Format.Q6_K, Format.Q8_0, Format.IQ4_NL, Format.Q4_0, Format.Q5_0]
    weights = [weight_in(format, torch.randn(21, 256)) for format in formats]
    assert torch.equal(ops.pack(weights)(inputs), torch.cat([ops.pack([weight])(inputs) for weight in weights], dim=1))


@every_isa
def test_a_cut_inside_a_block_reads_only_its_own_inputs(isa):
    weight, inputs = weight_in(Format.Q4_K, torch.randn(9, 512)).columns(slice(200, 300)), torch.randn(3, 100)
    assert_near(CpuOps(1, isa).pack([weight])(inputs), TorchOps().pack([weight])(inputs))


@every_isa
def test_each_expert_has_its_own_order(isa):
    experts = [Expert(shuffled(64, 96), shuffled(64, 96), shuffled(96, 64)) for _ in range(4)]
    inputs, scores = torch.randn(9, 96), torch.randn(9, 4)
    actual, expected = (
        ops.pack_experts(experts.__getitem__, Routing(4, 2, True)).add_to(torch.zeros(9, 96), inputs, scores)
        for ops in (CpuOps(2, isa), TorchOps())
    )
    assert (actual - expected).abs().median() < 1e-5 * expected.abs().max()


def without_values(weight):
    return weight.rearranged(lambda tensor: tensor.to("meta"))


def read_only(packed):
    return [np.frombuffer(panels.tobytes(), np.uint8) for panels in packed.panel_bytes()]


@pytest.mark.parametrize("gate", [None, SILU])
@pytest.mark.parametrize("second", [Format.Q4_K, Format.BF16], ids=str)
def test_filled_panels_are_used_without_reading_a_weight(gate, second):
    ops, inputs = CpuOps(1), torch.randn(3, 256)
    weights = [weight_in(format, torch.randn(21, 256)) for format in (Format.Q4_K, second)]
    options = {"biases": list(torch.randn(2, 21)), "gate": gate}
    first = ops.pack(weights, **options)
    shapes, filled = list(map(without_values, weights)), read_only(first)
    assert torch.equal(ops.pack(shapes, **options, filled=filled)(inputs), first(inputs))
    for spoiled in (filled[1:], [each[:-64] for each in filled]):
        with pytest.raises(ValueError, match="panels"):
            ops.pack(shapes, **options, filled=spoiled)


def test_filled_experts_are_used_without_reading_a_weight():
    ops, routing, inputs, scores = CpuOps(1), Routing(3, 2, True), torch.randn(5, 64), torch.randn(5, 3)
    matrices = [
        [*(weight_in(Format.Q5_0, each) for each in torch.randn(2, 64, 64)), shuffled(64, 64)] for _ in range(3)
    ]
    first = ops.pack_experts(lambda number: Expert(*matrices[number]), routing)
    again = ops.pack_experts(lambda n: Expert(*map(without_values, matrices[n])), routing, filled=read_only(first))
    assert torch.equal(*(experts.add_to(torch.zeros(5, 64), inputs, scores) for experts in (first, again)))
