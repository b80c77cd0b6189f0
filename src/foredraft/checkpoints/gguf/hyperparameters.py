"""The keys that describe a GGUF's layers, which all begin with the name of its architecture."""

import math
from functools import cached_property
from typing import Any, TypeVar

from foredraft.checkpoints.gguf.container import Container
from foredraft.core.errors import CheckpointError

T = TypeVar("T")

_MOST_LAYERS = 1 << 10
_LARGEST_SIZE = (1 << 31) - 1
_WITHOUT_EFFECT = (
    "attention.head_dim",
    "attention.layer_norm_epsilon",
    "pooling_type",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "use_parallel_residual",  # which old converters wrote for architectures that have no such choice
)
_OF_TOWERS = ("vision.", "vision_", "audio.", "audio_", "mm.", "image_", "video_", "spatial_merge_size")  # Ollama's
_OTHER_ARITHMETIC = "prism."  # weights that are stored rotated


class Hyperparameters:
    """It notes which keys were read, so that one that nobody acts on can be refused."""

    def __init__(self, container: Container) -> None:
        self.container = container
        self._metadata = container.metadata
        self._prefix = f"{container.architecture}."
        self._read = set(_WITHOUT_EFFECT)

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._metadata

    def optional(self, key: str, kind: type[T]) -> T | None:
        return self.needed(key, kind) if key in self else None

    def first(self, kind: type[T], *keys: str) -> T | None:
        """Of several names for one thing."""
        self.ignore(*keys)
        return next((self.needed(key, kind) for key in keys if key in self), None)

    def needed(self, key: str, kind: type[T]) -> T:
        self._read.add(key)
        value = self._metadata.needed(self._prefix + key, kind)
        if isinstance(value, float) and not math.isfinite(value):
            raise self.wrong(key, "finite")
        return value

    def listed(self, key: str, kind: type[T]) -> list[T] | None:
        self._read.add(key)
        return self._metadata.listed(self._prefix + key, kind)

    def is_listed(self, key: str) -> bool:
        return isinstance(self._metadata.get(self._prefix + key), list)

    def size(self, key: str, default: int | None = None, *, most: int = _LARGEST_SIZE) -> int:
        """A list must give every layer that has the part the same size."""
        if key not in self and default is not None:
            return default
        sizes = set(self.listed(key, int) or ()) - {0} if self.is_listed(key) else {self.needed(key, int)}
        if len(sizes) != 1:
            raise self.wrong(key, "the same in all layers")
        if not 1 <= (size := sizes.pop()) <= most:
            raise self.wrong(key, f"from 1 to {most:,}")
        return size

    @cached_property
    def num_blocks(self) -> int:
        return self.size("block_count", most=_MOST_LAYERS)

    def by_layer(self, key: str, kind: type[T]) -> list[T]:
        """From one value for all, or from one for each."""
        if not self.is_listed(key):
            return [self.needed(key, kind)] * self.num_blocks
        if len(values := self.listed(key, kind) or []) != self.num_blocks:
            raise self.wrong(key, f"a list of {self.num_blocks}, one for each layer")
        return values

    def ignore(self, *keys: str) -> None:
        """They say nothing that the others and the tensors do not. One that ends in a dot stands for many."""
        self._read.update(keys)

    def expect(self, key: str, value: Any) -> None:
        """For a key that has only one value here, if it is stated."""
        if self.optional(key, type(value)) not in (None, value):
            raise self.wrong(key, f"{value} for Foredraft to run it")

    def wrong(self, key: str, demand: str) -> CheckpointError:
        return self._metadata.wrong(self._prefix + key, demand)

    def refuse_unread(self) -> None:
        """llama.cpp reads a zero as a key's absence."""
        skipped = (*_OF_TOWERS, *(key for key in self._read if key.endswith(".")))
        for whole_key in self._metadata:
            key = whole_key.removeprefix(self._prefix)
            is_unread = key != whole_key and key not in self._read and not key.startswith(skipped)
            if (is_unread or key.startswith(_OTHER_ARITHMETIC)) and self._metadata[whole_key]:
                raise CheckpointError(
                    f"{self.container.path} has the key {whole_key!r}, which may change its output and is not "
                    "supported; use the model's safetensors"
                )
