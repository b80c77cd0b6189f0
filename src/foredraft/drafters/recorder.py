"""A drafter that never drafts, and keeps the target's states for training or for a replay."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.cache.shapes import NO_CACHE
from foredraft.core.batch import PAGE_SIZE, Batch, Draft, pages_for
from foredraft.drafters.protocol import DraftQuery
from foredraft.sampling.sampler import Sampler


class Recorder:
    """It keeps the states by page, so a request that begins with another's pages gets that one's states too."""

    cache_shape = NO_CACHE
    max_depth = 1

    def __init__(self, taps: Sequence[int], dtype: torch.dtype) -> None:
        self.taps = taps
        self._dtype = dtype
        self._pages: dict[int, Tensor] = {}
        self._requests: dict[int, tuple[list[Tensor], int]] = {}  # the pages, and the number of rows in them

    def observe(self, rows: Batch, features: Tensor | None, cache: ModelCache) -> None:
        assert features is not None, "a recorder has taps"
        for span, own in zip(rows.spans, features.cpu().split([len(each.tokens) for each in rows.spans]), strict=True):
            for index, states in enumerate(own, span.num_cached):
                place, offset = divmod(index, PAGE_SIZE)
                if not offset:  # not in place: the page's former holder may not have been taken yet
                    self._pages[span.pages[place]] = torch.empty(PAGE_SIZE, len(states), dtype=self._dtype)
                self._pages[span.pages[place]][offset] = states
            length = span.num_cached + len(own)
            _, known = self._requests.get(span.request_id, ([], 0))
            if length > known:  # a preempted request is read again
                pages = [self._pages[page] for page in span.pages[: pages_for(length)]]
                self._requests[span.request_id] = pages, length

    def propose(self, queries: Sequence[DraftQuery], cache: ModelCache, sampler: Sampler) -> list[Draft]:
        return [Draft() for _ in queries]

    def release(self, request_id: int) -> None:
        """The states wait for `take`."""

    def take(self, request_id: int) -> Tensor:
        pages, length = self._requests.pop(request_id, ([torch.empty(0, 0)], 0))
        return torch.cat(pages)[:length]
