"""Sends a generation in an API's words, streamed or whole, and keeps the connection alive while the model is silent."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import ClassVar

from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from foredraft.server.api.answers import Json, dumps, json_response
from foredraft.server.api.generation import Generation
from foredraft.server.errors import ApiError
from foredraft.tasks.events import Progress

_SILENT_SECONDS = 10.0
# Node's fetch waits 300 for the headers. Until they are sent, a failure can still have its own status.
_HEADERS_SECONDS = 240.0
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Writer(ABC):
    """One response. The whole one is made by the same calls as the stream, so the two cannot differ."""

    media_type: ClassVar[str] = "text/event-stream"
    last_line: ClassVar[str] = ""

    def begin(self) -> list[Json]:
        return []

    @abstractmethod
    def add(self, progress: Progress) -> list[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> list[Json]: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """Something that adds nothing to the response, and that the API's clients take for a sign of life."""

    @abstractmethod
    def whole(self) -> Json: ...

    def framed(self, messages: list[Json]) -> str:
        return "".join(f"event: {message['type']}\ndata: {dumps(message)}\n\n" for message in messages)


async def deliver(generation: Generation, writer: Writer, *, stream: bool) -> Response:
    if stream:
        return StreamingResponse(_stream(generation, writer), headers=_HEADERS, media_type=writer.media_type)
    if await _ends_within(_HEADERS_SECONDS, generation, writer):
        return json_response(writer.whole())
    return _LateResponse(_padded(generation, writer), headers=_HEADERS, media_type="application/json")


async def _stream(generation: Generation, writer: Writer) -> AsyncIterator[str]:
    try:
        if text := writer.framed(writer.begin()):
            yield text
        while not generation.is_over:
            yield await _next_text(generation, writer)
    except ApiError as error:
        yield writer.framed(writer.fail(error))
    if writer.last_line:
        yield writer.last_line


async def _next_text(generation: Generation, writer: Writer) -> str:
    """Steps may go by with nothing to send, as while a call is held back."""
    messages: list[Json] = []
    with suppress(TimeoutError):
        async with asyncio.timeout(_SILENT_SECONDS):
            while not (messages or generation.is_over):
                messages = writer.add(await generation.next())
    return writer.framed(messages) or writer.keep_alive()


async def _ends_within(seconds: float, generation: Generation, writer: Writer) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not generation.is_over:
                writer.add(await generation.next())
    return generation.is_over


async def _padded(generation: Generation, writer: Writer) -> AsyncIterator[str]:
    """JSON may begin with any amount of whitespace."""
    while not await _ends_within(_SILENT_SECONDS, generation, writer):
        yield " "
    yield dumps(writer.whole())


class _LateResponse(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """After a 200, clients would take an error's body for a reply. One that breaks off, they send again."""
        with suppress(ApiError):
            await super().stream_response(send)
