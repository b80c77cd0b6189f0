"""Where a sequence's images lie, and so which rotary position each of its tokens has."""

import bisect
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Position = tuple[int, int, int]
"""A rotary position: time, height and width. Text has one number on all three axes."""


@dataclass(frozen=True, eq=False)
class ImageRows:
    """An unbroken run of tokens that stand for an image, or for one tile of it."""

    start: int  # a sequence index
    states: NDArray[np.float32]  # [rows, depth, hidden_size]: the embedding, then an addend for each early layer
    columns: int | None = None  # of its grid, under M-RoPE; without one, rows take positions as text does
    two_way: bool = False  # whether its rows see those after them too, so that one pass must read them all

    @property
    def end(self) -> int:
        return self.start + len(self.states)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(repr((self.start, self.columns)).encode() + self.states.tobytes()).digest()

    @property
    def num_positions(self) -> int:
        return max(self.columns, len(self.states) // self.columns) if self.columns else len(self.states)


class Timeline:
    """Under M-RoPE an image takes more rows than positions, so after one a position is less than its index."""

    def __init__(self, images: Sequence[ImageRows] = (), tower_seconds: float = 0.0) -> None:
        self.images = images
        self.tower_seconds = tower_seconds
        self._starts = [image.start for image in images]
        self._lags = [0]  # index minus position, for the text before each image and after the last
        for image in images:
            self._lags.append(self._lags[-1] + len(image.states) - image.num_positions)

    def position(self, index: int) -> Position:
        num_begun = bisect.bisect_right(self._starts, index)
        if num_begun and (image := self.images[num_begun - 1]).columns and index < image.end:
            corner = image.start - self._lags[num_begun - 1]
            row, column = divmod(index - image.start, image.columns)
            return corner, corner + row, corner + column
        position = index - self._lags[num_begun]
        return position, position, position

    def positions(self, indices: Sequence[int]) -> Iterable[Position]:
        return map(self.position, indices) if self.images else zip(indices, indices, indices, strict=True)

    def image_states(self, index: int) -> NDArray[np.float32] | None:
        """What the vision tower gave for a token, unless it is text."""
        image = self._image_at(index)
        return np.asarray(image.states[index - image.start]) if image else None

    def two_way_image(self, index: int) -> ImageRows | None:
        """The one that a token is a row of."""
        image = self._image_at(index)
        return image if image and image.two_way else None

    def _image_at(self, index: int) -> ImageRows | None:
        num_begun = bisect.bisect_right(self._starts, index)
        return self.images[num_begun - 1] if num_begun and index < self.images[num_begun - 1].end else None


TEXT_ONLY = Timeline()
