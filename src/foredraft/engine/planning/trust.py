"""How far the sources' claims have held, and so what a new claim is worth."""

from bisect import bisect
from collections.abc import Sequence
from typing import Any

from foredraft.engine.planning.candidates import Node

_CLAIM_BINS = (0.04, 0.09, 0.18, 0.32, 0.48, 0.64, 0.78, 0.9, 0.97)
_TEMPERATURE_BINS = (0.05, 0.85, 1.3)
_PRIOR_HITS = 2.0  # a claim is taken at its word, or at that of its wider kind, until this many hits were due
_MEMORY_HITS = 80.0
_FADE_EVERY, _FADE = 64, 0.85  # in steps; so a source that was given up, and is seldom tried, can win trust back
_RECALLED_HITS = 4.0  # today's text may be another
_MOST_CHANCE = 0.99


def band_of(temperature: float) -> int:
    return bisect(_TEMPERATURE_BINS, temperature)


class Trust:
    """Claims are counted by kind: who made them and how firmly, who named other tokens instead, and the temperature.

    So it is learned, not assumed, what it means when a drafter and a lookup agree. Until a kind has counts of its
    own, it borrows the record of all that its sources claimed at that temperature. So a worthless
    source is found out in a few steps.
    """

    def __init__(self) -> None:
        self._counts: dict[object, list[float]] = {}  # by kind: hits, and the hits that the claims promised
        self._age = 0

    def rate(self, root: Node, band: int, least_chance: float) -> list[Node]:
        """Give nodes their chances. Returns those that reach `least_chance`, parents first."""
        likely = [root]
        for parent in likely:
            total = 0.0
            for node in parent.children.values():
                doubt = 1.0
                bins = list[int]()
                for source, claim in node.claims.items():
                    doubt *= 1 - claim
                    bins += source, bisect(_CLAIM_BINS, claim)
                node.kinds = ("wide", band, *node.claims), (band, parent is root, parent.extended_by, *bins)
                kept_share = 1.0
                for kind in node.kinds:
                    hits, promised = self._counts.get(kind) or (0, 0)
                    kept_share = (hits + _PRIOR_HITS * kept_share) / (promised + _PRIOR_HITS)
                node.prior = 1 - doubt
                node.chance = node.prior * kept_share
                total += node.chance
            factor = parent.chance * _MOST_CHANCE / max(total, _MOST_CHANCE)  # at most one child is right
            for node in parent.children.values():
                node.chance *= factor
                if node.chance >= least_chance:
                    likely.append(node)
        return likely[1:]

    def learn(self, root: Node, tokens: Sequence[int], num_steps: int = 1) -> None:
        """The target's tokens settle every claim beside their path, whether or not it was verified."""
        self._age += num_steps
        if self._age >= _FADE_EVERY:
            self._age = 0
            self._counts = {kind: [_FADE * count for count in counts] for kind, counts in self._counts.items()}
        parent: Node | None = root
        for token in tokens:
            if parent is None:
                return
            for node in parent.children.values():
                for kind in node.kinds:
                    counts = self._counts.setdefault(kind, [0.0, 0.0])
                    kept = 1 - node.prior / _MEMORY_HITS
                    counts[:] = counts[0] * kept + (node.token == token), counts[1] * kept + node.prior
            parent = parent.children.get(token)

    def as_json(self) -> list[Any]:
        return list(self._counts.items())

    def recall(self, kept: Sequence[Any]) -> None:
        for kind, (hits, promised) in kept:
            share = _RECALLED_HITS / max(promised, _RECALLED_HITS)
            key = tuple(tuple(part) if isinstance(part, list) else part for part in kind)
            self._counts[key] = [share * hits, share * promised]
