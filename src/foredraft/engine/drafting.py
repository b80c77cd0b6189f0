"""The drafter's side of a step: asking for drafts, and showing it what was committed."""

from collections.abc import Sequence

from torch import Tensor

from foredraft.batch import Batch, Draft, Span, chain_parents
from foredraft.cache.model import ModelCache
from foredraft.drafters.protocol import Drafter, DraftQuery
from foredraft.engine.reply import Reply
from foredraft.engine.scheduler import Work
from foredraft.sampling.sampler import Sampler


class Drafting:
    def __init__(self, drafter: Drafter | None, cache: ModelCache, sampler: Sampler, draft_tokens: int) -> None:
        self.cache = cache
        self._drafter = drafter
        self._sampler = sampler
        self._draft_tokens = draft_tokens

    def taps(self, replies: Sequence[Reply]) -> Sequence[int]:
        return self._drafter.taps if self._drafter and any(reply.request.speculate for reply in replies) else ()

    def propose(self, scheduled: Sequence[Work], replies: Sequence[Reply]) -> list[Draft]:
        """A request's own prediction drafts wherever it has found its place, and the drafter elsewhere."""
        drafts, queries = [Draft()] * len(scheduled), {}
        for index, (work, reply) in enumerate(zip(scheduled, replies, strict=True)):
            request, count = work.request, min(work.max_draft_tokens, self._draft_tokens)
            if reply.prediction and work.max_draft_tokens:
                drafts[index] = reply.prediction.propose(reply.token_ids, work.max_draft_tokens)
            if request.speculate and count and not drafts[index].tokens:
                queries[index] = DraftQuery(
                    request.id, request.tokens, request.pages, count, reply.rules, request.timeline
                )
        if self._drafter and queries:
            proposed = self._drafter.propose(list(queries.values()), self.cache, self._sampler)
            for index, draft in zip(queries, proposed, strict=True):
                drafts[index] = draft
        return drafts

    def observe(
        self, replies: Sequence[Reply], batch: Batch, paths: Sequence[Sequence[int]], features: Tensor | None
    ) -> None:
        spans, rows = [], []
        for reply, span, start, path in zip(replies, batch.spans, batch.row_starts[:-1], paths, strict=True):
            if reply.request.speculate:
                tokens, parents = [span.tokens[row] for row in path], chain_parents(len(path))
                spans.append(Span(span.request_id, tokens, parents, span.num_cached, span.pages, span.timeline))
                rows += [start + row for row in path]
        if self._drafter and spans:
            self._drafter.observe(Batch.of(spans), None if features is None else select(features, rows), self.cache)


def select(tensor: Tensor, ascending_rows: list[int]) -> Tensor:
    if ascending_rows[-1] == len(ascending_rows) - 1:  # a slice spares the usual decoding step a copy
        return tensor[: len(ascending_rows)]
    return tensor[ascending_rows]
