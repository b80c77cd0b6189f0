"""A drafter that never drafts, and keeps the target's states for training or for a replay."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from foredraft.batch import Batch, Draft
from foredraft.cache.kv import NO_CACHE
from foredraft.cache.model import ModelCache
from foredraft.drafters.protocol import DraftQuery
from foredraft.sampling.sampler import Sampler


class Recorder:
    cache_shape = NO_CACHE

    def __init__(self, taps: Sequence[int], dtype: torch.dtype) -> None:
        self.taps = taps
        self._dtype = dtype
        self._states: defaultdict[int, list[Tensor]] = defaultdict(list)

    def observe(self, rows: Batch, features: Tensor | None, cache: ModelCache) -> None:
        assert features is not None, "a recorder has taps"
        for span, (start, end) in zip(rows.spans, itertools.pairwise(rows.row_starts), strict=True):
            states = self._states[span.request_id]
            num_known = sum(map(len, states)) - span.num_cached  # a preempted request is read again
            states.append(features[start + num_known : end].to(self._dtype))

    def propose(self, queries: Sequence[DraftQuery], cache: ModelCache, sampler: Sampler) -> list[Draft]:
        return [Draft() for _ in queries]

    def release(self, request_id: int) -> None:
        """The states wait for `take`."""

    def take(self, request_id: int) -> Tensor:
        return torch.cat(self._states.pop(request_id))
