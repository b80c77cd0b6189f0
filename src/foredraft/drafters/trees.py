"""How a drafter's logits become a tree of its likeliest continuations, level by level."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from foredraft.core.batch import CONTEXT, Draft
from foredraft.drafters.chains import Chains, blind_draws, slot_starts
from foredraft.drafters.protocol import DraftQuery
from foredraft.ops.protocol import Ids
from foredraft.sampling.draw import Draw
from foredraft.sampling.sampler import Sampler

BRANCHES = 6
"""The most children of a node, and the most nodes of a level that get children."""

_WORTH_EXTENDING = 1.6  # times the least chance: a node's best child has but a part of its own


class _Tip(NamedTuple):
    chance: float
    query: int
    node: int
    path: tuple[int, ...]
    row: int  # of its parent in the step before


class Trees:
    """It has the methods of `Chains`, but a query is active once for each of its nodes that is being extended."""

    def __init__(self, queries: Sequence[DraftQuery], sampler: Sampler, width: int) -> None:
        self.queries = queries
        self.sampler = sampler
        self._width = width
        self._nodes: list[list[tuple[int, int, float]]] = [[] for _ in queries]  # token, parent and chance
        self._tips = [_Tip(1.0, index, CONTEXT, (), index) for index in range(len(queries))]

    def steps(self) -> Iterator[tuple[int, list[int]]]:
        while self._tips:
            yield len(self._tips[0].path), [tip.query for tip in self._tips]

    def previous_tokens(self) -> list[int]:
        return [(tip.path or self.queries[tip.query].tokens)[-1] for tip in self._tips]

    def previous_rows(self) -> list[int]:
        return [tip.row for tip in self._tips]

    def extend(self, logits: Tensor, token_ids: Ids | None = None) -> None:
        draws = [Draw(self.queries[tip.query].rules, self.queries[tip.query].tokens, tip.path) for tip in self._tips]
        scores, token_ids = self.sampler.candidates(logits, token_ids)
        self._add_level(zip(*self.sampler.rank(scores, draws, token_ids, BRANCHES), strict=True))

    def fill(self, logits: Tensor, token_ids: Ids | None) -> None:
        scores, token_ids = self.sampler.candidates(logits, token_ids)
        ranked = list(zip(*self.sampler.rank(scores, blind_draws(self.queries), token_ids, BRANCHES), strict=True))
        starts = slot_starts(self.queries)
        for depth, active in self.steps():
            self._add_level(ranked[starts[index] + depth] for index in active)

    def _add_level(self, guesses: Iterable[tuple[list[int], list[float]]]) -> None:
        """From each tip's best tokens, with their chances."""
        children: dict[int, list[_Tip]] = {}
        for row, (tip, (tokens, chances)) in enumerate(zip(self._tips, guesses, strict=True)):
            query, nodes = self.queries[tip.query], self._nodes[tip.query]
            least, goes_on = query.least_chance or 0, len(tip.path) + 1 < query.max_tokens
            for token, chance in zip(tokens, chances, strict=True):
                # The best first token always stays: it is how the engine learns what this drafter is worth.
                if not (tip.chance * chance >= least or (chance > 0 and not nodes)):
                    break
                if goes_on and tip.chance * chance >= _WORTH_EXTENDING * least:
                    child = _Tip(tip.chance * chance, tip.query, len(nodes), (*tip.path, token), row)
                    children.setdefault(tip.query, []).append(child)
                nodes.append((token, tip.node, chance))
        self._tips = [tip for tips in children.values() for tip in sorted(tips, reverse=True)[: self._width]]

    def drafts(self) -> list[Draft]:
        return [
            Draft([node[0] for node in nodes], [node[1] for node in nodes], chances=[node[2] for node in nodes])
            for nodes in self._nodes
        ]


Growth = Chains | Trees


def grow(queries: Sequence[DraftQuery], sampler: Sampler, *, branching: bool) -> Growth:
    """A drafter whose cache holds one chain cannot branch: its trees are that chain, with other tokens as leaves."""
    if queries[0].least_chance is None:
        return Chains(queries, sampler)
    return Trees(queries, sampler, BRANCHES if branching else 1)
