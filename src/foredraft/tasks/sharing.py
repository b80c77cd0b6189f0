"""One engine for a program's threads and generators: whoever waits for a reply steps it for all."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from foredraft.core.errors import ForedraftError, blaming
from foredraft.core.request import Completion, Delta, Failure
from foredraft.engine.core import Engine
from foredraft.engine.reply import Reply
from foredraft.tasks.answers import Answer, Desk
from foredraft.tasks.errors import in_one_line
from foredraft.tasks.preparation import Prepared, Preparer
from foredraft.tasks.task import Generate

_CLOSED = "this LLM is closed; make a new one"


class Waiting(NamedTuple):
    id: str | int
    origin: str  # for its errors
    prepare: Callable[[Preparer], tuple[Generate, Prepared]]


class _Intake:
    """The queries that wait. An error ends them, and is kept until the running ones are answered."""

    def __init__(self, queue: Iterator[Waiting]) -> None:
        self._queue = queue
        self.error: Exception | None = None

    def take(self) -> Waiting | None:
        try:
            return None if self.error else next(self._queue, None)
        except Exception as error:  # from the caller's own iterator
            self.stop(error)
            return None

    def stop(self, error: Exception) -> None:
        self.error = self.error or error


class SharedEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine: Engine | None = engine
        self._desk: Desk | None = Desk(engine)
        self._num_seats = engine.limits.max_num_seqs
        # The garbage collector can close an abandoned stream on any thread, even in the middle of a step.
        # So the lock is re-entrant, and replies wait in `_leaving` until the engine is not in use.
        self._lock = threading.RLock()
        self._in_use = False
        self._leaving: list[Reply] = []

    @property
    def preparer(self) -> Preparer:
        return self._open_desk().preparer

    def close(self) -> None:
        with self._lock:
            if self.engine:
                self.engine.target.group.close()
            self.engine = None
            self._desk = None

    def results(self, queue: Iterator[Waiting], *, return_errors: bool) -> Generator[Completion | Failure, None, None]:
        """As they finish. Without `return_errors`, the first failure raises once the running ones are answered."""
        intake = _Intake(queue)
        with closing(self._as_they_finish(intake)) as results:
            for result in results:
                if isinstance(result, Failure) and not return_errors:
                    intake.stop(result.error)
                else:
                    yield result
        if intake.error:
            raise intake.error

    def _as_they_finish(self, intake: _Intake) -> Generator[Completion | Failure, None, None]:
        running: dict[Answer, Waiting] = {}
        try:
            while True:
                while len(running) < self._num_seats and (waiting := intake.take()):
                    if isinstance(started := self._start(waiting), Failure):
                        yield started
                    else:
                        running[started] = waiting
                if not running:
                    return
                self._advance([answer.reply for answer in running])
                for answer in [answer for answer in running if answer.reply.finish_reason]:
                    yield _result(answer, running.pop(answer).id)
        finally:
            self._release([answer.reply for answer in running])

    def _start(self, waiting: Waiting) -> Answer | Failure:
        """It is prepared outside the lock, so that other threads decode while a vision tower runs."""
        preparer = self.preparer
        try:
            with blaming(waiting.origin), in_one_line():
                task, prepared = waiting.prepare(preparer)
        except ForedraftError as error:
            return Failure(id=waiting.id, error=type(error)(str(error)))  # with no traceback, which holds the weights
        return self._submit(task, prepared)

    def deltas(self, task: Generate, prepare: Callable[[], Prepared]) -> Generator[Delta, None, None]:
        with in_one_line():
            answer = self._submit(task, prepare())
        try:
            while True:
                with self._lock:
                    self._advance([answer.reply])
                    delta, is_last = answer.delta(), answer.reply.finish_reason is not None
                if delta and is_last:
                    yield replace(delta, completion=answer.completion(0))
                    return
                if delta:
                    yield delta
        finally:
            self._release([answer.reply])

    def _submit(self, task: Generate, prepared: Prepared) -> Answer:
        with self._open():
            (answer,) = self._open_desk().submit(task, prepared)
        return answer

    def _advance(self, replies: Sequence[Reply]) -> None:
        with self._open() as engine:
            if not any(reply.finish_reason for reply in replies):  # another thread's step may have finished one
                if not all(map(engine.is_running, replies)):
                    raise ForedraftError("the request was lost when a step was interrupted; send it again")
                engine.step()

    def _release(self, replies: Sequence[Reply]) -> None:
        with self._lock:
            self._leaving += replies
            self._release_leaving()

    def _open_desk(self) -> Desk:
        """Keep it in no generator's variable: a suspended one must not keep the weights alive after close()."""
        if (desk := self._desk) is None:
            raise ForedraftError(_CLOSED)
        return desk

    @contextmanager
    def _open(self) -> Iterator[Engine]:
        with self._lock:
            if self.engine is None:
                raise ForedraftError(_CLOSED)
            self._in_use = True
            try:
                yield self.engine
            finally:
                self._in_use = False
                self._release_leaving()

    def _release_leaving(self) -> None:
        if self._leaving and self.engine and not self._in_use:
            with self._open() as engine:
                while self._leaving:
                    engine.release(self._leaving.pop())


def _result(answer: Answer, id: str | int) -> Completion | Failure:
    try:
        return answer.completion(id)
    except ForedraftError as error:
        return Failure(id=id, error=error)
