"""Lookup: guess that the newest tokens go on as they did when they last appeared, in the prompt or the reply."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.cache.shapes import NO_CACHE
from foredraft.core.batch import Batch, Draft, chain_parents
from foredraft.drafters.method import KeywordMethod
from foredraft.drafters.protocol import DraftQuery
from foredraft.drafters.suffixes import Suffixes
from foredraft.sampling.sampler import Sampler

_MATCH_LENGTHS = (4, 3, 2)  # one token alone foretells too little to pay for the rows
_LONGEST_MATCH = 32
_EVEN_ODDS_LENGTH = 4  # of a match; the planner corrects this from what it sees


class NgramDrafter:
    """Its guesses are certain, so it draws nothing."""

    taps = ()
    cache_shape = NO_CACHE
    max_depth = 31

    def __init__(self) -> None:
        self._suffixes: defaultdict[int, Suffixes] = defaultdict(lambda: Suffixes(_MATCH_LENGTHS))  # by request

    def observe(self, rows: Batch, features: Tensor | None, cache: ModelCache) -> None:
        """A query brings all the tokens."""

    def propose(self, queries: Sequence[DraftQuery], cache: ModelCache, sampler: Sampler) -> list[Draft]:
        return [self._look_up(query) for query in queries]

    def release(self, request_id: int) -> None:
        self._suffixes.pop(request_id, None)

    def _look_up(self, query: DraftQuery) -> Draft:
        tokens = query.tokens
        suffixes = self._suffixes[query.request_id]
        suffixes.update(tokens)
        places = suffixes.places(tuple(tokens[-max(_MATCH_LENGTHS) :]))
        if not places:
            return Draft()
        start = places[0]
        period = len(tokens) - start  # a match that runs into the present goes on repeating
        guesses = [tokens[start + step % period] for step in range(query.max_tokens)]
        return Draft.chain(guesses) if query.least_chance is None else _with_chances(guesses, query, start)


def _with_chances(guesses: list[int], query: DraftQuery, start: int) -> Draft:
    """The longer the match, the likelier it goes on, and each right guess makes it longer."""
    tokens, length = query.tokens, 0
    while length < min(start, _LONGEST_MATCH) and tokens[start - 1 - length] == tokens[-1 - length]:
        length += 1
    chances: list[float] = []
    # Beside a drafter that agrees, a guess is likelier than it seems here.
    reach, least = 1.0, (query.least_chance or 0) ** 2
    while len(chances) < len(guesses) and reach >= least:
        chances.append((length + len(chances)) / (length + len(chances) + _EVEN_ODDS_LENGTH))
        reach *= chances[-1]
    return Draft(guesses[: len(chances)], chain_parents(len(chances)), chances=chances)


METHOD = KeywordMethod(lambda target, precision: NgramDrafter())
