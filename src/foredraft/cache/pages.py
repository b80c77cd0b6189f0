"""Which pages of the cache are free."""

import heapq
from collections.abc import Iterable


class PagePool:
    """Hands out the lowest free page first, so that its bookkeeping grows with use and not with the cache."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._returned: list[int] = []  # a heap
        self._num_ever_used = 0

    @property
    def num_used(self) -> int:
        return self._num_ever_used - len(self._returned)

    def take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        if self._num_ever_used == self.num_pages:
            raise RuntimeError("none is free, although the scheduler counted them")
        self._num_ever_used += 1
        return self._num_ever_used - 1

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._returned, page)
