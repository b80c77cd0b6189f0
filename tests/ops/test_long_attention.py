"""Attention over several blocks and stretches, which threads divide, and the 8-bit cache."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.cache.kv import KVCache
from foredraft.cache.shapes import CacheShape, Pages
from foredraft.core.batch import Batch, Span, chain_parents, pages_for
from foredraft.ops.cpu import CpuOps, supported_instruction_sets
from foredraft.ops.protocol import Scoring
from foredraft.ops.reference import TorchOps
from tests.support.gpu import with_their_tiers
from tests.support.strategies import path_to, tree_parents

every_isa = pytest.mark.parametrize("isa", with_their_tiers(supported_instruction_sets()))
KV_HEADS = 2


class Case:
    """A context whose later keys are longer, so that the highest score keeps rising."""

    def __init__(self, ops, dtype, length, size, group):
        self.generator = torch.Generator().manual_seed(length)
        self.ops, self.length, self.size, self.group = ops, length, size, group
        self.pages = torch.randperm(pages_for(length + 150), generator=self.generator).tolist()
        cache = KVCache(ops, CacheShape((Pages(KV_HEADS, size),), dtype), len(self.pages))
        for numbers in (cache.banks[0].keys, cache.banks[0].values) if isinstance(ops, CpuOps) else ():
            numbers.view(torch.uint8).fill_(0xFF)  # not a number, nor a scale
        self.layer = cache.layers[0]
        self.scoring = Scoring(None, 3 * self.noise(KV_HEADS * group) if length % 2 else None)
        if length:
            entries = self.noise(length, 2 * KV_HEADS * size) * torch.linspace(1, 3, length)[:, None]
            slots = Batch.of([Span(0, [0] * length, chain_parents(length), 0, self.pages)]).slots
            self.layer.store(entries, None, None, ops.plan_slots(slots))

    def noise(self, *shape):
        return torch.randn(*shape, generator=self.generator)

    def rows(self, count):
        return self.noise(count, KV_HEADS * (self.group + 2) * self.size)

    def attend(self, rows, parents, window=None, skipped=0):
        batch = Batch.of([Span(0, [0] * len(rows), parents, self.length + skipped, self.pages)])
        self.layer.store(rows, None, None, self.ops.plan_slots(batch.slots))
        return self.layer.attend(rows, self.ops.plan_views(batch.visibility(window=window).trimmed()), self.scoring)


def just_below(*edges):
    return st.builds(int.__sub__, st.sampled_from(edges), st.integers(0, 6))


cases = (just_below(6, 512, 1024, 2048, 2100), st.sampled_from([6, 40, 64]), st.integers(1, 5))
windows = st.none() | st.sampled_from([3, 514, 1030])


@every_isa
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@settings(max_examples=8)
@given(tree_parents(max_size=12) | st.just(chain_parents(130)), windows, *cases)
def test_it_matches_its_twin(isa, dtype, parents, window, length, size, group):
    both = (Case(ops, dtype, length, size, group) for ops in (CpuOps(3, isa), TorchOps()))
    actual, expected = (case.attend(case.rows(len(parents)), parents, window) for case in both)
    rounds = isa == "avx512-bf16" and dtype != torch.float32  # its queries and weights
    torch.testing.assert_close(actual, expected, rtol=0, atol=(0.02 if rounds else 2e-5) * float(expected.abs().max()))


@every_isa
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@settings(max_examples=15)
@given(tree_parents(max_size=12) | st.just(chain_parents(110)), st.integers(1, 5), windows, *cases)
def test_a_row_is_bit_identical_to_decoding_its_path(isa, dtype, parents, threads, window, length, size, group):
    case, alone = (Case(CpuOps(count, isa), dtype, length, size, group) for count in (threads, 1))
    rows = case.rows(len(parents))
    together = case.attend(rows, parents, window)
    for leaf in set(range(len(parents))) - set(parents):
        for depth, row in enumerate(path_to(parents, leaf)):
            assert torch.equal(alone.attend(rows[row : row + 1], chain_parents(1), window, depth)[0], together[row])


@every_isa
def test_long_and_short_requests_share_a_pass_and_keep_their_bits(isa):
    case = Case(CpuOps(4, isa), torch.bfloat16, 3000, 32, 3)
    spans = [
        Span(0, [0] * rows, chain_parents(rows), length, case.pages) for length, rows in ((2990, 2), (9, 1), (1020, 9))
    ]
    queries = case.noise(12, KV_HEADS * 3 * 32)

    def attended(rows, spans):
        return case.layer.attend(rows, case.ops.plan_views(Batch.of(spans).visibility()), queries_only=True)

    apart = [attended(rows, [span]) for rows, span in zip(queries.split([2, 1, 9]), spans, strict=True)]
    assert torch.equal(attended(queries, spans), torch.cat(apart))


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("size", [64, 96])
def test_large_channels_of_keys_do_not_drown_the_others_in_8_bits(backend, size):
    torch.manual_seed(0)
    ops = TorchOps() if backend == "torch" else CpuOps(1)
    queries, keys, values = torch.randn(3, 200, size)
    keys[:, 5], queries[:, 5] = keys[:, 5] + 60, 0
    values *= torch.logspace(-1, 1, 200)[:, None]
    layer = KVCache(ops, CacheShape((Pages(1, size),), torch.int8), 7).layers[0]
    batch = Batch.of([Span(0, [0] * 200, chain_parents(200), 0, range(7))])
    qkv = torch.cat([queries, keys, values], dim=1)
    layer.store(qkv, None, None, ops.plan_slots(batch.slots))

    def error_of(attended):
        return (attended - exactly(keys)).norm() / exactly(keys).norm()

    def exactly(keys):
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)

    steps = keys.abs().amax(1, keepdim=True) / 127
    unmixed = error_of(exactly((keys / steps).round() * steps))
    assert error_of(layer.attend(qkv, ops.plan_views(batch.visibility()))) < unmixed / 4


@every_isa
def test_8_bit_entries_are_the_twins_and_a_number_that_is_not_finite_stays_so(isa):
    torch.manual_seed(0)
    rows = torch.randn(32, 3 * 40) * torch.logspace(-38, 30, 32)[:, None]
    rows[0] = 0
    caches = []
    for ops in (TorchOps(), CpuOps(1, isa)):
        caches.append(KVCache(ops, CacheShape((Pages(1, 40),), torch.int8), 1))
        caches[-1].layers[0].store(rows, None, None, ops.plan_slots(range(32)))
    assert torch.equal(*(cache.banks[0].keys for cache in caches))
    assert torch.equal(*(cache.banks[0].values for cache in caches))
    batch = Batch.of([Span(0, [0], chain_parents(1), 3, [0])])
    for column in (45, 85):
        row = torch.ones(1, 3 * 40).index_fill(1, torch.tensor(column), torch.nan)
        caches[1].layers[0].store(row, None, None, ops.plan_slots(batch.slots))
        assert caches[1].layers[0].attend(row, ops.plan_views(batch.visibility())).isnan().all()
