"""The front's end of the engine's process: starts it, sends it tasks, and deals its events out to their jobs."""

import asyncio
import itertools
import logging
import pickle
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from foredraft.config import EngineConfig
from foredraft.errors import ForedraftError
from foredraft.server.errors import ApiError
from foredraft.server.messages import HEADER, Event, Generate, Output, Ready, Task, framed
from foredraft.server.metrics import Metrics

_CLIENT_LEFT = ApiError("the client closed the connection", status=499)


class EngineDiedError(Exception):
    pass


class Job:
    def __init__(self, on_close: Callable[[], None]) -> None:
        self.events = asyncio.Queue[Event]()
        self._on_close: Callable[[], None] | None = on_close

    async def next(self) -> Any:
        if isinstance(event := await self.events.get(), ApiError):
            raise ApiError(event.message, event.param, event.status, event.code)  # several jobs may share the original
        return event

    async def outputs(self, num_choices: int) -> AsyncIterator[Output]:
        while num_choices:
            output: Output = await self.next()
            num_choices -= output.finish_reason is not None
            yield output

    def close(self, reason: ApiError = _CLIENT_LEFT) -> None:
        """Frees what the engine holds for it. Whoever still waits for its events gets the reason."""
        if self._on_close:
            self._on_close()
            self._on_close = None
            self.events.put_nowait(reason)


class EngineLink:
    def __init__(self, max_waiting: int) -> None:
        self.metrics = Metrics()
        self.ready: Ready | None = None
        self.refusal: ApiError | None = ApiError("the model is still loading", status=503)
        self._max_waiting = max_waiting
        self._jobs: dict[int, Job] = {}
        self._num_open = 0  # choices
        self._ids = itertools.count()
        self._writer: asyncio.StreamWriter | None = None

    async def run(self, config: EngineConfig, on_ready: Callable[[], None]) -> None:
        """Until it is cancelled, or raises because the engine could not load or has died."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = sys.executable, "-P", "-m", "foredraft.server.worker", str(theirs.fileno())
            process = await asyncio.create_subprocess_exec(
                *command, pass_fds=[theirs.fileno()], stdin=asyncio.subprocess.DEVNULL, start_new_session=True
            )
        reader, self._writer = await asyncio.open_connection(sock=ours)
        try:
            self._send(config)
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                    self._take(pickle.loads(await reader.readexactly(size)), on_ready)
            self.shut(ApiError("the engine's process has died", status=503))
            raise EngineDiedError(f"the engine's process ended with status {await process.wait()}")
        finally:
            self._writer.close()
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    def require_ready(self) -> Ready:
        if self.refusal or not self.ready:
            raise ApiError(self.refusal.message if self.refusal else "the model is not loaded", status=503)
        return self.ready

    def open(self, task: Task) -> Job:
        """Each choice takes a place of its own, or one request could put thousands ahead of everyone else."""
        size, places = (
            task.num_choices if isinstance(task, Generate) else 1,
            self.require_ready().max_num_seqs + self._max_waiting,
        )
        if size > places:
            raise ApiError(f"it comes to {size} choices, and the queue holds {places} (--max-waiting-requests)", "n")
        if self._num_open + size > places:
            raise ApiError(
                f"the queue of {self._max_waiting} is full (--max-waiting-requests); try again later", status=429
            )
        self._num_open += size
        id = next(self._ids)

        def forget() -> None:
            del self._jobs[id]
            self._num_open -= size
            self._send((id, None))

        self._send((id, task))
        job = self._jobs[id] = Job(forget)
        return job

    def shut(self, reason: ApiError) -> None:
        """Fail the open jobs, and take no more."""
        self.refusal = reason
        for job in list(self._jobs.values()):
            job.close(reason)

    def _take(self, message: Any, on_ready: Callable[[], None]) -> None:
        match message:
            case ForedraftError():
                raise message
            case logging.LogRecord():
                logging.getLogger(message.name).handle(message)
            case Ready():
                self.ready, self.refusal = message, None
                on_ready()
            case (events, load):
                self.metrics.record_load(load)
                for id, event in events:
                    if id in self._jobs:
                        self._jobs[id].events.put_nowait(event)

    def _send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(framed(message))
