"""No bit of a row depends on the rest of its pass. The interpreter shows the order of sums, and a card all else."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.core.batch import PAGE_SIZE, Batch, Span, chain_parents, pages_for
from foredraft.ops.cuda import views
from foredraft.ops.device import HOST
from foredraft.ops.formats import Format
from foredraft.ops.protocol import SILU, Norm, Scoring
from tests.ops.weights import weight_in
from tests.support.gpu import HAS_GPU, kernels, on
from tests.support.strategies import path_to, tree_parents

pytestmark = pytest.mark.slow

TREE = [-1, 0, 0, 1, 2, 4, 2, 5, 3, 7, 9, 0, 11, 10, 13, 14, 6, 15, 17]
KV_HEADS, GROUP, SIZE = (2, 4, 128) if HAS_GPU else (1, 2, 16)


@pytest.mark.skipif(not HAS_GPU, reason="only a card's tiles differ in their arithmetic")
@pytest.mark.parametrize("format", [Format.BF16, Format.FP16, Format.INT8, Format.FP8, Format.Q4_K], ids=str)
@pytest.mark.parametrize("width", [2048, 16384])
def test_a_product_row_depends_on_no_other_row(format, width):
    torch.manual_seed(0)
    ops, inputs = kernels("cuda"), torch.randn(1100, 1024)
    weights = [weight_in(format, torch.randn(width // 2, 1024) / 32)] * 2
    linear = ops.pack(weights, norm=on(ops, Norm(torch.randn(1024), 1e-6)), gate=SILU)
    together = linear(on(ops, inputs))
    for rows in (1, 16, 32, 64, 128, 256, 512):
        assert torch.equal(linear(on(ops, inputs[-rows:])), together[-rows:]), rows


@pytest.mark.parametrize(
    ("num_cached", "window"),
    [(125, None), (250, 100), *([(4090, None), (9000, None), (9000, 4096)] if HAS_GPU else [])],
)
def test_a_tree_row_beside_a_prompt_is_bit_identical_to_decoding_its_path_alone(num_cached, window):
    torch.manual_seed(0)
    ops, num_pages = kernels("cuda"), pages_for(num_cached + len(TREE))
    dtype = torch.bfloat16 if HAS_GPU else torch.float32
    keys = on(ops, torch.randn(num_pages, KV_HEADS, SIZE, PAGE_SIZE).to(dtype))
    layer = ops.cache_layer(keys, on(ops, torch.randn(num_pages, KV_HEADS, PAGE_SIZE, SIZE).to(dtype)))
    pages = torch.randperm(num_pages).tolist()
    qkv = torch.randn(len(TREE), KV_HEADS * (GROUP + 2) * SIZE)
    scoring = on(ops, Scoring(None, torch.randn(KV_HEADS * GROUP)))

    def attend(rows, spans):
        seen = Batch.of(spans).visibility(window=window).trimmed()
        return layer.attend(on(ops, rows), ops.plan_views(seen), scoring).cpu()

    def store(rows):
        batch = Batch.of([Span(0, rows, chain_parents(len(rows)), num_cached, pages)])
        layer.store(on(ops, qkv[rows]), None, None, ops.plan_slots(batch.slots))

    store(list(range(len(TREE))))
    tree = Span(0, TREE, TREE, num_cached, pages)
    size = num_cached if HAS_GPU else 40
    prompt = Span(1, range(size), chain_parents(size), num_cached - size, pages)
    in_the_tree = attend(qkv, [tree])
    assert torch.equal(
        attend(torch.cat([qkv, torch.randn(size, qkv.shape[1])]), [tree, prompt])[: len(TREE)], in_the_tree
    )
    for row in range(len(TREE)) if HAS_GPU else (1, 2, 8, 12, 18):
        store(path := path_to(TREE, row))
        alone = attend(qkv[[row]], [Span(0, [0], [-1], num_cached + len(path) - 1, pages)])
        assert torch.equal(alone[0], in_the_tree[row]), row


@settings(max_examples=60)
@given(
    st.lists(st.tuples(tree_parents(max_size=40), st.integers(0, 70) | st.integers(0, 40_000)), min_size=1, max_size=4),
    st.none() | st.integers(40, 5000),
)
def test_the_tasks_give_each_row_its_entries_in_order_and_cut_at_fixed_places(requests, window):
    spans = [Span(0, parents, parents, cached, range(pages_for(cached + len(parents)))) for parents, cached in requests]
    batch = Batch.of(spans)
    whole = batch.visibility(window=window)
    plan = views.plan_views(whole.trimmed(), HOST)
    table, size = plan.table.tolist(), len(views.Task._fields)
    tasks = [views.Task(*table[start : start + size]) for start in range(table[1], table[1] + table[0] * size, size)]
    parts = []
    for row in range(len(batch.tokens)):
        begin, shared_end, first_part, num_parts = table[views.HEADER + 4 * row :][:4]
        own = sorted((t for t in tasks if 0 <= row - t.first_row < t.num_rows), key=lambda task: task.part)
        assert [task.part for task in own] == list(range(num_parts))
        assert all(task.num_stretches == 1 for task in own[1:])
        parts += range(first_part, first_part + num_parts)
        found, cuts = [], []
        for task in own:
            shift = table[task.pages_at] * PAGE_SIZE
            high = min(task.high, shared_end) if task.fork == views.NO_FORK else task.high
            for low, end in itertools.pairwise(table[task.bounds_at :][: task.num_stretches + 1]):
                entries = range(max(low, task.low, begin), min(end, high))
                cuts += [shift + entry for entry in entries[:1]]
                found += [shift + (entry if entry < task.fork else table[task.branch_at + entry]) for entry in entries]
        first, index = whole.begins[row], batch.indices[row]
        assert found == [*range(first, whole.ends[row]), *whole.branches[row]]
        assert cuts == [first, *(start for start in views._STRETCH_STARTS if first < start <= index)]
    assert parts == list(range(len(parts)))
    assert len(parts) <= plan.num_parts
