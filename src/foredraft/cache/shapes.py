"""What each layer of a model declares that it remembers, and what that takes. The sizes are one rank's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from foredraft.core.batch import PAGE_SIZE
from foredraft.ops.int8_cache import SCALE_ROWS
from foredraft.ops.protocol import ConvolutionShape, DeltaShape

_PANEL_CHANNELS = 32


@dataclass(frozen=True)
class Pages:
    """Keys and values: of every token, or only of those within a sliding window."""

    kv_heads: int
    head_size: int
    window: int | None = None

    @property
    def slides(self) -> bool:
        return self.window is not None

    @property
    def value_size(self) -> int:
        """Values are padded to whole panels of the widest instruction set."""
        return -(-self.head_size // _PANEL_CHANNELS) * _PANEL_CHANNELS

    def key_rows(self, dtype: torch.dtype) -> int:
        return self.head_size + (SCALE_ROWS if dtype == torch.int8 else 0)

    def page_bytes(self, dtype: torch.dtype) -> int:
        return self.kv_heads * PAGE_SIZE * (self.key_rows(dtype) + self.value_size) * dtype.itemsize


@dataclass(frozen=True)
class SharedPages:
    """It reads the pages of an earlier layer, and keeps none."""

    layer: int


@dataclass(frozen=True)
class Recurrent:
    """Gated DeltaNet's state, and its convolution's latest inputs."""

    delta: DeltaShape

    @property
    def parts(self) -> tuple[tuple[int, ...], ...]:
        return self.delta.state, self.delta.history


@dataclass(frozen=True)
class Convolution:
    """A short convolution's latest inputs, oldest first."""

    channels: int
    kernel_size: int

    @property
    def parts(self) -> tuple[tuple[int, ...], ...]:
        shape = ConvolutionShape(channels=self.channels, kernel_size=self.kernel_size)
        return shape.state, shape.history


LayerState = Pages | SharedPages | Recurrent | Convolution | None


@dataclass(frozen=True)
class CacheShape:
    layers: tuple[LayerState, ...]
    dtype: torch.dtype  # of keys and values; other states are float32

    @cached_property
    def paged(self) -> dict[int, Pages]:
        """The layers that keep pages."""
        return {layer: state for layer, state in enumerate(self.layers) if isinstance(state, Pages)}

    @cached_property
    def recurrent(self) -> dict[int, Recurrent | Convolution]:
        """The layers whose state has one size, however long the request is."""
        return {layer: state for layer, state in enumerate(self.layers) if isinstance(state, Recurrent | Convolution)}

    @property
    def widest_window(self) -> int | None:
        """Of the sliding layers, if there are any."""
        return max((pages.window for pages in self.paged.values() if pages.window is not None), default=None)

    @property
    def window(self) -> int | None:
        """How far back any layer looks, if all are limited."""
        return None if self.full_page_bytes else self.widest_window

    @property
    def full_page_bytes(self) -> int:
        return self._bytes(pages for pages in self.paged.values() if not pages.slides)

    @property
    def sliding_page_bytes(self) -> int:
        return self._bytes(pages for pages in self.paged.values() if pages.slides)

    @property
    def page_bytes(self) -> int:
        """Of a page that all layers still read."""
        return self._bytes(self.paged.values())

    @property
    def seat_bytes(self) -> int:
        """What a running request takes besides its pages."""
        numbers = sum(math.prod(part) for state in self.recurrent.values() for part in state.parts)
        return numbers * torch.float32.itemsize

    def context_bytes(self, num_tokens: float) -> float:
        """Of the keys and values that one row reads, in the layers that keep them."""
        pages = self.paged.values()
        return sum(min(num_tokens, each.window or num_tokens) * self._bytes([each]) for each in pages) / PAGE_SIZE

    def _bytes(self, layers: Iterable[Pages]) -> int:
        return sum(pages.page_bytes(self.dtype) for pages in layers)


NO_CACHE = CacheShape((), torch.float32)
