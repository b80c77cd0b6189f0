"""The memory behind the pages: every layer's keys and values.

A request has one list of pages for all layers. A full layer keeps a page under its own number. The sliding layers
have a smaller pool of frames, and a page has one of those only from its first write until it is discarded.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from foredraft.cache.pages import PagePool
from foredraft.cache.shapes import CacheShape, Pages, SharedPages
from foredraft.core.batch import PAGE_SIZE, Batch, Span, Visibility, slot_of
from foredraft.core.memory import HUGE_PAGE_BYTES, Region
from foredraft.ops.device import put, reserve
from foredraft.ops.protocol import CacheLayer, Ops

Move = tuple[int, int]
"""The slot that is written, and the one that is read."""

_LEAST_CHUNK_ROWS = 8


class Bank:
    """The keys and values of the layers that declared the same pages, so that one copy serves them all."""

    def __init__(self, ops: Ops, pages: Pages, dtype: torch.dtype, num_layers: int, num_pages: int) -> None:
        self.slides = pages.slides
        self._region = reserve(num_layers * num_pages * pages.page_bytes(dtype), ops.device)
        numbers = self._region.bytes.view(dtype)
        blocks = (num_layers, num_pages, pages.kv_heads)
        num_keys = num_layers * num_pages * pages.kv_heads * pages.key_rows(dtype) * PAGE_SIZE
        self.keys = numbers[:num_keys].view(*blocks, pages.key_rows(dtype), PAGE_SIZE)
        self.values = numbers[num_keys:].view(*blocks, PAGE_SIZE, pages.value_size)
        self._in_huge_pages: set[int] = set()

    def move(self, moves: Sequence[Move]) -> None:
        """No move may overwrite a slot that a later one reads."""
        places: Any = [[divmod(slot, PAGE_SIZE) for slot in move] for move in moves]
        if not isinstance(self._region, Region):  # on a CPU, slices are quicker than a gather
            places = [put(torch.tensor(places).permute(1, 2, 0), self.keys.device)]
        for (page, offset), (from_page, from_offset) in places:
            self.keys[:, page, :, :, offset] = self.keys[:, from_page, :, :, from_offset]
            self.values[:, page, :, offset] = self.values[:, from_page, :, from_offset]

    def expect(self, pages: Iterable[int]) -> None:
        """These are about to be filled, so huge pages of memory, which are read faster, waste nothing in long runs."""
        if not isinstance(self._region, Region):
            return
        for run in _runs(set(pages) - self._in_huge_pages):
            if len(run) * self.values[0, 0].nbytes >= HUGE_PAGE_BYTES:
                self._in_huge_pages.update(run)
                for part in self._parts(run):
                    self._region.advise_huge_pages(part, True)

    def discard(self, pages: Iterable[int]) -> None:
        """Give these pages' memory back to the system, if it is the host's, and lose their contents."""
        if not isinstance(self._region, Region):
            return
        for run in _runs(pages):
            was_huge = not self._in_huge_pages.isdisjoint(run)
            self._in_huge_pages.difference_update(run)
            for part in self._parts(run):
                if was_huge:  # or the system would fill the gap again
                    self._region.advise_huge_pages(part, False)
                self._region.discard(part)

    def _parts(self, run: range) -> list[torch.Tensor]:
        return [*self.keys[:, run.start : run.stop], *self.values[:, run.start : run.stop]]


def _runs(pages: Iterable[int]) -> Iterator[range]:
    for _, run in itertools.groupby(enumerate(sorted(pages)), key=lambda pair: pair[1] - pair[0]):
        neighbours = [page for _, page in run]
        yield range(neighbours[0], neighbours[-1] + 1)


class KVCache:
    """Every rank gets the same calls in the same order, so all give a page the same frame."""

    def __init__(self, ops: Ops, shape: CacheShape, num_pages: int, num_frames: int | None = None) -> None:
        self.shape = shape
        self._pool = PagePool(num_pages if num_frames is None else num_frames)
        self.frames: dict[int, int] = {}  # by page
        self.banks: list[Bank] = []
        alike = defaultdict[Pages, list[int]](list)
        for layer, pages in shape.paged.items():
            alike[pages].append(layer)
        kept: dict[int, CacheLayer] = {}
        for pages, layers in alike.items():
            bank = Bank(ops, pages, shape.dtype, len(layers), self._pool.num_pages if pages.slides else num_pages)
            self.banks.append(bank)
            kept.update(zip(layers, map(ops.cache_layer, bank.keys, bank.values), strict=True))
        shared = {layer: kept[each.layer] for layer, each in enumerate(shape.layers) if isinstance(each, SharedPages)}
        self.layers = kept | shared

    def expect(self, batch: Batch) -> None:
        """Before a pass. A chunk of a prompt tells that the rest of its request's pages will be filled too."""
        for span in batch.spans:
            if span.num_certain >= _LEAST_CHUNK_ROWS:
                for bank in self.banks:
                    if not bank.slides:
                        bank.expect(span.pages[span.num_cached // PAGE_SIZE :])

    def slots(self, batch: Batch, window: int | None) -> list[int]:
        """Where the layers that declared this window store the rows. All that slide have the same slots."""
        return batch.slots if window is None else [self._sliding_slot(slot) for slot in batch.slots]

    def visibility(
        self, batch: Batch, window: int | None, *, causal: bool = True, whole_images: bool = False
    ) -> Visibility:
        """`Batch.visibility`, for the layers that declared this window."""
        seen = batch.visibility(causal=causal, window=window, whole_images=whole_images)
        if window is None:
            return seen
        for page in dict.fromkeys(slot // PAGE_SIZE for slot in batch.slots):
            self._frame(page)
        seen = seen.trimmed()
        return replace(seen, pages=[[self.frames[page] for page in pages] for pages in seen.pages])

    def commit(self, spans: Sequence[Span], paths: Sequence[Sequence[int]]) -> None:
        """Keep each span's rows on its path, as the entries that follow its cached context. A path ascends."""
        moves = [
            (slot_of(span.pages, span.num_cached + place), slot_of(span.pages, span.num_cached + row))
            for span, path in zip(spans, paths, strict=True)
            for place, row in enumerate(path)
            if place != row
        ]
        if not moves:
            return
        for bank in self.banks:
            if bank.slides:
                bank.move([(self._sliding_slot(written), self._sliding_slot(read)) for written, read in moves])
            else:
                bank.move(moves)

    def discard(self, pages: Sequence[int]) -> None:
        """Lose these pages' contents in every layer."""
        self.discard_frames(pages)
        for bank in self.banks:
            if not bank.slides:
                bank.discard(pages)

    def discard_frames(self, pages: Iterable[int]) -> None:
        """Lose these pages' contents in the sliding layers."""
        frames = [self.frames.pop(page) for page in pages if page in self.frames]
        self._pool.give_back(frames)
        for bank in self.banks:
            if bank.slides:
                bank.discard(frames)

    def _frame(self, page: int) -> int:
        if page not in self.frames:
            self.frames[page] = self._pool.take()
        return self.frames[page]

    def _sliding_slot(self, slot: int) -> int:
        page, offset = divmod(slot, PAGE_SIZE)
        return self._frame(page) * PAGE_SIZE + offset
