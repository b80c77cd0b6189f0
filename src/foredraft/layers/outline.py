"""What building a model has shown of it. A `Survey` gives this from the config alone."""

import math
from dataclasses import dataclass, field

from foredraft.cache.shapes import CacheShape, LayerState
from foredraft.layers.rotary import Rotary
from foredraft.ops.formats import Format
from foredraft.ops.weight import Split

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Mask:
    causal: bool = True
    window: int | None = None
    whole_images: bool = False  # whether the rows of one image all see each other


@dataclass
class Outline:
    tensors: Shapes = field(default_factory=dict)  # as they are stored
    tables: set[str] = field(default_factory=set)  # those with a row for each token
    asked_for: set[str] = field(default_factory=set)  # tensors whose presence would change the outline
    ignored: set[str] = field(default_factory=set)  # tensors that a checkpoint may hold, and that nothing reads
    read_shares: dict[str, float] = field(default_factory=dict)  # of the tensors that a token reads only a part of
    states: list[LayerState] = field(default_factory=list)  # what each layer remembers, on this rank
    splits: dict[Split, None] = field(default_factory=dict)  # these three are sets that keep their order
    masks: dict[Mask, None] = field(default_factory=dict)
    rotaries: dict[Rotary, None] = field(default_factory=dict)
    head_size: int | None = None  # of the first attention layer
    interleaved: bool = False  # whether the stored queries and keys turn channels 2i and 2i + 1 together

    @property
    def active_weights(self) -> float:
        """All, but of the experts only as many as a token goes through."""
        return sum(math.prod(shape) * self.read_shares.get(name, 1) for name, shape in self.tensors.items())

    def declare(self, state: LayerState) -> int:
        """Returns the number by which a pass finds the state."""
        self.states.append(state)
        return len(self.states) - 1

    def cache_shape(self, format: Format) -> CacheShape:
        """Beside weights of this format."""
        return CacheShape(tuple(self.states), format.dtype)
