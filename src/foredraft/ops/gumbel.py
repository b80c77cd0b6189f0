"""Random numbers as a pure function of a key and a counter: SplitMix64, with the key as its state.

This is NumPy because PyTorch has no arithmetic on unsigned 64-bit integers.
"""

import numpy as np
from numpy.typing import NDArray

from foredraft.ops.protocol import Ids, Keys

_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def splitmix(keys: Keys, counters: Ids) -> Keys:
    """The arguments broadcast."""
    mixed: Keys = keys + (counters.view(np.uint64) + np.uint64(1)) * _GAMMA
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def uniform(keys: Keys, counters: Ids) -> NDArray[np.float64]:
    """Strictly between 0 and 1."""
    return (splitmix(keys, counters) >> np.uint64(11) | np.uint64(1)).astype(np.float64) * 2.0**-53


def gumbel(keys: Keys, counters: Ids) -> NDArray[np.float64]:
    noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform(keys, counters)))
    return noise
