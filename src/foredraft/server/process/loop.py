"""In the engine's process: take tasks in, step, send what each step gave."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from foredraft.adapt.idle import IdleWork
from foredraft.core.errors import RankError
from foredraft.core.positions import Timeline
from foredraft.core.request import SamplingParams
from foredraft.core.sequence import Share
from foredraft.engine.loading import Loaded
from foredraft.engine.pace import Pace
from foredraft.engine.reply import Extras, Reply
from foredraft.ops.device import check_alive
from foredraft.server.errors import ApiError
from foredraft.server.process.lanes import Kind, Lane
from foredraft.server.process.traffic import Event, Load, Ready
from foredraft.tasks.errors import FieldError
from foredraft.tasks.preparation import Prepared, Preparer
from foredraft.tasks.reporting import Reporter
from foredraft.tasks.task import Generate, Task

_log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 0.01  # for a small task's preparation, which would otherwise wait out one more pass
_SUBMITTING_SECONDS = 0.005  # between two passes, as a thousand choices take far longer


@dataclass
class _Job:
    share: Share
    cache_salt: bytes
    lane: Lane
    abandoned: threading.Event = field(default_factory=threading.Event)
    grammar_param: str = ""
    replies: list[Reply] = field(default_factory=list)
    unsubmitted: deque[tuple[list[int], SamplingParams, Timeline, Extras]] = field(default_factory=deque)


class EngineLoop:
    def __init__(
        self, loaded: Loaded, cache_share: float, inbox: queue.SimpleQueue[Any], send: Callable[[object], None]
    ) -> None:
        self._idle = IdleWork(loaded, cache_share, _log.info)
        self._engine = engine = self._idle.engine
        self._inbox = inbox
        self._send = send
        self._prepare = Preparer(engine)
        self._reporter = Reporter(engine.tokenizer, self._prepare.lexicon)
        engine.scheduler.pace = Pace()
        self._lanes = {kind: Lane(kind, lambda id, done: inbox.put((id, done))) for kind in Kind}
        self._jobs: dict[int, _Job] = {}
        self._preparing: dict[int, _Job] = {}  # one that was dropped stays here until its thread is free
        self._awaited: set[int] = set()  # the small ones among those that came since the last pass
        self._submitting: dict[int, _Job] = {}
        self._choices: dict[int, tuple[int, int, Reply]] = {}  # by request id: its job, and its index there
        self._events: list[tuple[int, Event]] = []
        self._describe()

    def _describe(self) -> None:
        engine = self._engine
        limits = engine.limits
        self._send(
            Ready(
                max_model_len=limits.max_model_len,
                max_num_seqs=limits.max_num_seqs,
                drafter=self._idle.drafter_name,
                draft_tokens="auto" if limits.planned and engine.drafters else limits.draft_tokens,
                sampling_defaults=engine.tokenizer.sampling_defaults,
                family=engine.target.spec.architecture.model_type,
                weight_bytes=engine.target.weight_bytes,
                sees=engine.target.vision is not None,
                thinks=engine.tokenizer.template.can_think,
            )
        )

    def run(self) -> None:
        """Until a rank or the GPU fails."""
        self._engine.target.group.watch(lambda failure: self._inbox.put((0, failure)))
        while True:
            self._turn()

    def _turn(self) -> None:
        self._report()
        if self._engine.scheduler.idle and not self._submitting:
            self._wait()
        for _ in range(self._inbox.qsize()):
            self._handle(*self._inbox.get())
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with suppress(queue.Empty):
            while self._awaited and (seconds := deadline - time.monotonic()) > 0:
                self._handle(*self._inbox.get(timeout=seconds))
        self._awaited.clear()
        self._submit_more()
        if self._events:  # a prefill may take long, and a refusal or a stream's headers need not wait for it
            self._report()
        self._idle.spare_memory()
        self._step()

    def _wait(self) -> None:
        """For a message. A task that is being prepared is as good as here, so no idle work begins beside one."""
        message = None if self._idle.is_done or self._preparing else self._work_until_message()
        self._handle(*(message or self._inbox.get()))

    def _work_until_message(self) -> tuple[int, Any] | None:
        """The message is not handled within the work, which would take a failure for its own and swallow it."""
        taken: list[tuple[int, Any]] = []

        def arrives_within(seconds: float) -> bool:
            with suppress(queue.Empty):
                taken.append(self._inbox.get(timeout=seconds))
            return bool(taken)

        drafter_name = self._idle.drafter_name
        self._idle.work(arrives_within)
        if self._idle.drafter_name != drafter_name:
            self._describe()
        return taken[0] if taken else None

    def _handle(self, id: int, message: Task | Future[Any] | RankError | None) -> None:
        if isinstance(message, RankError):
            raise message
        if message is None:
            self._drop(id)
        elif isinstance(message, Future):
            job = self._preparing.pop(id)
            job.lane.finish(job.share.client)
            self._awaited.discard(id)
            if id in self._jobs:
                self._start(id, message)
        else:
            self._open(id, message)

    def _open(self, id: int, task: Task) -> None:
        share, salt, kind = Share(), b"", Kind.of(task)
        if isinstance(task, Generate):
            share, salt = Share.of(task.client, id, task.params.max_tokens), task.cache_salt
        job = self._jobs[id] = self._preparing[id] = _Job(share, salt, self._lanes[kind])
        job.lane.add(share.client, id, partial(self._prepare, task, job.abandoned))
        if kind in (Kind.SMALL, Kind.GRAMMAR):
            self._awaited.add(id)

    def _start(self, id: int, future: Future[Any]) -> None:
        if (error := future.exception()) is not None:
            self._end(id, ApiError.of(error) if isinstance(error, FieldError) else _unexpected(error))
        elif not isinstance(prepared := future.result(), Prepared):
            self._end(id, prepared)
        else:
            job = self._submitting[id] = self._jobs[id]
            job.grammar_param = prepared.grammar_param
            job.unsubmitted.extend(prepared.submissions)
            self._events.append((id, prepared.accepted))
            self._submit(id)

    def _submit_more(self) -> None:
        deadline = time.monotonic() + _SUBMITTING_SECONDS
        while self._submitting and time.monotonic() < deadline:
            self._submit(next(iter(self._submitting)))

    def _submit(self, id: int) -> None:
        """The job's next choice, after which the job goes to the back."""
        job = self._submitting.pop(id)
        reply = self._engine.submit(*job.unsubmitted.popleft(), cache_salt=job.cache_salt, share=job.share)
        self._choices[reply.request.id] = id, len(job.replies), reply
        job.replies.append(reply)
        if job.unsubmitted:
            self._submitting[id] = job

    def _step(self) -> None:
        engine = self._engine
        try:
            finished = engine.step()
        except RankError:
            raise
        except Exception as error:  # whatever was in the pass may be the cause, and the waiting requests can go on
            failure, waiting = _unexpected(error), set(engine.scheduler.backlog.waiting())
            check_alive(engine.target.ops.device)
            for id, job in list(self._jobs.items()):
                unreported = [reply.request for reply in job.replies if reply.request.id in self._choices]
                if any(request not in waiting for request in unreported):
                    self._end(id, failure)
            return
        for request in [*engine.scheduler.running, *(reply.request for reply in finished)]:
            if request.id in self._choices:
                id, index, reply = self._choices[request.id]
                if reply.rules.guide and (reason := reply.rules.guide.error):
                    self._end(id, ApiError(f"the grammar is too complex ({reason})", self._jobs[id].grammar_param))
                elif output := self._reporter.output(reply, index):
                    self._events.append((id, output))
                if reply.finish_reason:
                    self._choices.pop(request.id, None)

    def _end(self, id: int, event: Event) -> None:
        self._drop(id)
        self._events.append((id, event))

    def _drop(self, id: int) -> None:
        """The front ends every job with a cancellation, finished or not."""
        if job := self._jobs.pop(id, None):
            job.abandoned.set()
            self._awaited.discard(id)
            self._submitting.pop(id, None)
            if job.lane.withdraw(job.share.client, id):
                del self._preparing[id]
            for reply in job.replies:
                self._choices.pop(reply.request.id, None)
                self._engine.release(reply)

    def _report(self) -> None:
        scheduler, pages = self._engine.scheduler, self._engine.scheduler.pages
        load = Load(
            running=len(scheduler.running),
            waiting=scheduler.backlog.num_waiting + sum(len(job.unsubmitted) for job in self._submitting.values()),
            used_pages=pages.num_used,
            idle_pages=pages.num_idle,
            num_pages=pages.pool.num_pages,
            preemptions=scheduler.num_preemptions,
        )
        self._send((self._events, load))
        self._events = []


def _unexpected(error: BaseException) -> ApiError:
    _log.error("a request failed", exc_info=error)
    return ApiError(f"the engine failed on this request ({type(error).__name__}); see the server's log", status=500)
