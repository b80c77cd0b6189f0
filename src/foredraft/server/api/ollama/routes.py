"""Ollama's routes, for a server that has one model and keeps it loaded."""

import hashlib

from fastapi import FastAPI, Request, Response

from foredraft.server.api.answers import Json, dumps, json_response
from foredraft.server.api.delivery import deliver
from foredraft.server.api.ollama import schema, translation
from foredraft.server.api.ollama.writer import LineWriter, line, timestamp
from foredraft.server.api.service import Service, renaming
from foredraft.tasks.task import Generate

_VERSION = "0.12.11"  # clients choose features by it, and this is the first with logprobs
_NEVER = "2200-01-01T00:00:00Z"


class OllamaRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def add_to(self, app: FastAPI) -> None:
        app.post("/api/chat")(self.chat)
        app.post("/api/generate")(self.generate)
        app.get("/api/tags")(self.tags)
        app.get("/api/ps")(self.running)
        app.post("/api/show")(self.show)
        app.get("/api/version")(self.version)

    async def chat(self, body: schema.ChatRequest, request: Request) -> Response:
        self._check_model(body.model)
        if not body.messages:
            return self._loaded(body)
        with renaming(translation.CHAT_PARAMS):
            return await self._reply(request, body, translation.chat_task(body, self._service.config))

    async def generate(self, body: schema.GenerateRequest, request: Request) -> Response:
        self._check_model(body.model)
        if not (body.prompt or body.images):
            return self._loaded(body)
        with renaming(translation.GENERATE_PARAMS):
            return await self._reply(request, body, translation.generate_task(body, self._service.config))

    async def tags(self) -> Response:
        return json_response({"models": [self._entry()]})

    async def running(self) -> Response:
        loaded = {"expires_at": _NEVER, "context_length": self._service.ready.max_model_len}
        return json_response({"models": [self._entry() | loaded]})

    async def show(self, body: schema.ShowRequest) -> Response:
        """Any model takes tools: if its template has no place for them, they go in the system message."""
        self._check_model(body.model or body.name)
        ready, entry = self._service.ready, self._entry()
        defaults = {**ready.sampling_defaults, **self._service.config.sampling, "num_ctx": ready.max_model_len}
        abilities = {"completion": True, "tools": True, "thinking": ready.thinks, "vision": ready.sees}
        lines = (f"{name.replace('repetition', 'repeat')} {value}" for name, value in defaults.items())
        return json_response(
            {
                "modified_at": entry["modified_at"],
                "details": entry["details"],
                "modelfile": "",
                "template": "",
                "parameters": "\n".join(lines),
                "model_info": {
                    "general.architecture": ready.family,
                    "general.basename": self._service.model,
                    f"{ready.family}.context_length": ready.max_model_len,
                },
                "capabilities": [name for name, is_able in abilities.items() if is_able],
            }
        )

    async def version(self) -> Response:
        return json_response({"version": _VERSION})

    async def _reply(self, request: Request, body: schema.Sampling, task: Generate) -> Response:
        generation = await self._service.generate(request, task, whole_calls=True)
        return await deliver(generation, LineWriter(body, generation, self._service.model), stream=body.stream)

    def _loaded(self, body: schema.Sampling) -> Response:
        """A request with no prompt asks only that the model be in memory."""
        answer = line(body, self._service.model) | {"done": True, "done_reason": "load"}
        return Response(f"{dumps(answer)}\n", media_type="application/json")

    def _check_model(self, name: str | None) -> None:
        if name != f"{self._service.model}:latest":
            self._service.check_model(name)

    def _entry(self) -> Json:
        name, ready = self._service.model, self._service.ready
        unknown = dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), "")
        return {
            "name": name,
            "model": name,
            "modified_at": timestamp(self._service.created),
            "size": ready.weight_bytes,
            "digest": hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest(),
            "details": unknown | {"family": ready.family, "families": [ready.family]},
        }
