"""What every API's routes have of the server: its model, and a way to the engine."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from starlette.requests import Request

from foredraft.server.api.generation import Generation
from foredraft.server.api.media import inline_images
from foredraft.server.errors import ApiError
from foredraft.server.process.link import EngineLink, Job
from foredraft.server.process.traffic import Ready
from foredraft.server.settings import ServerConfig
from foredraft.tasks.task import Chat, Detokenize, Generate, Task, Tokenize


class Service:
    def __init__(self, link: EngineLink, config: ServerConfig, model: str) -> None:
        self.config = config
        self.model = model
        self.created = int(time.time())
        self._link = link
        self._watchers: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> Ready:
        return self._link.ready or self._link.require_ready()

    def check_model(self, name: str | None) -> None:
        if name not in (None, "", self.model):
            raise ApiError(f"this server has only {self.model}", "model", 404, "model_not_found")

    async def ask(self, request: Request, task: Tokenize | Detokenize) -> Any:
        return await (await self._open(request, task)).next()

    async def generate(self, request: Request, task: Generate, *, whole_calls: bool = False) -> Generation:
        """Returns once the engine has taken the task, so that a refusal still has its status."""
        self._check_token_lists(task)
        task = request.user.claim(task)
        started, job = time.monotonic(), await self._open(request, task)
        generation = Generation(task, job, await job.next(), self._link.metrics, started, whole_calls=whole_calls)
        request.state.generation = generation
        return generation

    async def _open(self, request: Request, task: Task) -> Job:
        prompt = task.prompts if isinstance(task, Generate) else task.prompt if isinstance(task, Tokenize) else None
        if isinstance(prompt, Chat):
            await inline_images(prompt, self.config, request.scope["upload"].hold)
        job = self._link.open(task)
        self._watchers.add(watcher := asyncio.create_task(_close_when_over(request, job)))
        watcher.add_done_callback(self._watchers.discard)
        return job

    def _check_token_lists(self, task: Generate) -> None:
        """The engine makes a copy of these for each choice."""
        most = self.config.max_token_ids
        for param in ("stop_token_ids", "logit_bias"):
            if (size := len(getattr(task.params, param) or ())) * task.num_choices > most:
                message = f"{size} ids for each of {task.num_choices} choices are more than {most} (--max-token-ids)"
                raise ApiError(message, param)


@contextmanager
def renaming(params: Mapping[str, str]) -> Iterator[None]:
    """Checks name a field as a chat completion does. `params` has another API's names for those."""
    try:
        yield
    except ApiError as error:
        raise replace(error, param=params.get(error.param or "", error.param)) from None


async def _close_when_over(request: Request, job: Job) -> None:
    """ASGI reports a disconnect when the client leaves, and also once the response is complete."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        job.close()
