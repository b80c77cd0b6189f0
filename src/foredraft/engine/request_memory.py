"""What the target and the drafter hold for a request: restored on a prefix hit, published, and forgotten."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from foredraft.cache.model import ModelCache, Snapshot
from foredraft.cache.prefix import PrefixCache, PrefixRules
from foredraft.cache.window import Window
from foredraft.core.sequence import Request
from foredraft.engine.drafting import Drafting
from foredraft.engine.following import Follower
from foredraft.engine.limits import Limits


class RequestMemory:
    def __init__(self, target: ModelCache, drafting: Drafting, limits: Limits) -> None:
        self._target = target
        self._limits = limits
        self._holders: list[ModelCache | Follower] = []
        self.pages = PrefixCache(limits.num_pages, PrefixRules(), partial(_discard, self._holders))
        self.begin_with(drafting)

    def begin_with(self, drafting: Drafting) -> None:
        """No request may be running. The prefix cache is emptied, as its pages hold nothing of these drafters."""
        self.pages.clear()
        target = self._target
        limits = self._limits
        self._drafts = [follower.cache for follower in drafting.followers]
        self._drafting = drafting
        self._holders[:] = [target, *drafting.followers]
        caches = [target, *self._drafts]
        self.is_recurrent = any(cache.recurrent for cache in caches)
        self.pages.rules = PrefixRules(
            capacity_bytes=limits.prefix_cache_bytes,
            growth_bytes=limits.prefix_growth_bytes,
            page_bytes=sum(cache.kv.shape.full_page_bytes for cache in caches),
            state_bytes=sum(cache.kv.shape.seat_bytes for cache in caches),
        )
        self.pages.windows = [
            Window(
                size=cache.kv.shape.widest_window,
                frame_bytes=cache.kv.shape.sliding_page_bytes,
                num_frames=limits.num_frames(cache.kv.shape),
                num_pages=limits.num_pages,
                max_rows=limits.max_rows,
                is_drafters=cache is not target,
                on_free=holder.discard_frames,
            )
            for cache, holder in zip(caches, self._holders, strict=True)
            if cache.kv.shape.widest_window is not None
        ]

    def restore(self, request: Request, states: object) -> None:
        if states:
            for cache, snapshot in zip(self._recurrent(request), cast(list[Snapshot], states), strict=True):
                cache.restore(request.id, snapshot, request.num_cached)

    def settle(self, request: Request) -> None:
        """After a step has committed the request's rows."""
        self.pages.publish(request)
        if request.num_cached in request.pauses:
            caches = self._recurrent(request)
            lengths = {cache.recurrent.lengths.get(request.id) for cache in caches if cache.recurrent}
            if lengths <= {request.num_cached}:  # a drafter may lag
                self.pages.keep_states(request, [cache.snapshot(request.id) for cache in caches])

    def forget(self, request: Request) -> None:
        for cache in self._recurrent(request):
            cache.release(request.id)
        if request.speculate:
            self._drafting.release(request.id)

    def _recurrent(self, request: Request) -> list[ModelCache]:
        caches = (self._target, *self._drafts) if request.speculate else (self._target,)
        return [cache for cache in caches if cache.recurrent]


def _discard(holders: Sequence[ModelCache | Follower], pages: Sequence[int]) -> None:
    for holder in holders:
        holder.discard(pages)
