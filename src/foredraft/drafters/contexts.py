"""What the target has chosen after each short context, in a hash table of fixed size."""

import mmap
import struct
from collections.abc import Mapping, Sequence

NUM_GUESSES = 6
"""That one context keeps."""

TABLE_BYTES = 32 << 20

_SLOT = struct.Struct(f"<qI{NUM_GUESSES}I{NUM_GUESSES}f4x")  # a cache line: key, count, tokens, their mean chances
_HEAD = struct.Struct("<qI")
_BUCKET_BYTES = 2 * _SLOT.size
_MOST_COUNT = 32  # beyond it, old choices fade

Guesses = tuple[int, Sequence[int], Sequence[float]]
"""How often a context was seen, and the best tokens after it with their chances."""


def empty_memory(num_bytes: int = TABLE_BYTES) -> mmap.mmap:
    return mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)


def likeliest(chances: Mapping[int, float]) -> tuple[list[int], list[float]]:
    """The tokens and their chances, as `Contexts.add` takes them."""
    best = sorted(chances, key=chances.__getitem__, reverse=True)[:NUM_GUESSES]
    filling = [0] * (NUM_GUESSES - len(best))
    return best + filling, [*map(chances.__getitem__, best), *filling]


class Contexts:
    """A key is a context's hash of 64 bits, and has two slots to choose from. Zeros are an empty table."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.memory = memory
        self._num_buckets = len(memory) // _BUCKET_BYTES

    def get(self, key: int) -> Guesses | None:
        offset = key % self._num_buckets * _BUCKET_BYTES
        fields = _SLOT.unpack_from(self.memory, offset)
        if fields[0] != key:
            fields = _SLOT.unpack_from(self.memory, offset + _SLOT.size)
            if fields[0] != key:
                return None
        return fields[1], fields[2 : 2 + NUM_GUESSES], fields[2 + NUM_GUESSES :]

    def add(self, key: int, tokens: Sequence[int], chances: Sequence[float]) -> None:
        """`tokens` and `chances` have `NUM_GUESSES` entries each, and a chance of 0 fills them up."""
        count = 1
        if known := self.get(key):
            count = min(known[0] + 1, _MOST_COUNT)
            kept = 1 - 1 / count
            means = {token: kept * chance for token, chance in zip(known[1], known[2], strict=True) if chance}
            for token, chance in zip(tokens, chances, strict=True):
                means[token] = means.get(token, 0) + chance / count
            tokens, chances = likeliest(means)
        _SLOT.pack_into(self.memory, self._place(key), key, count, *tokens, *chances)

    def _place(self, key: int) -> int:
        """The key's own slot, or else the less used one. The other then ages, so that none is held for ever."""
        first = key % self._num_buckets * _BUCKET_BYTES
        second = first + _SLOT.size
        first_key, first_count = _HEAD.unpack_from(self.memory, first)
        second_key, second_count = _HEAD.unpack_from(self.memory, second)
        if key in (first_key, second_key):
            return first if key == first_key else second
        if first_count <= second_count:
            if first_count and second_count > 1:
                _HEAD.pack_into(self.memory, second, second_key, second_count - 1)
            return first
        if second_count:
            _HEAD.pack_into(self.memory, first, first_key, first_count - 1)
        return second
