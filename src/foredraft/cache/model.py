"""All that one model remembers of the running requests."""

from collections.abc import Sequence

from foredraft.batch import Span
from foredraft.cache.kv import CacheShape, KVCache
from foredraft.cache.recurrent import RecurrentStates
from foredraft.ops.protocol import Ops


class ModelCache:
    def __init__(self, ops: Ops, shape: CacheShape, num_pages: int, num_seats: int) -> None:
        self.kv = KVCache(ops, shape, num_pages)
        self.recurrent = RecurrentStates(ops, shape.recurrent, num_seats) if shape.recurrent else None

    def commit(self, spans: Sequence[Span], paths: Sequence[Sequence[int]]) -> None:
        """Keep each span's rows on its path, which starts with all of its certain rows."""
        tentative = {}
        for span, path in zip(spans, paths, strict=True):
            self.kv.commit(span, path)
            tentative[span.request_id] = [row - span.num_certain for row in path[span.num_certain :]]
        if self.recurrent:
            self.recurrent.commit(tentative)
