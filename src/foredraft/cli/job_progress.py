"""How far a batch job is: a status line on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

from foredraft.cli import terminal

_TERMINAL_SECONDS = 0.5
_LOG_SECONDS = 10
_MOST_SHOWN_ERRORS = 10


class JobProgress:
    def __init__(self, total: int, done: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._total = total
        self._done = self._done_before = done
        self._num_errors = 0
        self._clock = clock
        self._started = self._shown = clock()
        terminal.note(f"resuming: {self._status()}" if done else self._status())

    def add(self, errors: Sequence[str | None]) -> None:
        """One for each record that has ended."""
        is_first = bool(errors) and self._done == self._done_before
        self._done += len(errors)
        for error in filter(None, errors):
            self._num_errors += 1
            if self._num_errors <= _MOST_SHOWN_ERRORS:
                terminal.report_error(error)
        show, interval = (
            (terminal.show_status, _TERMINAL_SECONDS) if sys.stderr.isatty() else (terminal.note, _LOG_SECONDS)
        )
        if is_first or self._clock() - self._shown >= interval:
            self._shown = self._clock()
            show(self._status())

    def _status(self) -> str:
        facts = [f"{self._done:,} of {self._total:,} records done ({self._done * 100 // self._total}%)"]
        if self._num_errors:
            facts.append(f"{self._num_errors:,} failed")
        if gained := self._done - self._done_before:
            seconds = (self._clock() - self._started) * (self._total - self._done) / gained
            facts.append(f"about {timedelta(seconds=round(seconds))} left")
        return ", ".join(facts)
