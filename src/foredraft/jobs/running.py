"""Keeps the engine full with a job's unanswered records, and stores each result in the step in which it ends."""

import hashlib
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from foredraft.core.errors import ForedraftError, InsufficientMemoryError, RankError, ReplyError
from foredraft.engine.core import Engine
from foredraft.jobs.layouts import Layout, Written
from foredraft.jobs.output import Output, Result
from foredraft.jobs.spool import Spool
from foredraft.prompts.rows import Row
from foredraft.tasks.answers import Answer

Submit = Callable[[Row, int], list[Answer]]
"""Queues a record, with the seed that counts if it has no other."""


class _Running(NamedTuple):
    row: Row
    answers: list[Answer]


def run_job(engine: Engine, spool: Spool, submit: Submit, layout: Layout, output: Output) -> Iterator[list[str | None]]:
    """After each step it yields the error, or None, of each record that was stored. It may be left there."""
    unsent = ((place, row) for place, row in enumerate(spool) if not output.has(place))
    running: dict[int, _Running] = {}
    seats = engine.limits.max_num_seqs
    while True:
        ended: dict[int, Written] = {}
        while engine.num_requests < seats and len(ended) < seats and (record := next(unsent, None)):
            place, row = record
            try:
                running[place] = _Running(row, submit(row, _seed(place, row)))
            except (RankError, InsufficientMemoryError):  # no fault of the record's
                raise
            except ForedraftError as error:
                ended[place] = layout.failed(place, row, str(error))
        if not (running or ended):
            return
        if running:
            engine.step()
        for place in [place for place, each in running.items() if all(a.reply.finish_reason for a in each.answers)]:
            row, answers = running.pop(place)
            try:
                ended[place] = layout.answered(place, row, answers)
            except ReplyError as error:
                ended[place] = layout.failed(place, row, f"{row.origin}: {error}")
        if ended:
            output.add([Result(place, each.content, each.error is not None) for place, each in ended.items()])
        yield [each.error for each in ended.values()]


def _seed(place: int, row: Row) -> int:
    """The same in every run, and another for each record, even for equal ones."""
    return int.from_bytes(hashlib.sha256(json.dumps([place, row.record]).encode()).digest()[:8])
