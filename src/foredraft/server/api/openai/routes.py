"""OpenAI's completions and models, and vLLM's routes for tokens."""

from fastapi import FastAPI, Request, Response

from foredraft.server.api.answers import Json, is_for_anthropic, json_response
from foredraft.server.api.anthropic.routes import model_info
from foredraft.server.api.delivery import deliver
from foredraft.server.api.openai import schema, translation
from foredraft.server.api.openai.writer import CompletionWriter
from foredraft.server.api.service import Service
from foredraft.tasks.task import Detokenize, Generate


class OpenAiRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/chat/completions")(self.chat_completions)
        app.post("/v1/completions")(self.completions)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)

    async def chat_completions(self, body: schema.ChatRequest, request: Request) -> Response:
        return await self._generate(request, body, translation.chat_task(body, self._service.config))

    async def completions(self, body: schema.CompletionRequest, request: Request) -> Response:
        return await self._generate(request, body, translation.completion_task(body, self._service.config))

    async def models(self, request: Request) -> Response:
        if is_for_anthropic(request.scope):
            name = self._service.model
            page = {"has_more": False, "first_id": name, "last_id": name}
            return json_response({"data": [model_info(self._service)]} | page)
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, name: str, request: Request) -> Response:
        self._service.check_model(name)
        return json_response(model_info(self._service) if is_for_anthropic(request.scope) else self._card())

    async def tokenize(self, body: schema.TokenizeRequest, request: Request) -> Response:
        task = translation.tokenize_task(body)
        self._service.check_model(body.model)
        tokens = await self._service.ask(request, task)
        context = self._service.ready.max_model_len
        return json_response({"count": len(tokens), "max_model_len": context, "tokens": tokens})

    async def detokenize(self, body: schema.DetokenizeRequest, request: Request) -> Response:
        self._service.check_model(body.model)
        return json_response({"prompt": await self._service.ask(request, Detokenize(body.tokens))})

    async def _generate(self, request: Request, body: schema.Sampling, task: Generate) -> Response:
        self._service.check_model(body.model)
        generation = await self._service.generate(request, task)
        return await deliver(generation, CompletionWriter(body, generation, self._service.model), stream=body.stream)

    def _card(self) -> Json:
        service, ready = self._service, self._service.ready
        return {
            "id": service.model,
            "object": "model",
            "created": service.created,
            "owned_by": "foredraft",
            "max_model_len": ready.max_model_len,
            "drafter": ready.drafter,
            "draft_tokens": ready.draft_tokens,
            "vision": ready.sees,
            "sampling_defaults": {**ready.sampling_defaults, **service.config.sampling},
        }
