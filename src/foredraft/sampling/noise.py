"""What a draw's noise is a pure function of: the seed, the stream and the index of the token being drawn.

The token id is the counter. Nothing else may enter a key: not the batch, not the draft, and not a rotary position,
which two tokens can share.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from foredraft.ops.gumbel import splitmix
from foredraft.ops.protocol import Keys


class Stream(IntEnum):
    TARGET = 0
    PROPOSAL = 1
    ACCEPT = 2
    REPLACEMENT = 3


def keys(seeds: Sequence[int], stream: Stream, indices: Sequence[int]) -> Keys:
    seeded = splitmix(np.array(seeds, dtype=np.uint64), np.zeros(1, dtype=np.int64))
    return splitmix(splitmix(seeded, np.array([stream])), np.array(indices))
