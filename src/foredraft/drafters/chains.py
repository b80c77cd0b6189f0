"""How every drafter turns logits into tokens: left to right, through the sampler."""

import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor

from foredraft.core.batch import Draft, chain_parents
from foredraft.drafters.protocol import DraftQuery
from foredraft.ops.protocol import Floats, Ids
from foredraft.sampling.draw import Draw
from foredraft.sampling.sampler import Sampler

_SCORES_AT_ONCE = 1 << 18  # the sampler makes several copies of them


def blind_draws(queries: Sequence[DraftQuery]) -> list[Draw]:
    """Of each token that each query wants. Unless its rules adjust the logits, a draw depends only on its depth."""
    return [Draw(query.rules, query.tokens, range(depth)) for query in queries for depth in range(query.max_tokens)]


def slot_starts(queries: Sequence[DraftQuery]) -> list[int]:
    """Where each query's draws begin among those, and where the last one's end."""
    return [0, *itertools.accumulate(query.max_tokens for query in queries)]


class Chains:
    """A chain for each query. A draw is keyed by its own request and length, so it survives others dropping out."""

    def __init__(self, queries: Sequence[DraftQuery], sampler: Sampler) -> None:
        self.queries = queries
        self.sampler = sampler
        self._tokens: list[list[int]] = [[] for _ in queries]
        self._probabilities: list[list[Floats]] = [[] for _ in queries]
        self._active = self._earlier = list(range(len(queries)))

    def steps(self) -> Iterator[tuple[int, list[int]]]:
        """Each step, with the queries that still want a token. `extend` must be called once for each."""
        for step in range(max(query.max_tokens for query in self.queries)):
            self._earlier = self._active
            self._active = [index for index, query in enumerate(self.queries) if query.max_tokens > step]
            yield step, self._active

    def previous_tokens(self) -> list[int]:
        """For each active query, its newest token: at first the anchor."""
        return [(self._tokens[index] or self.queries[index].tokens)[-1] for index in self._active]

    def previous_rows(self) -> list[int]:
        """For each active query, its row in the step before: at first its own number."""
        rows = {index: row for row, index in enumerate(self._earlier)}
        return [rows[index] for index in self._active]

    def extend(self, logits: Tensor, token_ids: Ids | None = None) -> None:
        """`logits` has a row for each active query. `token_ids` names its columns, for all rows or for each."""
        draws = [Draw(self.queries[i].rules, self.queries[i].tokens, self._tokens[i]) for i in self._active]
        scores, token_ids = self.sampler.candidates(logits, token_ids)
        self._append(self._active, *self.sampler.propose(scores, draws, token_ids))

    def fill(self, logits: Tensor, token_ids: Ids | None) -> None:
        """All steps at once, from a row for each of `blind_draws`."""
        greedy = not any(query.rules.temperature for query in self.queries)
        scores, token_ids = self.sampler.candidates(logits, token_ids, only_best=greedy)
        draws = blind_draws(self.queries)
        owners = [index for index, query in enumerate(self.queries) for _ in range(query.max_tokens)]
        num_rows = max(1, _SCORES_AT_ONCE // scores.shape[1])
        for start in range(0, len(draws), num_rows):
            rows = slice(start, start + num_rows)
            ids = token_ids[rows] if token_ids is not None and token_ids.ndim == 2 else token_ids
            self._append(owners[rows], *self.sampler.propose(scores[rows], draws[rows], ids))

    def drafts(self) -> list[Draft]:
        return [
            Draft(tokens, chain_parents(len(tokens)), probabilities or None)
            for tokens, probabilities in zip(self._tokens, self._probabilities, strict=True)
        ]

    def _append(self, owners: Sequence[int], tokens: Sequence[int], probabilities: Floats | None) -> None:
        for row, index in enumerate(owners):
            self._tokens[index].append(tokens[row])
            if probabilities is not None:
                self._probabilities[index].append(probabilities[row])
