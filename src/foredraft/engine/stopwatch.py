"""Where the time of decoding steps goes."""

import time
from collections import Counter

PARTS = ("draft", "target", "sampling", "python")


class Stopwatch:
    """Steps that hold a prefill are left out."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.counts = Counter[str]()  # of steps, rows and context tokens
        self._laps: list[tuple[str, float]] = []
        self._last = 0.0

    def start(self) -> None:
        self._laps, self._last = [], time.perf_counter()

    def lap(self, part: str) -> None:
        now = time.perf_counter()
        self._laps.append((part, now - self._last))
        self._last = now

    def stop(self, decoded_rows: int | None, context: int) -> None:
        if decoded_rows is not None:
            self.lap("python")
            for part, seconds in self._laps:
                self.seconds[part] += seconds
            self.counts.update(steps=1, rows=decoded_rows, context=context)
