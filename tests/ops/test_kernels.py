"""Each kernel against its PyTorch twin, and bit for bit against itself, on every instruction set that runs here."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft import ForedraftError
from foredraft.cache.kv import KVCache
from foredraft.cache.shapes import CacheShape, Pages
from foredraft.core.batch import Batch, Span, chain_parents
from foredraft.ops.cpu import CpuOps, supported_instruction_sets
from foredraft.ops.formats import COMMON_FORMATS, Format
from foredraft.ops.protocol import GELU, SILU, Gate, HeadNorms, Norm, Scoring
from foredraft.ops.reference import TorchOps
from foredraft.ops.weight import Weight
from tests.ops.weights import SHORT_SETS, assert_kept, weight_in
from tests.support.gpu import KERNELS, kernels, on, with_their_tiers
from tests.support.strategies import path_to, tree_parents

every_isa = pytest.mark.parametrize("isa", with_their_tiers(supported_instruction_sets()))
every_backend = pytest.mark.parametrize("isa", with_their_tiers(KERNELS))
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
every_format = pytest.mark.parametrize("format", COMMON_FORMATS, ids=str)
GATES = [SILU, GELU, Gate("clamped", 1.702, 7.0)]
PAGES = [6, 2, 7, 0, 4]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance * max(1, expected.abs().max().item()))


@every_backend
@every_format
@settings(max_examples=30)
@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.integers(1, 70),
    st.booleans(),
    st.booleans(),
    st.none() | st.sampled_from(GATES),
)
def test_linear_matches_its_twin(isa, format, rows, depth, width, biased, normed, gate):
    weights = [weight_in(format, torch.randn(count, depth)) for count in (width, width if gate else 5)]
    biases = [torch.randn(weight.num_rows) for weight in weights] if biased else None
    norm = Norm(torch.randn(depth), 1e-3) if normed else None
    ops, options = kernels(isa), {"biases": biases, "gate": gate}
    native = ops.pack(weights, norm=on(ops, norm), **options)
    twin = TorchOps().pack(weights, norm=norm, **options)
    inputs = seen = torch.randn(rows, depth)
    tolerance = 0.03 if isa == "cuda" and format is not Format.FP32 else 2e-5  # its operands and sums are bf16
    if isa == "cuda" and format is not Format.FP32 and gate:
        tolerance *= 2  # the errors of both factors
    rounds = (isa, format) == ("avx512-bf16", Format.BF16)
    if format is Format.BF16 and isa in SHORT_SETS:
        tolerance = 3e-4
    if isa != "cuda" and (rounds or format.rounds_inputs):
        # A norm's last bit may decide which way an input rounds, so the twin takes the kernel's own.
        twin = replace(twin, norm=None)
        seen = CpuOps(1, isa).norm(inputs, norm) if normed else inputs
        seen = seen.bfloat16().float() if rounds else seen
    assert_near(native(on(ops, inputs)), twin(seen), tolerance)
    if not gate:
        residual = torch.randn(rows, width + 5)
        assert_near(native.add_to(on(ops, residual), on(ops, inputs)), twin.add_to(residual, seen), tolerance)


@every_isa
@pytest.mark.parametrize("gate", [None, GELU])
def test_each_matrix_of_a_mixed_product_gives_the_bits_of_its_own_format(isa, gate):
    ops, norm, inputs = CpuOps(2, isa), Norm(torch.randn(70), 1e-6), torch.randn(9, 70)
    formats = [Format.Q4_0, Format.BF16] if gate else [Format.MXFP4, Format.MXFP4, Format.FP16, Format.INT8]
    weights = [weight_in(format, torch.randn(21, 70)) for format in formats]
    biases = list(torch.randn(len(formats), 21))
    parts = [ops.pack([weight], biases=[bias], norm=norm)(inputs) for weight, bias in zip(weights, biases, strict=True)]
    expected = ops.gate(parts[1], parts[0], gate) if gate else torch.cat(parts, dim=1)
    mixed = ops.pack(weights, biases=biases, norm=norm, gate=gate)
    assert torch.equal(mixed(inputs), expected)
    assert torch.equal(mixed.add_to(torch.ones_like(expected), inputs), 1 + expected)


@every_isa
def test_mxfp4_is_multiplied_exactly_and_stays_small(isa):
    weight = Weight.of_mxfp4(torch.randint(256, (64, 4, 16)).byte(), torch.randint(100, 150, (64, 4)).byte())
    linear = CpuOps(1, isa).pack([weight])
    assert torch.equal(linear(127 * torch.eye(128)), 127 * weight.floats().T)
    assert linear.panel_bytes()[0].nbytes * 8 == 4.25 * 64 * 128


@every_isa
@pytest.mark.parametrize("format", [Format.INT8, Format.Q4_0, Format.MXFP4], ids=str)
def test_whole_number_products_neither_saturate_nor_hide_a_nan(isa, format):
    signs = torch.tensor([[1.0] * 64, [-1.0] * 64, [1.0, -1.0] * 32, [0.0] * 64])
    largest_codes = torch.tensor([0x77, 0xFF, 0xF7, 0]).byte()[:, None, None].repeat(1, 2, 16)
    mxfp4 = Weight.of_mxfp4(largest_codes, torch.full((4, 2), 127).byte())
    linear = CpuOps(1, isa).pack([mxfp4 if format is Format.MXFP4 else weight_in(format, signs)])
    assert_near(linear(signs), signs @ linear.rows(range(4)).T)
    assert linear(signs.index_fill(1, torch.tensor(40), torch.nan)).isnan().all()


@every_isa
@given(st.integers(1, 700), st.integers(1, 32))
def test_the_best_columns_are_the_twins(isa, width, count):
    logits = (3 * torch.randn(3, width)).numpy()
    actual, expected = (ops.best(logits, min(count, width)) for ops in (CpuOps(2, isa), TorchOps()))
    assert actual[0].tolist() == expected[0].tolist()
    assert actual[1] == pytest.approx(expected[1], rel=1e-4)


@every_isa
@every_format
def test_a_product_row_depends_on_no_other_row_and_no_thread_count(isa, format):
    weights = [weight_in(format, matrix) for matrix in torch.randn(2, 333, 1531)]
    norm, inputs = Norm(torch.randn(1531), 1e-6), torch.randn(131, 1531)
    linears = [
        CpuOps(threads, isa).pack(weights, norm=norm, gate=GELU if format is Format.BF16 else SILU)
        for threads in (1, 2, 3)
    ]
    alone = torch.cat([linears[0](row) for row in inputs.split(1)])
    for linear in linears:
        for rows in [*range(2, 15), 25, 131]:
            assert torch.equal(linear(inputs[-rows:]), alone[-rows:])


@every_backend
def test_the_gate_survives_extreme_inputs(isa):
    inputs = torch.tensor([[-1e4], [-95.0], [-20.0], [0.0], [20.0], [95.0], [1e4]])
    ops = kernels(isa)
    actual = ops.pack([Weight.of(torch.ones(1, 1))] * 2, gate=SILU)(on(ops, inputs)).cpu()
    torch.testing.assert_close(actual, torch.nn.functional.silu(inputs) * inputs, rtol=1e-5, atol=1e-20)


@every_backend
@every_format
def test_packed_rows_are_the_embedding(isa, format):
    table, ids = weight_in(format, torch.randn(77, 19)), [76, 0, 33, 33, 16, 31]
    as_shorts = format is Format.BF16 and isa in SHORT_SETS
    assert_kept(kernels(isa).pack([table]).rows(ids).cpu(), table.floats()[ids], as_shorts)


@every_backend
def test_norm_and_matmul_match_their_twins(isa):
    native, twin = kernels(isa), TorchOps()
    inputs, norm, right = torch.randn(20, 45), Norm(torch.randn(45), 1e-2), torch.randn(37, 20)
    assert_near(native.norm(on(native, inputs), on(native, norm)), twin.norm(inputs, norm))
    assert_near(native.matmul(inputs.T, right.T), twin.matmul(inputs.T, right.T))


@pytest.mark.parametrize("backend", with_their_tiers(["cpu", "cuda"]))
@settings(max_examples=40)
@given(st.integers(1, 3000), st.sampled_from([0.01, 1.0, 30.0]), st.booleans())
def test_the_race_has_its_twins_winners(backend, columns, spread, shared_ids):
    scores = torch.randn(20, columns) * spread
    scores[:, 1:][torch.rand(20, columns - 1) < 0.3] = -torch.inf
    ids = torch.stack([torch.randperm(5000)[:columns] for _ in range(1 if shared_ids else 20)])
    arguments = scores.numpy(), ids.numpy(), torch.randint(2**62, (20,)).numpy().view("uint64") * 4
    if backend == "cpu":
        assert CpuOps(1).race(*arguments) == TorchOps().race(*arguments)
        return
    cuda, in_order = kernels("cuda"), torch.arange(columns)[None].numpy()
    assert cuda.device_race(on(cuda, scores), arguments[2]).tolist() == CpuOps(1).race(
        arguments[0], in_order, arguments[2]
    )


class AttentionCase:
    """Random rows for a context, and then for a tree behind it."""

    def __init__(self, num_cached, num_rows, head_size, group, dtype):
        self.num_cached = num_cached
        self.shape = CacheShape((Pages(2, head_size),), dtype)
        self.qkv = torch.randn(num_cached + num_rows, 2 * (group + 2) * head_size)
        angles = torch.randn(num_cached + num_rows, head_size // 2)
        self.rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.norms = HeadNorms(torch.randn(head_size), torch.randn(head_size), 1e-3) if group % 2 else None
        self.scoring = Scoring(0.3, 3 * torch.randn(2 * group)) if num_cached % 3 == 1 else Scoring()

    def run(self, ops, passes, **mask):
        """Each pass is a list of the case's rows with their parents. Returns the last pass's attention."""
        cache, num_cached = KVCache(ops, self.shape, max(PAGES) + 1), 0
        if type(ops) is not TorchOps:
            cache.banks[0].keys.fill_(torch.nan)  # what an entry holds before it is written must not matter
            cache.banks[0].values.fill_(torch.nan)
        for rows, parents in [(list(range(self.num_cached)), chain_parents(self.num_cached)), *passes]:
            if rows:
                batch = Batch.of([Span(0, rows, parents, num_cached, PAGES)])
                qkv, rotation = on(ops, self.qkv[rows]), on(ops, self.rotation[rows])
                cache.layers[0].store(qkv, rotation, on(ops, self.norms), ops.plan_slots(batch.slots))
                num_cached += len(rows)
        return cache.layers[0].attend(qkv, ops.plan_views(batch.visibility(**mask)), scoring=on(ops, self.scoring))


attention_sizes = (
    st.integers(0, 100),
    st.sampled_from([6, 16, 40, 64]),
    st.integers(1, 5),
    st.none() | st.integers(1, 50),
)


@every_backend
@every_dtype
@settings(max_examples=30)
@given(tree_parents(max_size=20), st.booleans(), *attention_sizes)
def test_attention_matches_its_twin(isa, dtype, parents, causal, num_cached, head_size, group, window):
    case = AttentionCase(num_cached, len(parents), head_size, group, dtype)
    rows = list(range(num_cached, num_cached + len(parents)))
    passes = [(rows, parents if causal else chain_parents(len(rows)))]
    actual, expected = (case.run(ops, passes, causal=causal, window=window) for ops in (kernels(isa), TorchOps()))
    # A key may round the other way. A GPU and the bf16 dot product round queries and weights to bf16 too.
    rounding = 0.05 if isa == "cuda" else 0.02 if (isa, dtype) == ("avx512-bf16", torch.bfloat16) else 2e-3
    assert_near(actual, expected, 2e-5 if dtype == torch.float32 else rounding)


@pytest.mark.parametrize("isa", with_their_tiers(["torch", *KERNELS]))
@pytest.mark.parametrize(("size", "rotates"), [(6, False), (512, True)])
def test_a_layer_attends_over_anothers_normed_values_with_a_scale_and_sinks(isa, size, rotates):
    ops = TorchOps() if isa == "torch" else kernels(isa)
    qkv, queries, sinks, angles = torch.randn(7, 4 * size), torch.randn(7, 3 * size), torch.randn(3), torch.randn(7, 2)
    query_weight, key_weight = torch.randn(2, size)
    rotation = on(ops, torch.cat([angles.cos(), angles.sin()], dim=1)) if rotates else None
    batch = Batch.of([Span(0, [0] * 7, chain_parents(7), 0, [0])])
    layer = ops.cache_layer(on(ops, torch.zeros(1, 1, size, 32)), on(ops, torch.zeros(1, 1, 32, size + -size % 32)))
    norms = on(ops, HeadNorms(query_weight, key_weight, 1e-3, values=True))
    layer.store(on(ops, qkv.clone()), rotation, norms, ops.plan_slots(batch.slots))
    own = on(ops, queries.clone())
    layer.rotate(own, rotation, replace(norms, key=None, values=False))
    actual = layer.attend(
        own, ops.plan_views(batch.visibility()), scoring=on(ops, Scoring(0.05, sinks)), queries_only=True
    )

    def prepared(heads, weight, turned=rotates):
        heads = torch.nn.functional.rms_norm(heads, [size], weight, 1e-3)
        pairs = torch.complex(heads[..., :2], heads[..., 2:4]) * (1j * angles * turned).exp()
        return torch.cat([pairs.real, pairs.imag, heads[..., 4:]], dim=-1)

    keys, values = qkv[:, 2 * size :].chunk(2, dim=1)
    scores = 0.05 * prepared(queries.view(7, 3, size).transpose(0, 1), query_weight) @ prepared(keys, key_weight).T
    odds = scores.exp().tril()
    expected = odds / (odds.sum(2, keepdim=True) + sinks.exp()[:, None, None]) @ prepared(values, None, False)
    assert_near(actual, expected.transpose(0, 1).flatten(1), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("num_rows", [3, 18])
def test_the_small_cuda_tiles_of_wide_fp32_heads_match_their_twin(num_rows):
    case = AttentionCase(40, num_rows, 256, 6, torch.float32)
    passes = [(list(range(40, 40 + num_rows)), chain_parents(num_rows))]
    assert_near(case.run(kernels("cuda"), passes), case.run(TorchOps(), passes), 1e-4)


@every_isa
@pytest.mark.parametrize("window", [None, 70, 71])
def test_a_bf16_cache_gives_each_entry_its_own_weight(isa, window):
    """Scores are whole powers of two and values whole numbers, so that no instruction set rounds anything."""
    ops, count, size = CpuOps(2, isa), 149, 64
    queries, keys, values = torch.randint(-1, 2, (3, count, size)).float()
    shape = CacheShape((Pages(1, size),), torch.bfloat16)
    layer, qkv = KVCache(ops, shape, max(PAGES) + 1).layers[0], torch.cat([queries, keys, values], dim=1)
    batch = Batch.of([Span(0, [0] * count, chain_parents(count), 0, PAGES)])
    layer.store(qkv, None, None, ops.plan_slots(batch.slots))
    actual = layer.attend(qkv, ops.plan_views(batch.visibility(window=window)), Scoring(math.log(2)))
    weights = (queries @ keys.T).exp2().tril().triu(1 - (window or count))
    assert_near(actual, weights / weights.sum(1, keepdim=True) @ values)


@every_isa
@every_dtype
@settings(max_examples=25)
@given(tree_parents(), *attention_sizes)
def test_a_tree_row_is_bit_identical_to_decoding_its_path(isa, dtype, parents, num_cached, head_size, group, window):
    case = AttentionCase(num_cached, len(parents), head_size, group, dtype)
    together = case.run(CpuOps(3, isa), [([num_cached + row for row in range(len(parents))], parents)], window=window)
    for row in range(len(parents)):
        one_by_one = [([num_cached + step], chain_parents(1)) for step in path_to(parents, row)]
        assert torch.equal(case.run(CpuOps(1, isa), one_by_one, window=window)[0], together[row])


def test_an_fp16_cache_rounds_to_nearest_and_never_overflows():
    halves = torch.arange(0x7C00).short().view(torch.float16).float()
    between = (halves[1:] + halves[:-1]) / 2
    numbers = torch.cat([halves, -between, between.nextafter(halves[1:]), torch.tensor([1e9, -65520.0])])
    ops = CpuOps(1)
    keys, values = torch.zeros(2, 1, 1, len(numbers), 32, dtype=torch.float16)
    layer = ops.cache_layer(keys, values.view(1, 1, 32, -1))
    layer.store(numbers.repeat(1, 2), None, None, ops.plan_slots([0]))
    assert torch.equal(keys[0, 0, :, 0], numbers.clamp(-65504, 65504).half())


def test_the_environment_forces_an_instruction_set(monkeypatch):
    monkeypatch.setenv("FOREDRAFT_ISA", "portable")
    assert CpuOps(1).description == "cpu (portable)"
    monkeypatch.setenv("FOREDRAFT_ISA", "sve9")
    with pytest.raises(ForedraftError, match=r"FOREDRAFT_ISA.*sve9"):
        CpuOps(1)


def test_the_bindings_refuse_what_would_leave_an_array():
    ops = CpuOps(1)
    with pytest.raises(ValueError, match="shapes differ"):
        ops.pack([Weight.of(torch.ones(4, 8))])(torch.ones(1, 9))
    layer = KVCache(ops, CacheShape((Pages(1, 4),), torch.float32), num_pages=1).layers[0]
    with pytest.raises(ValueError, match="slot in the cache"):
        layer.store(torch.ones(1, 12), torch.ones(1, 4), None, ops.plan_slots([32]))
    with pytest.raises(ValueError, match="view of the cache"):
        layer.attend(torch.ones(1, 12), ops.plan_views(Batch.of([Span(0, [0], [-1], 0, [1])]).visibility()))
