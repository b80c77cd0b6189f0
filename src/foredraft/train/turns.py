"""Writing and learning take turns, so that the stored replies stay within their room and are ever new."""

import time
from collections.abc import Callable

from foredraft.adapt.reading import Reading
from foredraft.core.errors import TrainingError
from foredraft.train.budget import Times
from foredraft.train.learning import Learner
from foredraft.train.replies import ReplyWriter

_ROUND_SHARE = 0.25  # of the stored replies, which each round after the first renews

Report = Callable[[float, str], None]
"""Gets the share of the work that is done, and what is being done."""


class Timetable:
    """Deals a run's seconds of work to writing and learning. All count over the run's resumptions."""

    def __init__(self, work: float, reply_share: float, spent: float) -> None:
        self.writing = reply_share * work
        self._work = work
        self._began_at = time.monotonic() - spent

    def learning(self, written: float, learned: float) -> float:
        """Its seconds in all. What neither has counted, such as a turn's last save, comes out of them."""
        uncounted = max(0, time.monotonic() - self._began_at - written - learned)
        return self._work - max(written, self.writing) - uncounted


class Turns:
    def __init__(self, writer: ReplyWriter, reading: Reading, room: int, times: Times, report: Report) -> None:
        """`room` is the bytes that the stored replies may take. The passages that were read are learned from too."""
        self._writer = writer
        self._reading = reading
        self._room = room
        self._times = times
        self._report = report
        self._learner: Learner | None = None

    def take(self, open_learner: Callable[[], Learner], reply_share: float, *, has_learner: bool) -> Learner:
        """Spend the time. A run's first learner is made from replies, so it is opened only once there are some."""
        opened_at = time.monotonic()
        learner = self._learner = open_learner() if has_learner else None
        if learner and learner.progress.finished_in >= self._times.total:  # quicker loading is no reason to learn more
            return learner
        self._require_time_to_learn()
        spent = self._written + self._learned + time.monotonic() - opened_at
        timetable = Timetable(self._times.work - self._reading.seconds, reply_share, spent)
        # A run that resumes while it first fills its room goes on with that, or it would overfit the replies it has.
        is_filling = self._free_bytes > self._room * _ROUND_SHARE and self._written < timetable.writing
        if not learner or not self._writer.learned.samples or is_filling:
            self._write(timetable)
        learner = self._learner = learner or open_learner()
        while self._written < timetable.writing:
            self._learn(learner, timetable, self._written / timetable.writing)
            self._write(timetable)
        self._learn(learner, timetable, 1)
        return learner

    @property
    def _written(self) -> float:
        return float(self._writer.counts["seconds"])

    @property
    def _learned(self) -> float:
        return self._learner.progress.seconds if self._learner else 0

    @property
    def _free_bytes(self) -> int:
        return self._room - self._writer.learned.num_bytes - self._writer.held_out.num_bytes

    def _require_time_to_learn(self) -> None:
        has_learned = self._learner and self._learner.progress.steps
        if self._writer.learned.samples and self._written >= self._times.work and not has_learned:
            raise TrainingError(
                f"this run has written replies for {self._written / 60:.3g} minutes, which leaves no time "
                "to learn; raise --minutes, which counts all resumptions"
            )

    def _write(self, timetable: Timetable) -> None:
        writer = self._writer
        if self._written < timetable.writing or not writer.learned.samples:
            writer.write(timetable.writing, max(self._room * _ROUND_SHARE, self._free_bytes), self._tell_writing)
        if not writer.learned.samples:
            raise TrainingError("the target wrote no reply to learn from; raise --minutes")

    def _learn(self, learner: Learner, timetable: Timetable, share: float) -> None:
        """Until learning has had that share of its time, which is the share that writing has had of its own."""
        total = timetable.learning(self._written, self._learned)
        learner.learn(
            [*self._reading.store.samples, *self._writer.learned.samples],
            self._writer.held_out.samples,
            until=share * total,
            total=total,
            report=lambda: self._tell(_activity(learner)),
            finishes=self._times.total if share == 1 else 0,
        )

    def _tell_writing(self) -> None:
        self._tell(f"Writing replies: {self._writer.counts['replies']:,}")

    def _tell(self, activity: str) -> None:
        spent = self._reading.seconds + self._written + self._learned
        self._report(min(1, spent / self._times.work), activity)


def _activity(learner: Learner) -> str:
    if learner.is_blending:
        return "Choosing how much of the change to keep"
    progress = learner.progress
    accepted = f", held-out accept length {progress.measured[-1][1]:.2f}" if progress.measured else ""
    return f"Learning: step {progress.steps:,}, loss {progress.loss:.2f}{accepted}"
