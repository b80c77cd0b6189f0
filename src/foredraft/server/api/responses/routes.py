"""The routes of responses."""

from collections import defaultdict
from functools import partial

from fastapi import FastAPI, Request, Response

from foredraft.server.api.answers import Json, json_response
from foredraft.server.api.census import Census
from foredraft.server.api.delivery import deliver
from foredraft.server.api.responses import schema, translation
from foredraft.server.api.responses.store import Store
from foredraft.server.api.responses.writer import ResponseWriter
from foredraft.server.api.service import Service, renaming
from foredraft.tasks.task import Tokenize


class ResponsesRoutes:
    def __init__(self, service: Service) -> None:
        """Each key has an equal part of the store, so that none can push out another's responses."""
        self._service = service
        share = service.config.max_stored_bytes // max(1, len(set(service.config.api_keys)))
        self._stores = defaultdict[bytes, Store](partial(Store, share))

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/responses")(self.create)
        app.post("/v1/responses/input_tokens")(self.input_tokens)
        app.get("/v1/responses/{id}")(self.retrieve)
        app.delete("/v1/responses/{id}")(self.delete)

    async def create(self, body: schema.ResponseRequest, request: Request) -> Response:
        service = self._service
        with renaming(translation.PARAMS):
            conversation = self._conversation(body, request)
            generation = await service.generate(request, translation.task(body, conversation, service.config))

        def keep(response: Json) -> None:
            if body.store:
                self._store(request).put(response, conversation.continued_by(response["output"]))

        writer = ResponseWriter(body, conversation.tools, generation.usage, service.model, keep)
        return await deliver(generation, writer, stream=body.stream)

    async def input_tokens(self, body: schema.CountRequest, request: Request) -> Response:
        with renaming(translation.PARAMS):
            tokens = await self._service.ask(request, Tokenize(self._conversation(body, request).chat(), False))
        return json_response({"object": "response.input_tokens", "input_tokens": len(tokens)})

    async def retrieve(self, id: str, request: Request) -> Response:
        return Response(self._store(request).get(id).response, media_type="application/json")

    async def delete(self, id: str, request: Request) -> Response:
        self._store(request).delete(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    def _store(self, request: Request) -> Store:
        return self._stores[request.user.key_digest]

    def _conversation(self, body: schema.CountRequest, request: Request) -> translation.Conversation:
        service = self._service
        service.check_model(body.model)
        census = Census(service.config, service.ready.max_model_len)
        recall = translation.Recall(self._store(request), service.config, census, request.scope["upload"].hold)
        return translation.Conversation(body, recall)
