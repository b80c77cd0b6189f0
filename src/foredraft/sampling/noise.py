"""Random numbers that are a pure function of (seed, stream, index of the token being drawn, token id).

Nothing else may enter a key: not the batch, not the draft, and not a rotary position, which two tokens can share.
The generator is SplitMix64, used by counter: the first three numbers make its state, and the token id is the counter.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Keys = NDArray[np.uint64]

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_BELOW_ONE = np.float32(1 - 2**-24)
_SMALL = np.float32(2**-12)


class Stream(IntEnum):
    TARGET = 0
    PROPOSAL = 1
    ACCEPT = 2
    REPLACEMENT = 3


def keys(seeds: Sequence[int], stream: Stream, indices: Sequence[int]) -> Keys:
    seeded = _output(np.array(seeds, dtype=np.uint64), np.zeros(1, dtype=np.int64))
    return _output(_output(seeded, np.array([stream])), np.array(indices))


def uniform(keys: Keys, token_ids: Ids) -> Floats:
    """In (0, 1), with full relative precision near 0. The arguments broadcast."""
    bits = (_output(keys, token_ids) >> np.uint64(1)).view(np.int64)
    values: Floats = np.minimum((bits | 1).astype(np.float32) * np.float32(2**-63), _BELOW_ONE)
    return values


def gumbel(keys: Keys, token_ids: Ids) -> Floats:
    values = uniform(keys, token_ids)
    # Rare tokens win through small values, which 1 - value would round away. There, -log(1 - value) is the value.
    exponential = np.where(values < _SMALL, values, -np.log(1 - values))
    noise: Floats = -np.log(exponential)
    return noise


def _output(state: Keys, counters: Ids) -> Keys:
    mixed: Keys = state + (counters.view(np.uint64) + np.uint64(1)) * _GAMMA
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed
