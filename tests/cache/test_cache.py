import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foredraft.cache.kv import KVCache
from foredraft.cache.pages import PagePool
from foredraft.cache.shapes import CacheShape, Pages
from foredraft.core.batch import PAGE_SIZE, Batch, Span, chain_parents, slot_of
from foredraft.ops.reference import TorchOps
from tests.support.strategies import path_to, tree_parents


@given(st.lists(st.none() | st.integers(0, 7)))
def test_the_pool_always_gives_the_lowest_free_page(actions):
    pool, used = PagePool(8), set()
    for page in actions:
        if page in used:
            pool.give_back([page])
            used.remove(page)
        elif len(used) == 8:
            with pytest.raises(RuntimeError):
                pool.take()
        else:
            lowest = min(set(range(8)) - used)
            assert pool.take() == lowest
            used.add(lowest)
        assert pool.num_used == len(used)


@given(tree_parents(), st.integers(0, 50), st.data())
def test_a_commit_moves_its_path_behind_the_context_and_nothing_else(parents, num_cached, data):
    cache, pages = KVCache(TorchOps(), CacheShape((Pages(2, 4),) * 2, torch.float32), num_pages=3), [2, 0]
    slot_numbers = torch.arange(3.0 * PAGE_SIZE).view(3, 1, PAGE_SIZE)
    cache.banks[0].keys[:], cache.banks[0].values[:] = slot_numbers[:, :, None], -slot_numbers[..., None]
    path = path_to(parents, data.draw(st.integers(0, len(parents) - 1)))

    cache.commit([Span(0, [0] * len(parents), parents, num_cached, pages)], [path])

    for place, row in enumerate(path):
        slot_numbers.view(-1)[slot_of(pages, num_cached + place)] = slot_of(pages, num_cached + row)
    assert (cache.banks[0].keys == slot_numbers[:, :, None]).all()
    assert (cache.banks[0].values == -slot_numbers[..., None]).all()


def test_page_bytes_is_what_a_page_takes():
    shape = CacheShape((Pages(2, 40),) * 3, torch.bfloat16)
    cache = KVCache(TorchOps(), shape, num_pages=5)
    assert (
        cache.banks[0].keys.nbytes + cache.banks[0].values.nbytes
        == 5 * shape.page_bytes
        == 5 * 3 * 2 * 32 * (40 + 64) * 2
    )


@pytest.mark.parametrize("head_size", [6, 512])
def test_discarding_pages_leaves_their_neighbours_whole(head_size):
    cache = KVCache(TorchOps(), CacheShape((Pages(1, head_size),) * 2, torch.float32), num_pages=7)
    cache.banks[0].keys[:], cache.banks[0].values[:] = 1, 1
    cache.discard([5, 1, 2])
    for numbers in (cache.banks[0].keys, cache.banks[0].values):
        assert numbers[:, [0, 3, 4, 6]].all()
        assert head_size == 6 or not numbers[:, [1, 2, 5]].any()  # only whole pages of the system can go back


def asks_for_huge_pages(tensor):
    """By the flags of the mapping that holds its first byte."""
    for mapping in re.finditer(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S):
        if int(mapping[1], 16) <= tensor.data_ptr() < int(mapping[2], 16):
            return "hg" in mapping[3].split()
    raise AssertionError("it is not mapped")


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has no huge pages")
def test_only_a_long_prompts_pages_ask_for_huge_ones_and_only_until_they_are_discarded():
    cache = KVCache(TorchOps(), CacheShape((Pages(8, 128),), torch.float32), num_pages=100)  # 16 fill a huge page
    keys, rows = cache.banks[0].keys[0], ([0] * 64, chain_parents(64))
    cache.expect(Batch.of([Span(0, *rows, 0, range(10)), Span(1, *rows, 0, range(20, 80))]))
    assert [asks_for_huge_pages(keys[page]) for page in (5, 19, 40, 60, 80)] == [False, False, True, True, False]
    cache.discard([40])
    assert [asks_for_huge_pages(keys[page]) for page in (40, 60)] == [False, True]
