"""The routes of messages."""

from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response

from foredraft.server.api.answers import Json, json_response
from foredraft.server.api.anthropic import schema, translation
from foredraft.server.api.anthropic.writer import MessageWriter
from foredraft.server.api.delivery import deliver
from foredraft.server.api.service import Service, renaming
from foredraft.tasks.task import Tokenize


class AnthropicRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/messages")(self.messages)
        app.post("/v1/messages/count_tokens")(self.count_tokens)

    async def messages(self, body: schema.MessageRequest, request: Request) -> Response:
        service = self._service
        self._check_model(body.model or "")
        with renaming(translation.PARAMS):
            generation = await service.generate(request, translation.task(body, service.config))
        return await deliver(generation, MessageWriter(body, generation.usage, service.model), stream=body.stream)

    async def count_tokens(self, body: schema.CountRequest, request: Request) -> Response:
        self._check_model(body.model or "")
        with renaming(translation.PARAMS):
            tokens = await self._service.ask(request, Tokenize(translation.chat(body), False))
        return json_response({"input_tokens": len(tokens)})

    def _check_model(self, name: str) -> None:
        """Claude Code gives its side tasks to Anthropic's models, whichever it was told to use."""
        if not name.startswith("claude-"):
            self._service.check_model(name)


def model_info(service: Service) -> Json:
    return {
        "id": service.model,
        "type": "model",
        "display_name": service.model,
        "created_at": datetime.fromtimestamp(service.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": service.ready.max_model_len,
    }
