"""Log-probabilities of the target's own distribution: before temperature, penalties and masks."""

from typing import NamedTuple

import numpy as np

from foredraft.ops.protocol import Floats


class Logprobs(NamedTuple):
    chosen: float
    best: list[tuple[int, float]]  # token ids, the likeliest first


def logprobs_of(logits: Floats, token: int, num_best: int) -> Logprobs:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    best = np.argpartition(shifted, -num_best)[-num_best:].tolist() if 0 < num_best < len(logits) else []
    ranked = sorted(best or range(min(num_best, len(logits))), key=lambda id: (-shifted[id], id))
    return Logprobs(float(shifted[token]), [(id, float(shifted[id])) for id in ranked])
