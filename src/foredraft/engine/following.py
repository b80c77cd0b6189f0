"""Keeping one drafter up with what the target commits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.core.batch import PAGE_SIZE, Batch, Span, chain_parents, pages_for
from foredraft.core.sequence import Request
from foredraft.drafters.protocol import Drafter

MOST_UNREAD_BYTES = 64 << 20


class Committed(NamedTuple):
    """A chain of rows."""

    span: Span
    features: Tensor | None  # of all drafters' taps; they may be those of a whole pass
    start: int = 0  # of its rows in `features`


class Follower:
    """While a drafter rests, its rows wait, so that it reads its weights once for many steps."""

    def __init__(self, drafter: Drafter, cache: ModelCache, all_taps: Sequence[int]) -> None:
        self.drafter = drafter
        self.cache = cache
        self._num_taps = len(all_taps)
        self._places = None if tuple(drafter.taps) == tuple(all_taps) else [all_taps.index(t) for t in drafter.taps]
        self.torn: Sequence[int] = ()  # the requests whose rows were being taken in when it was last interrupted
        self._waiting: dict[int, list[Committed]] = {}  # by request

    def add(self, chains: Sequence[Committed]) -> None:
        for chain in chains:
            self._waiting.setdefault(chain.span.request_id, []).append(chain)

    def follow(self, drafted: Sequence[int], due: Sequence[int]) -> None:
        """After a step: for the requests that it drafted for, and those whose pages may now be shared or given back."""
        self._catch_up([*drafted, *due])

    def prepare(self, requests: Sequence[Request]) -> None:
        """Before it drafts for them."""
        self._catch_up([request.id for request in requests])

    def num_unread(self, requests: Sequence[Request]) -> int:
        """About how many rows `prepare` would read that could otherwise be spared."""
        return 0

    def discard(self, pages: Sequence[int]) -> None:
        self.cache.discard(pages)

    def discard_frames(self, pages: Sequence[int]) -> None:
        self.cache.discard_frames(pages)

    def release(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        self.drafter.release(request_id)

    def _catch_up(self, request_ids: Sequence[int]) -> None:
        self.torn = [id for id in dict.fromkeys(request_ids) if id in self._waiting]
        if runs := [self._waiting.pop(id) for id in self.torn]:
            self._observe(runs)
        self.torn = ()

    def _observe(self, runs: Sequence[Sequence[Committed]]) -> None:
        features = None
        if self.drafter.taps:
            features = _features([chain for run in runs for chain in run])
            if self._places is not None:
                features = features.unflatten(1, (self._num_taps, -1))[:, self._places].flatten(1)
        self.drafter.observe(Batch.of(map(_joined, runs)), features, self.cache)


class LazyFollower(Follower):
    """For a drafter whose rows stand alone. Their features are kept with their pages until a draft reads those.

    So a rest costs next to nothing, and of a long prompt only the last window is read. A request that begins with
    another's pages finds the features there.
    """

    def __init__(self, drafter: Drafter, cache: ModelCache, all_taps: Sequence[int]) -> None:
        super().__init__(drafter, cache, all_taps)
        self._unread: dict[int, list[Committed]] = {}  # by page, the oldest first
        self._unread_bytes = 0
        self._num_read: dict[int, int] = {}  # by request: the rows up to which all that it sees has been read

    def follow(self, drafted: Sequence[int], due: Sequence[int]) -> None:
        self._catch_up(drafted)
        self.torn = due
        for run in [self._waiting.pop(id) for id in due if id in self._waiting]:
            self._put_off(run)
        self.torn = ()
        while self._unread_bytes > MOST_UNREAD_BYTES:
            self._read(list(self._unread)[: 1 + len(self._unread) // 16])

    def prepare(self, requests: Sequence[Request]) -> None:
        if self._unread:
            self._read([page for request in requests for page in request.pages[self._unread_places(request)]])
        super().prepare(requests)
        self._num_read.update((request.id, request.num_cached) for request in requests)

    def num_unread(self, requests: Sequence[Request]) -> int:
        pages = {page for request in requests for page in request.pages[self._unread_places(request)]}
        runs = [self._unread[page] for page in pages & self._unread.keys()]
        runs += [self._waiting.get(request.id, []) for request in requests]
        return sum(len(chain.span.tokens) for run in runs for chain in run)

    def discard(self, pages: Sequence[int]) -> None:
        self._forget(pages)
        super().discard(pages)

    def discard_frames(self, pages: Sequence[int]) -> None:
        self._forget(pages)
        super().discard_frames(pages)

    def release(self, request_id: int) -> None:
        self._num_read.pop(request_id, None)
        super().release(request_id)

    def _first_unread(self, request: Request) -> int:
        window = self.drafter.cache_shape.window
        return max(self._num_read.get(request.id, 0), request.num_cached - window if window else 0)

    def _unread_places(self, request: Request) -> slice:
        return slice(self._first_unread(request) // PAGE_SIZE, pages_for(request.num_cached))

    def _put_off(self, run: Sequence[Committed]) -> None:
        """Each page gets a copy, as a view would keep a whole pass alive."""
        span = _joined(run)
        features = _features(run)
        first = span.num_cached
        for place in range(first // PAGE_SIZE, pages_for(first + len(span.tokens))):
            rows = slice(max(0, place * PAGE_SIZE - first), (place + 1) * PAGE_SIZE - first)
            own = features[rows].clone()
            chain = Committed(_chain(span, span.tokens[rows], first + rows.start), own)
            self._unread.setdefault(span.pages[place], []).append(chain)
            self._unread_bytes += own.nbytes

    def _read(self, pages: Sequence[int]) -> None:
        """They are forgotten only afterwards, so that an interruption loses nothing that other requests share."""
        unread = [page for page in dict.fromkeys(pages) if page in self._unread]
        if unread:
            self._observe([[chain] for page in unread for chain in self._unread[page]])
            self._forget(unread)

    def _forget(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._unread_bytes -= sum(_features([chain]).nbytes for chain in self._unread.pop(page, ()))


def can_be_lazy(drafter: Drafter) -> bool:
    """Where only some layers slide, a page may lose its frame and keep the rest."""
    shape = drafter.cache_shape
    return getattr(drafter, "rows_stand_alone", False) and not (shape.full_page_bytes and shape.sliding_page_bytes)


def _features(chains: Sequence[Committed]) -> Tensor:
    parts = [rows[start : start + len(span.tokens)] for span, rows, start in chains if rows is not None]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _joined(run: Sequence[Committed]) -> Span:
    if len(run) == 1:
        return run[0].span
    return _chain(run[-1].span, [token for chain in run for token in chain.span.tokens], run[0].span.num_cached)


def _chain(like: Span, tokens: Sequence[int], num_cached: int) -> Span:
    return replace(like, tokens=tokens, parents=chain_parents(len(tokens)), num_cached=num_cached)
