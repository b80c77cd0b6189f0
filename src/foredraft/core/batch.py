"""The flat ragged batch that serves prefill, plain decoding, verification and drafting alike."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft.core.positions import TEXT_ONLY, Position, Timeline

PAGE_SIZE = 32
"""Cache slots per page."""

CONTEXT = -1
"""The parent of a row that follows the cached context directly."""


def pages_for(num_entries: int) -> int:
    return -(-num_entries // PAGE_SIZE)


def slot_of(pages: Sequence[int], entry: int) -> int:
    """The cache slot that holds a request's `entry`-th cache entry."""
    return pages[entry // PAGE_SIZE] * PAGE_SIZE + entry % PAGE_SIZE


def chain_parents(length: int) -> range:
    return range(CONTEXT, length - 1)


def num_matching(guessed: Sequence[int], actual: Sequence[int]) -> int:
    """The length of their common beginning."""
    misses = (index for index, (guess, token) in enumerate(zip(guessed, actual, strict=False)) if guess != token)
    return next(misses, min(len(guessed), len(actual)))


@dataclass(frozen=True, slots=True)
class Draft:
    """A tree of guessed tokens. A parent comes before its children, and `CONTEXT` stands for the anchor."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()
    probabilities: Sequence[NDArray[np.float32]] | None = None  # what each was drawn from; None for certain guesses
    chances: Sequence[float] = ()  # for a planner: how likely its source holds each to be right, if its parent is
    predicted: Sequence[int] = ()  # the nodes that the request's own prediction has

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Draft":
        return cls(tokens, chain_parents(len(tokens)))

    @property
    def depths(self) -> list[int]:
        """Of each node. The anchor's children have 1."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent == CONTEXT else depths[parent] + 1)
        return depths

    @property
    def depth(self) -> int:
        return max(self.depths, default=0)

    def first_branch(self, node: int = CONTEXT) -> list[int]:
        """The tokens after a node, by first children."""
        tokens = []
        for child in range(node + 1, len(self.tokens)):
            if self.parents[child] == node:
                tokens.append(self.tokens[child])
                node = child
        return tokens

    def num_right(self, tokens: Sequence[int]) -> int:
        return num_matching(self.first_branch(), tokens)


@dataclass(frozen=True, slots=True)
class Span:
    """One request's rows in a pass. Row i is cached as entry `num_cached + i`, whatever its depth."""

    request_id: int
    tokens: Sequence[int]
    parents: Sequence[int]
    num_cached: int
    pages: Sequence[int]
    timeline: Timeline = TEXT_ONLY
    num_tentative: int = 0  # the last rows, which may be rejected. Those before them are a chain, and they hang from it

    @property
    def num_certain(self) -> int:
        return len(self.tokens) - self.num_tentative

    @property
    def is_chain(self) -> bool:
        return list(self.parents) == list(chain_parents(len(self.tokens)))


@dataclass(frozen=True, slots=True)
class Visibility:
    """What each row attends to: its request's cache entries [begin, end), then the entries of its branch."""

    row_starts: list[int]  # [requests + 1]
    pages: list[Sequence[int]]  # [requests]
    begins: list[int]  # [rows]
    ends: list[int]  # [rows]
    branches: list[tuple[int, ...]]  # [rows]
    shifts: list[int]  # [requests] the entries that lie before its first page here

    def trimmed(self) -> "Visibility":
        """Without the pages before and after those that a request's rows see. Entries count from the first left."""
        trimmed = Visibility(self.row_starts, [], [], [], [], [])
        for pages, earlier, bounds in zip(self.pages, self.shifts, itertools.pairwise(self.row_starts), strict=True):
            rows = slice(*bounds)
            first_page = min(self.begins[rows], default=0) // PAGE_SIZE
            reach = max([0, *self.ends[rows], *(branch[-1] + 1 for branch in self.branches[rows] if branch)])
            shift = first_page * PAGE_SIZE
            trimmed.shifts.append(earlier + shift)
            trimmed.pages.append(pages[first_page : pages_for(reach)])
            trimmed.begins.extend(begin - shift for begin in self.begins[rows])
            trimmed.ends.extend(end - shift for end in self.ends[rows])
            trimmed.branches.extend(tuple(entry - shift for entry in branch) for branch in self.branches[rows])
        return trimmed


@dataclass(frozen=True, slots=True)
class Batch:
    spans: list[Span]
    row_starts: list[int]  # [requests + 1]
    tokens: list[int]  # [rows]
    indices: list[int]  # [rows] place in the sequence; siblings share one
    positions: list[Position]  # [rows] the target's rotary position
    slots: list[int]  # [rows] place in the cache, for layers that do not slide
    image_ends: dict[int, int]  # for each row of a two-way image, the sequence index at which that image ends

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Batch":
        batch = cls(list(spans), [0], [], [], [], [], {})
        for span in batch.spans:
            indices = _indices(span)
            for row, index in enumerate(indices, len(batch.tokens)) if span.timeline.images else ():
                if image := span.timeline.two_way_image(index):
                    batch.image_ends[row] = image.end
            batch.tokens.extend(span.tokens)
            batch.indices.extend(indices)
            batch.positions.extend(span.timeline.positions(indices))
            batch.slots.extend(_slots(span))
            batch.row_starts.append(len(batch.tokens))
        return batch

    def visibility(self, *, causal: bool = True, window: int | None = None, whole_images: bool = False) -> Visibility:
        """A causal row sees the context, its ancestors and itself. Any other sees its whole span, a chain.

        A window hides the tokens whose sequence index is `window` or more away. With `whole_images`, a row of a two-way
        image also sees all of that image's later rows, whatever the window.
        """
        ends: list[int] = []
        branches: list[tuple[int, ...]] = []
        for span in self.spans:
            size = len(span.tokens)
            last = span.num_cached + size
            if causal and not span.is_chain:
                for end, branch in _ancestries(span):
                    ends.append(end)
                    branches.append(branch)
            else:
                ends += range(span.num_cached + 1, last + 1) if causal else [last] * size
                branches += [()] * size
        begins = [0] * len(ends)
        if window is not None:
            for row, index in enumerate(self.indices):
                oldest = max(0, index - window + 1)
                begins[row] = min(oldest, ends[row])
                branches[row] = branches[row][oldest - begins[row] :]
                ends[row] = min(ends[row], index + window)
        for row, end in self.image_ends.items() if whole_images else ():
            last_row = row + end - 1 - self.indices[row]
            if last_row >= self.row_starts[bisect.bisect_right(self.row_starts, row)]:
                raise ValueError(f"the pass stops inside an image that ends at token {end}")
            ends[row] = end
        pages = [span.pages for span in self.spans]
        return Visibility(self.row_starts, pages, begins, ends, branches, [0] * len(pages))


def _indices(span: Span) -> Sequence[int]:
    if span.is_chain:
        return range(span.num_cached, span.num_cached + len(span.tokens))
    indices: list[int] = []
    for row, parent in zip(range(len(span.tokens)), span.parents, strict=True):
        if not CONTEXT <= parent < row:
            raise ValueError(f"row {row} has parent {parent}, which does not come before it")
        indices.append(span.num_cached if parent == CONTEXT else indices[parent] + 1)
    return indices


def _slots(span: Span) -> list[int]:
    slots: list[int] = []
    entry, end = span.num_cached, span.num_cached + len(span.tokens)
    while entry < end:
        first, count = slot_of(span.pages, entry), min(end - entry, PAGE_SIZE - entry % PAGE_SIZE)
        slots += range(first, first + count)
        entry += count
    return slots


def _ancestries(span: Span) -> list[tuple[int, tuple[int, ...]]]:
    """For each row, where the unbroken run of entries leading to it ends, and the entries after that run."""
    found: list[tuple[int, tuple[int, ...]]] = []
    for entry, parent in enumerate(span.parents, span.num_cached):
        end, branch = (span.num_cached, ()) if parent == CONTEXT else found[parent]
        found.append((end + 1, ()) if entry == end else (end, (*branch, entry)))
    return found
