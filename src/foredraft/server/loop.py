"""In the engine's process: take tasks in, step, send what each step gave."""

import logging
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from foredraft.engine.loading import Loaded
from foredraft.engine.reply import Reply
from foredraft.errors import RankError
from foredraft.ops.device import check_alive
from foredraft.server.errors import ApiError
from foredraft.server.messages import Chat, Event, Generate, Load, Ready, Task
from foredraft.server.preparation import Prepared, Preparer
from foredraft.server.reporting import Reporter

_log = logging.getLogger(__name__)

_TEXT_THREADS = 2


@dataclass
class _Job:
    preparing: Future[Any]
    grammar_param: str = ""
    replies: list[Reply] = field(default_factory=list)


class EngineLoop:
    def __init__(
        self, loaded: Loaded, cache_share: float, inbox: queue.SimpleQueue[Any], send: Callable[[object], None]
    ) -> None:
        self._engine = engine = loaded.engine(cache_share)
        self._inbox = inbox
        self._send = send
        self._prepare = Preparer(engine)
        self._reporter = Reporter(engine.tokenizer, self._prepare.lexicon)
        # A vision tower takes seconds, for which neither running replies nor new text should wait.
        self._pools = {False: ThreadPoolExecutor(_TEXT_THREADS), True: ThreadPoolExecutor(1)}
        self._jobs: dict[int, _Job] = {}
        self._choices: dict[int, tuple[int, int, Reply]] = {}  # by request id: its job, and its index there
        self._events: list[tuple[int, Event]] = []
        limits = engine.limits
        send(
            Ready(
                max_model_len=limits.max_model_len,
                max_num_seqs=limits.max_num_seqs,
                drafter=loaded.drafter_name,
                draft_tokens="auto" if limits.planned and engine.drafters else limits.draft_tokens,
            )
        )

    def run(self) -> None:
        """Until a rank or the GPU fails."""
        self._engine.target.group.watch(lambda failure: self._inbox.put((0, failure)))
        while True:
            self._report()
            if self._engine.scheduler.idle:
                self._handle(*self._inbox.get())
            for _ in range(self._inbox.qsize()):
                self._handle(*self._inbox.get())
            if self._events:  # a prefill may take long, and a refusal or a stream's headers need not wait for it
                self._report()
            self._step()

    def _handle(self, id: int, message: Task | Future[Any] | RankError | None) -> None:
        if isinstance(message, RankError):
            raise message
        if message is None:
            self._drop(id)
        elif isinstance(message, Future):
            if id in self._jobs:
                self._start(id, message)
        else:
            chat = message.prompts if isinstance(message, Generate) else getattr(message, "prompt", None)
            future = self._pools[isinstance(chat, Chat) and bool(chat.image_parts)].submit(self._prepare, message)
            self._jobs[id] = _Job(future)
            future.add_done_callback(lambda done: self._inbox.put((id, done)))

    def _start(self, id: int, future: Future[Any]) -> None:
        if (error := future.exception()) is not None:
            self._end(id, error if isinstance(error, ApiError) else _unexpected(error))
        elif not isinstance(prepared := future.result(), Prepared):
            self._end(id, prepared)
        else:
            job = self._jobs[id]
            job.grammar_param = prepared.grammar_param
            job.replies = [self._engine.submit(*submission) for submission in prepared.submissions]
            self._choices |= {reply.request.id: (id, index, reply) for index, reply in enumerate(job.replies)}
            self._events.append((id, prepared.accepted))

    def _step(self) -> None:
        engine = self._engine
        try:
            finished = engine.step()
        except RankError:
            raise
        except Exception as error:  # whatever was in the pass may be the cause, and the waiting requests can go on
            failure, waiting = _unexpected(error), set(engine.scheduler.waiting)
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
            job.preparing.cancel()
            for reply in job.replies:
                self._choices.pop(reply.request.id, None)
                self._engine.release(reply)

    def _report(self) -> None:
        scheduler, pages = self._engine.scheduler, self._engine.scheduler.pages
        load = Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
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
