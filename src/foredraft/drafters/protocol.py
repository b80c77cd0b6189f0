"""A drafter's life cycle: declare its needs, observe what is committed, propose, release."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.cache.shapes import CacheShape
from foredraft.core.batch import Batch, Draft
from foredraft.core.positions import TEXT_ONLY, Timeline
from foredraft.ops.protocol import Floats
from foredraft.sampling.draw import Rules
from foredraft.sampling.sampler import Sampler
from foredraft.sampling.verify import Walk


@dataclass(frozen=True, slots=True)
class DraftQuery:
    """The drafter has observed all of `tokens` but the last, the anchor. `pages` hold `max_tokens` entries more."""

    request_id: int
    tokens: Sequence[int]
    pages: Sequence[int]
    max_tokens: int
    rules: Rules
    timeline: Timeline = TEXT_ONLY
    least_chance: float | None = None  # with one, it asks for a tree of the paths at least this likely, with chances
    salt: bytes = b""  # only what was learned under it may serve
    quotable: Sequence[int] = ()  # text that the reply may copy, beside `tokens`

    @property
    def anchor_index(self) -> int:
        """Its place in the sequence and the cache. The target's rotary position there is `timeline.position` of it."""
        return len(self.tokens) - 1


class Drafter(Protocol):
    @property
    def taps(self) -> Sequence[int]:
        """The target's states that `observe` receives, side by side: tap j enters layer j."""

    @property
    def cache_shape(self) -> CacheShape:
        """The engine keeps a cache of this shape, under the same page numbers as the target's."""

    @property
    def max_depth(self) -> int:
        """The longest draft that a planner should ask for."""

    def observe(self, rows: Batch, features: Tensor | None, cache: ModelCache) -> None:
        """Take in the rows that a step committed, as chains, in order. Rejected rows never come.

        After a prefix hit, a request's first rows come with `num_cached` above 0, and its pages hold those before.

        `rows.indices` counts tokens, and `rows.positions` is what the target rotated by. They part after an image.

        A drafter whose cache entries each depend on their own row alone may set `rows_stand_alone = True`. It is then
        shown a row only when a draft will read it: in any order, and perhaps after the row's request has left.
        """

    def propose(self, queries: Sequence[DraftQuery], cache: ModelCache, sampler: Sampler) -> list[Draft]:
        """One draft for each query, at most `max_tokens` deep. Every random choice goes through `sampler`."""

    def release(self, request_id: int) -> None:
        """Forget a request that has left, or is preempted and will be observed anew."""


class Lesson(NamedTuple):
    """One request's verified draft."""

    salt: bytes
    walk: Walk


@runtime_checkable
class Learner(Protocol):
    """What a drafter adds if it learns from the target's choices. While all drafters rest, it is seldom taught."""

    def learn(self, lessons: Sequence[Lesson], logits: Floats) -> None:
        """`logits` are those that the walks point to. There are none unless the host has every walk's."""

    def keep(self) -> None:
        """Take up what earlier runs have left on disk, and leave there what is learned."""
