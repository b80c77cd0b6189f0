"""A drafter without weights that learns from the first request on.

It blends two kinds of evidence. A request's own text is searched for the newest tokens. And every row that the target
verifies, accepted or not, leaves its likeliest tokens in a table under its last few tokens, for all later requests.
"""

import hashlib
import heapq
import logging
import mmap
import os
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import lru_cache

from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.cache.shapes import NO_CACHE
from foredraft.core.batch import CONTEXT, Batch, Draft
from foredraft.core.cache_entries import CacheEntry, Kind, listed_name
from foredraft.drafters.contexts import NUM_GUESSES, TABLE_BYTES, Contexts, empty_memory, likeliest
from foredraft.drafters.method import KeywordMethod
from foredraft.drafters.protocol import DraftQuery, Lesson
from foredraft.drafters.suffixes import Suffixes
from foredraft.ops.protocol import Floats
from foredraft.sampling.sampler import Sampler
from foredraft.sampling.verify import Walk
from foredraft.target.decoder import Target

_log = logging.getLogger(__name__)

_FILE_VERSION = 1
_LENGTHS = (1, 2, 3, 5)  # of the contexts; longer ones and ones with gaps gained under 1%
_SEARCHED_LENGTHS = (*_LENGTHS, 12, 32)  # in a text, where a later and shorter match must not hide a long one
_NUM_REJECTED_LENGTHS = 2  # the longer contexts of a rejected row seldom come again

# The weight of each piece of evidence, against 1 for a token that none of them names. They were fitted by maximum
# likelihood to the default model's replies to training prompts. The planner corrects them from what it sees.
_COUNT_EDGES = (2, 5)
_TABLE_WEIGHTS = ((0.5, 0.5, 0.45), (0.7, 1.2, 0.7), (1.0, 0.8, 1.2), (1.5, 2.2, 7.0))  # by length, then by count
_MATCH_WEIGHTS = {1: 0.3, 2: 1.5, 3: 2.5, 4: 3.7, 6: 5.6, 10: 10.0, 16: 27.0, 32: 100.0}  # by the match's length
_LONGEST_MATCH = max(_MATCH_WEIGHTS)
_HINT_WEIGHT = 0.6  # out of that 1
_RUNNER_UP_SHARE = 0.3  # of a hint
_LEAST_LIKENESS = 0.05  # of a rejected guess to the token that came, beside the target's chance of the guess

_MOST_NODES = 48
_CERTAIN = (1.0, *[0.0] * (NUM_GUESSES - 1))

Ending = tuple[int, ...]


class _Text:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self.suffixes = Suffixes(_SEARCHED_LENGTHS)

    def matches(self, ending: Ending) -> Iterator[tuple[int, float]]:
        """The tokens that have followed the ending, with their weights."""
        for place in set(self.suffixes.places(ending)):
            before = tuple(self.tokens[max(0, place - _LONGEST_MATCH) : place])
            weight = 0.0
            for length, its_weight in _MATCH_WEIGHTS.items():
                if length > len(before) or before[-length:] != ending[-length:]:
                    break
                weight = its_weight
            yield self.tokens[place], weight


class TableDrafter:
    taps = ()
    cache_shape = NO_CACHE
    max_depth = 31

    def __init__(self, target: Target) -> None:
        self._spec = target.spec
        self._ops = target.ops
        self.contexts = Contexts(empty_memory())
        self._texts: dict[int, tuple[_Text, _Text]] = {}  # by request: its own, and what it may quote
        self._entry: CacheEntry | None = None

    def keep(self) -> None:
        """The table is a file from now on. No state of its bytes can do more harm than a bad guess."""
        name = self._spec.name
        entry = CacheEntry(Kind.TABLE, [_FILE_VERSION, hash((1, 2)), listed_name(name), self._spec.vocab_size], name)
        try:
            with open(os.open(entry.create() / "table", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                os.posix_fallocate(file.fileno(), 0, TABLE_BYTES)  # a write to a hole in a full disk would end us
                self.contexts = Contexts(mmap.mmap(file.fileno(), TABLE_BYTES))
        except OSError as error:
            _log.warning("the table of drafts cannot be kept on disk (%s); set FOREDRAFT_CACHE", error)
        self._entry = entry

    def observe(self, rows: Batch, features: Tensor | None, cache: ModelCache) -> None:
        """A query brings all the tokens."""

    def learn(self, lessons: Sequence[Lesson], logits: Floats) -> None:
        """Prefilled rows teach nothing: their logits would add a tenth to a prefill, and gained under 1%."""
        if len(logits) and logits.shape[1] >= NUM_GUESSES:
            best, chances = (array.tolist() for array in self._ops.best(logits, NUM_GUESSES))
        else:
            best = chances = []
        for salt, walk in lessons:
            seed = _seed(salt)
            endings = [tuple(walk.committed[-_LENGTHS[-1] :])]
            for token, parent in zip(walk.draft.tokens, walk.draft.parents, strict=True):
                endings.append((*endings[parent + 1], token))
            path = [0, *(node + 1 for node in walk.nodes)]
            if best and not walk.rules.constrains:
                for row, ending in enumerate(endings):
                    lengths = _LENGTHS if row in path else _LENGTHS[:_NUM_REJECTED_LENGTHS]
                    self._add(seed, ending, lengths, best[walk.first_row + row], chances[walk.first_row + row])
                key = _hint_key(seed, (*endings[path[-1]], walk.tokens[-1]))
                self.contexts.add(key, *_hint(walk, best, chances))
            else:  # a GPU has kept the logits, or a grammar has overruled them
                for row, token in zip(path, walk.tokens, strict=True):
                    self._add(seed, endings[row], _LENGTHS, [token] * NUM_GUESSES, _CERTAIN)

    def propose(self, queries: Sequence[DraftQuery], cache: ModelCache, sampler: Sampler) -> list[Draft]:
        """Under the ratio rule a seed's tokens depend on the drafts, which must then depend on the request alone."""
        drafts = []
        for query in queries:
            if query.request_id not in self._texts:
                self._texts[query.request_id] = _Text(query.tokens), _Text(query.quotable)
            own, quotable = self._texts[query.request_id]
            own.tokens = query.tokens
            for text in own, quotable:
                text.suffixes.update(text.tokens)
            seed = _seed(query.salt) if sampler.coupled else None
            drafts.append(self._grow(query, [own, quotable] if query.quotable else [own], seed))
        return drafts

    def release(self, request_id: int) -> None:
        self._texts.pop(request_id, None)

    def _add(
        self, seed: int, ending: Ending, lengths: Sequence[int], tokens: Sequence[int], chances: Sequence[float]
    ) -> None:
        for length in lengths:
            self.contexts.add(hash((seed, ending[-length:])), tokens, chances)

    def _grow(self, query: DraftQuery, texts: Sequence[_Text], seed: int | None) -> Draft:
        """The likeliest node that is still missing comes next. A chain takes one child of each."""
        least = query.least_chance or 0.0
        tokens: list[int] = []
        parents: list[int] = []
        chances: list[float] = []
        waiting: list[tuple[float, int, int, float, int, Ending]] = []
        reach = 1.0
        depth = 0
        ending = tuple(query.tokens[-_LONGEST_MATCH:])
        while True:
            if depth < query.max_tokens:
                guesses = self._guesses(ending, texts, seed, is_first=not depth)
                if query.least_chance is None:
                    guesses = sorted(guesses, key=lambda guess: -guess[1])[:1]
                for token, chance in guesses:
                    if reach * chance > least:
                        heapq.heappush(waiting, (-reach * chance, len(tokens) - 1, token, chance, depth + 1, ending))
            if not waiting or (query.least_chance is not None and len(tokens) == _MOST_NODES):
                break
            negated_reach, parent, token, chance, depth, ending = heapq.heappop(waiting)
            reach = -negated_reach
            ending = (*ending[1 - _LONGEST_MATCH :], token)
            tokens.append(token)
            parents.append(parent)
            chances.append(chance)
        return Draft(tokens, parents, chances=() if query.least_chance is None else chances)

    def _guesses(
        self, ending: Ending, texts: Sequence[_Text], seed: int | None, *, is_first: bool
    ) -> list[tuple[int, float]]:
        scores: dict[int, float] = {}
        if is_first and seed is not None and (hint := self.contexts.get(_hint_key(seed, ending))):
            scores = {token: _HINT_WEIGHT * chance for token, chance in zip(hint[1], hint[2], strict=True) if chance}
        total = 1.0
        for text in texts:
            for token, weight in text.matches(ending):
                total += weight
                scores[token] = scores.get(token, 0) + weight
        for length, weights in zip(_LENGTHS, _TABLE_WEIGHTS, strict=True) if seed is not None else ():
            if known := self.contexts.get(hash((seed, ending[-length:]))):
                weight = weights[bisect(_COUNT_EDGES, known[0])]
                total += weight
                for token, chance in zip(known[1], known[2], strict=True):
                    scores[token] = scores.get(token, 0) + weight * chance
        vocab_size = self._spec.vocab_size  # a kept table may be damaged
        return [(token, score / total) for token, score in scores.items() if token < vocab_size and 0 < score <= total]


def _hint_key(seed: int, ending: Ending) -> int:
    return hash((ending[-_LENGTHS[-1] :], seed))


def _hint(
    walk: Walk, best: Sequence[Sequence[int]], chances: Sequence[Sequence[float]]
) -> tuple[list[int], list[float]]:
    """Guesses at what follows a walk's last token, which has had no row yet.

    A rejected guess is often a word of the same kind, and goes on alike. And a runner-up often comes one place later.
    """
    rivals = dict(zip(best[walk.row], chances[walk.row], strict=True))
    scores = {token: _RUNNER_UP_SHARE * chance for token, chance in rivals.items() if token != walk.tokens[-1]}
    last = walk.nodes[-1] if walk.nodes else CONTEXT
    likenesses = {
        walk.first_row + node + 1: _LEAST_LIKENESS + rivals.get(token, 0)
        for node, (token, parent) in enumerate(zip(walk.draft.tokens, walk.draft.parents, strict=True))
        if parent == last
    }
    for row, likeness in likenesses.items():
        share = (1 - _RUNNER_UP_SHARE) * likeness / sum(likenesses.values())
        for token, chance in zip(best[row], chances[row], strict=True):
            scores[token] = scores.get(token, 0) + share * chance
    return likeliest(scores)


@lru_cache(256)
def _seed(salt: bytes) -> int:
    """Part of every key, so that one salt never finds what another has left."""
    return int.from_bytes(hashlib.sha256(salt).digest()[:8])


METHOD = KeywordMethod(lambda target, precision: TableDrafter(target))
