"""The front's end of the engines: sends each task to one of them, and deals their events out to the jobs."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.server.errors import ApiError
from foredraft.server.metrics import Metrics
from foredraft.server.process.child import Channel, EngineDiedError
from foredraft.server.process.traffic import Event, Ready
from foredraft.server.replicas.routing import Router
from foredraft.tasks.task import Generate, Task

_log = logging.getLogger(__name__)

_RESTART_SECONDS = 1, 60  # the first wait, which doubles while an engine fails to load, and the longest
_CLIENT_LEFT = ApiError("the client closed the connection", status=499)
_TOO_SLOW = ApiError("the stream was read too slowly, and its unread part was dropped", status=408)
_MOST_UNREAD_EVENTS = 100_000  # of all jobs together


class Job:
    def __init__(self, on_close: Callable[[], None]) -> None:
        self.events = asyncio.Queue[Event]()
        self._on_close: Callable[[], None] | None = on_close

    async def next(self) -> Any:
        if isinstance(event := await self.events.get(), ApiError):
            raise ApiError(event.message, event.param, event.status, event.code)  # several jobs may share the original
        return event

    def close(self, reason: ApiError = _CLIENT_LEFT) -> None:
        """Frees what the engine holds for it. Whoever still waits for its events gets the reason."""
        if self._on_close:
            self._on_close()
            self._on_close = None
            self.events.put_nowait(reason)

    def discard(self, reason: ApiError) -> None:
        while not self.events.empty():
            self.events.get_nowait()
        self.close(reason)


@dataclass
class _Engine:
    channel: Channel
    jobs: dict[int, Job] = field(default_factory=dict)
    num_open: int = 0  # choices
    ready: Ready | None = None


class EngineLink:
    def __init__(self, channels: Sequence[Channel], max_waiting: int, *, restarts: bool = False) -> None:
        """With `restarts`, an engine that dies after all have loaded fails its own jobs and is started again."""
        self.metrics = Metrics()
        self.ready: Ready | None = None
        self.refusal: ApiError | None = ApiError("the model is still loading", status=503)
        self._engines = [_Engine(channel) for channel in channels]
        self._router = Router()
        self._restarts = restarts
        self._max_waiting = max_waiting
        self._num_open = Counter[str]()  # choices, by client
        self._ids = itertools.count()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Until it is cancelled, or raises because an engine could not load or has died."""
        tasks = [asyncio.create_task(self._keep(number, on_ready)) for number in range(len(self._engines))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def require_ready(self) -> Ready:
        if self.refusal or not self.ready:
            raise ApiError(self.refusal.message if self.refusal else "the model is not loaded", status=503)
        if not any(engine.ready for engine in self._engines):
            raise ApiError("every replica is being replaced; try again later", status=503)
        return self.ready

    def open(self, task: Task) -> Job:
        """Each choice takes a place of its own, or one request could put thousands ahead of everyone else."""
        self.require_ready()
        seats = {number: each.ready.max_num_seqs for number, each in enumerate(self._engines) if each.ready}
        size, places = task.num_choices if isinstance(task, Generate) else 1, sum(seats.values()) + self._max_waiting
        if size > places:
            raise ApiError(f"it comes to {size} choices, and the queue holds {places} (--max-waiting-requests)", "n")
        client = task.client if isinstance(task, Generate) else ""
        if not self._has_room(client, size, places):
            raise ApiError(
                f"the queue of {self._max_waiting} is full (--max-waiting-requests); try again later", status=429
            )
        free_seats = {number: count - self._engines[number].num_open for number, count in seats.items()}
        engine = self._engines[self._router.choose(task, free_seats) if len(self._engines) > 1 else 0]
        engine.num_open += size
        self._num_open[client] += size
        id = next(self._ids)

        def forget() -> None:
            del engine.jobs[id]
            engine.num_open -= size
            self._num_open -= Counter({client: size})
            engine.channel.send((id, None))

        engine.channel.send((id, task))
        job = engine.jobs[id] = Job(forget)
        return job

    def shut(self, reason: ApiError) -> None:
        """Fail the open jobs, and take no more."""
        self.refusal = reason
        for job in [job for engine in self._engines for job in engine.jobs.values()]:
            job.close(reason)

    def _has_room(self, client: str, size: int, places: int) -> bool:
        """A client that has filled the queue must not lock out the others, so it may overflow by their equal shares."""
        total = self._num_open.total() + size
        share = places // len(self._num_open.keys() | {client})
        return total <= places or (self._num_open[client] + size <= share and total <= 2 * places)

    def _bound_unread(self) -> None:
        jobs = [job for engine in self._engines for job in engine.jobs.values()]
        if sum(job.events.qsize() for job in jobs) > _MOST_UNREAD_EVENTS:
            max(jobs, key=lambda job: job.events.qsize()).discard(_TOO_SLOW)

    async def _keep(self, number: int, on_ready: Callable[[], None]) -> None:
        engine, (pause, longest) = self._engines[number], _RESTART_SECONDS
        while True:
            try:
                async with aclosing(engine.channel.messages()) as messages:
                    async for message in messages:
                        self._take(number, message, on_ready)
            except (EngineDiedError, ForedraftError) as error:
                if not (self._restarts and self.ready):
                    self.shut(ApiError("the engine's process has died", status=503))
                    raise
                _log.warning("replica %d is down and will be replaced: %s", number, error)
            pause, engine.ready = _RESTART_SECONDS[0] if engine.ready else min(2 * pause, longest), None
            self._router.forget(number)
            self.metrics.record_load(number, None)
            for job in list(engine.jobs.values()):
                job.close(ApiError("the replica that held this request has died; send it again", status=503))
            await asyncio.sleep(pause)

    def _take(self, number: int, message: Any, on_ready: Callable[[], None]) -> None:
        engine = self._engines[number]
        match message:
            case ForedraftError():
                raise EngineDiedError(message) if engine.ready else message
            case logging.LogRecord():
                logging.getLogger(message.name).handle(message)
            case Ready():
                engine.ready = message
                loaded = [each.ready for each in self._engines if each.ready]
                if self.ready:  # the engine has taken a new drafter
                    self.ready = replace(self.ready, drafter=message.drafter)
                elif len(loaded) == len(self._engines):
                    self.ready, self.refusal = min(loaded, key=lambda each: each.max_model_len), None
                    on_ready()
            case (events, load):
                self.metrics.record_load(number, load)
                for id, event in events:
                    if id in engine.jobs:
                        engine.jobs[id].events.put_nowait(event)
                self._bound_unread()
