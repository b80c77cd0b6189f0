"""The first pass of each size is recorded, which takes time. A short job would meet a new size in every other step."""

from collections import defaultdict

from foredraft.engine.planning.belief import Doubles


class Sizes:
    """A new size is taken once doing without it has lost as much as its recording costs."""

    def __init__(self) -> None:
        self.recording_seconds = 0.0
        self._known = set[int]()
        self._forgone = defaultdict[int, float](float)  # tokens, by size

    def choose(self, rows: int, gains: Doubles, tokens_per_second: float) -> int:
        """How many to add to `rows`, given what each count gains."""
        best = int(gains.argmax())
        if not best or rows + best in self._known:
            return best
        at_hand = [count for count in range(len(gains)) if not count or rows + count in self._known]
        second = at_hand[int(gains[at_hand].argmax())]
        self._forgone[rows + best] += gains[best] - gains[second]
        return best if self._forgone[rows + best] >= self.recording_seconds * tokens_per_second else second

    def record(self, rows: int, recording_seconds: float) -> None:
        """Interruptions and first calls only ever add time, so the shortest counts."""
        self._known.add(rows)
        if recording_seconds:
            self.recording_seconds = min(recording_seconds, self.recording_seconds or recording_seconds)
