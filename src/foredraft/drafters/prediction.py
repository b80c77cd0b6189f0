"""Predicted Outputs: the user's own guess at the reply, followed through the edits that the reply makes to it."""

from collections.abc import Sequence

import numpy as np

from foredraft.batch import Draft, chain_parents

MAX_DRAFT_TOKENS = 11
"""In a fixed chain. With the anchor, one tile of the widest kernels."""

_LONGEST_MATCH = 32
_SURE_MATCH = 3
_UNSURE_DRAFT_TOKENS = 3
_NEARBY_TOKENS = 24
_SURE_CHANCE, _UNSURE_CHANCE = 0.95, 0.6


class Prediction:
    """Its place is where the longest ending of the reply stands in it; of several, the nearest to the expected one."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = np.asarray(tokens, dtype=np.int64)  # the choices of a request share one array
        self._place = self._reply_length = 0  # when it was last sure

    def propose(self, reply: Sequence[int], max_tokens: int) -> Draft:
        places, length = np.flatnonzero(self._tokens[:-1] == reply[-1]) + 1, 1
        while length < min(_LONGEST_MATCH, len(reply)):
            longer = places[places > length]
            longer = longer[self._tokens[longer - length - 1] == reply[-length - 1]]
            if not len(longer):
                break
            places, length = longer, length + 1
        if length == 1:  # one token alone means something only just past an edit
            places = places[(places >= self._place) & (places <= self._place + _NEARBY_TOKENS)]
        expected = self._place + len(reply) - self._reply_length
        if len(places):
            place = int(places[np.abs(places - expected).argmin()])
        elif len(reply) > 1 and 1 < expected < len(self._tokens) and self._tokens[expected - 2] == reply[-2]:
            place = expected  # the newest token may just have replaced another
        else:
            return Draft()
        if sure := length >= _SURE_MATCH or length == len(reply) == place:
            self._place, self._reply_length = place, len(reply)
        else:
            max_tokens = min(max_tokens, _UNSURE_DRAFT_TOKENS)
        tokens = self._tokens[place : place + max_tokens].tolist()
        chances = [_SURE_CHANCE if sure else _UNSURE_CHANCE] * len(tokens)
        return Draft(tokens, chain_parents(len(tokens)), chances=chances, predicted=range(len(tokens)))
