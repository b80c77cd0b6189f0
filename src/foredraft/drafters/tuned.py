"""A drafter with a second set of weights, which have learned from one salt's text and serve that salt alone."""

from collections.abc import Callable, Sequence

from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.core.batch import Batch, Draft
from foredraft.drafters.protocol import Drafter, DraftQuery
from foredraft.sampling.sampler import Sampler


class TunedDrafter:
    """Both sets use one cache, since no page of it serves two salts."""

    def __init__(self, base: Drafter, tuned: Drafter, salt: bytes, salt_of: Callable[[int], bytes | None]) -> None:
        """`salt_of` takes a request's id. Rows that are read after their request has left get the base weights."""
        self.taps = base.taps
        self.cache_shape = base.cache_shape
        self.max_depth = base.max_depth
        self.base = base
        self.tuned = tuned
        self._salt = salt
        self._salt_of = salt_of

    def observe(self, rows: Batch, features: Tensor | None, cache: ModelCache) -> None:
        assert features is not None, "what is tuned reads the target's features"
        for drafter, places in self._divided([self._salt_of(span.request_id) for span in rows.spans]):
            if len(places) == len(rows.spans):
                drafter.observe(rows, features, cache)
            else:
                own = [row for place in places for row in range(*rows.row_starts[place : place + 2])]
                drafter.observe(Batch.of(rows.spans[place] for place in places), features[own], cache)

    def propose(self, queries: Sequence[DraftQuery], cache: ModelCache, sampler: Sampler) -> list[Draft]:
        drafts: dict[int, Draft] = {}
        for drafter, places in self._divided([query.salt for query in queries]):
            own = drafter.propose([queries[place] for place in places], cache, sampler)
            drafts.update(zip(places, own, strict=True))
        return [drafts[place] for place in range(len(queries))]

    def release(self, request_id: int) -> None:
        self.base.release(request_id)
        self.tuned.release(request_id)

    def _divided(self, salts: Sequence[bytes | None]) -> list[tuple[Drafter, list[int]]]:
        own = [place for place, salt in enumerate(salts) if salt == self._salt]
        others = [place for place, salt in enumerate(salts) if salt != self._salt]
        return [(drafter, places) for drafter, places in ((self.tuned, own), (self.base, others)) if places]
