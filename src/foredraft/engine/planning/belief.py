"""A few unknown numbers, learned from noisy timings by a Kalman filter."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

Model = Callable[[Doubles], tuple[float, Doubles]]
"""From the unknowns to the logarithm of a time, and its gradient."""

_MOST_ROUNDS = 4
_NEARLY_LINEAR = 0.15  # the largest change of an unknown that needs no further round
_MOST_DELAY, _MOST_HASTE = 1.5, 3.0  # in deviations. Interruptions only ever add time, so a delay says less
_USUAL_OUTLIERS = 0.32  # the share of timings that miss by over a deviation
_JITTER_STEP, _MOST_JITTER = 0.05, 6.0
_RECALLED_SHARE = 0.12  # of the first uncertainty: an earlier run may have met a busy machine
_RECALLED_DEPARTURE_SHARE = 0.4


class Belief:
    """A timing moves those unknowns most that it depends on, and that are least sure."""

    def __init__(self, usual: Doubles, covariance: Doubles) -> None:
        self.mean = usual.copy()
        self.covariance = covariance.copy()
        self._first_covariance = covariance
        self._jitter = 1.0  # how many times as noisy as was assumed. A shared machine would otherwise surprise for ever

    def observe(self, model: Model, logarithm: float, noise: float) -> float:
        """Returns the part of the surprise that neither noise nor uncertainty explains."""
        point = self.mean
        for _ in range(_MOST_ROUNDS):
            expected, gradient = model(point)
            leaning = self.covariance @ gradient
            variance = float(gradient @ leaning) + (self._jitter * noise) ** 2
            surprise = logarithm - expected + float(gradient @ (point - self.mean))
            deviation = math.sqrt(variance)
            credible = min(max(surprise, -_MOST_HASTE * deviation), _MOST_DELAY * deviation)
            earlier, point = point, self.mean + leaning * (credible / variance)
            if abs(point - earlier).max() < _NEARLY_LINEAR:
                break
        self.mean = point
        self.covariance -= np.outer(leaning, leaning * ((credible / surprise if surprise else 1) / variance))
        self._jitter *= math.exp(_JITTER_STEP * ((abs(surprise) > deviation) - _USUAL_OUTLIERS))
        self._jitter = min(max(self._jitter, 1), _MOST_JITTER)
        return max(0.0, abs(surprise) - 2 * deviation)

    def keep_above_zero(self, unknown: int) -> None:
        """The others give way, so that what has been timed stays explained."""
        if self.mean[unknown] < 0:
            leaning = self.covariance[unknown]
            self.mean -= leaning * (self.mean[unknown] / leaning[unknown])

    def doubt(self, share: float) -> None:
        """Go so much of the way back to the first uncertainty."""
        self.covariance += share * (self._first_covariance - self.covariance)

    def lowering(self, gradient: Doubles, deviations: float) -> Doubles:
        """The likeliest unknowns under which the quantity with this gradient is so much lower."""
        leaning = self.covariance @ gradient
        return self.mean - leaning * (deviations / math.sqrt(max(float(gradient @ leaning), 1e-12)))

    def recall(self, mean: list[float]) -> None:
        """The further it is from the usual, the more it is doubted in just that direction."""
        self.mean, usual = np.array(mean), self.mean
        departure = _RECALLED_DEPARTURE_SHARE * (self.mean - usual)
        self.covariance = _RECALLED_SHARE * self._first_covariance + np.outer(departure, departure)
