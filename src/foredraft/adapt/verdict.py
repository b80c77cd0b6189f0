"""Whether learned weights beat those that they began as, on replies that they have never learned from."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_LEAST_GAIN = 0.01
_STANDARD_ERRORS = 2.0


@dataclass(frozen=True)
class Win:
    share: float  # of the change, which is kept
    gain: float  # in right guesses, as a share of those before


def judge(before: Sequence[int], by_share: Mapping[float, Sequence[int]]) -> Win | None:
    """From the right guesses in each reply. Guesses within a reply are not independent, so a reply is the unit."""
    if len(before) < 2:
        return None
    wins = []
    for share, after in by_share.items():
        gains = [new - old for old, new in zip(before, after, strict=True)]
        error = statistics.stdev(gains) / len(gains) ** 0.5
        gain = sum(gains) / max(1, sum(before))
        if gain >= _LEAST_GAIN and statistics.mean(gains) > _margin(len(gains)) * error:
            wins.append(Win(share, gain))
    return max(wins, key=lambda win: win.gain, default=None)


def _margin(num_replies: int) -> float:
    """In standard errors. Few replies tell their own spread badly, so it grows about as Student's t does."""
    return _STANDARD_ERRORS + 3 / (num_replies - 1)
