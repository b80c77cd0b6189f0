"""Receiving bodies, within limits on each one's size and time and on the memory of all together."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft.server.api.answers import error_response
from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig

_SMALL_BYTES = 1 << 16  # such a body is taken however full the server is; the number of connections bounds them
_SLOWEST_BYTES_PER_SECOND = 1024


class Upload:
    """One request's body. Its memory counts until the response ends, since what was made of it lives that long."""

    def __init__(self, uploads: "Uploads") -> None:
        self.content = bytearray()
        self.num_held_bytes = 0
        self.is_arriving = False
        self._uploads = uploads
        self._timeout = asyncio.timeout(None)
        self._interruption: ApiError | None = None

    async def receive(self, request: Request, config: ServerConfig) -> None:
        """Each byte earns the client time, but it can never have more in hand than the timeout."""
        now, seconds = asyncio.get_running_loop().time, config.client_timeout_seconds
        _check_size(_declared_size(request.headers), config)
        deadline, self.is_arriving = now() + seconds, True
        try:
            async with self._timeout:
                self._timeout.reschedule(deadline)
                async for chunk in request.stream():
                    if self._interruption:
                        raise self._interruption
                    _check_size(len(self.content) + len(chunk), config)
                    self.hold(len(chunk))
                    self.content += chunk
                    deadline = min(deadline + len(chunk) / _SLOWEST_BYTES_PER_SECOND, now() + seconds)
                    self._timeout.reschedule(deadline)
        except TimeoutError:
            stalled = ApiError(f"the body stalled for {seconds} seconds (--client-timeout-seconds)", status=408)
            raise self._interruption or stalled from None
        except ClientDisconnect:
            raise ApiError("the body was cut off") from None
        finally:
            self.is_arriving = False

    def hold(self, num_bytes: int) -> None:
        self._uploads.make_room(self, num_bytes)
        self.num_held_bytes += num_bytes
        self._uploads.num_held_bytes += num_bytes

    def release(self) -> None:
        self._uploads.num_held_bytes -= self.num_held_bytes
        self.num_held_bytes = 0
        self.content = bytearray()

    def interrupt(self, reason: ApiError) -> None:
        self._interruption, self.is_arriving = reason, False
        self.release()
        if not self._timeout.expired():
            self._timeout.reschedule(0)


class Uploads:
    def __init__(self, config: ServerConfig) -> None:
        self.num_held_bytes = 0
        self._most_bytes = config.total_body_bytes
        self._open: set[Upload] = set()

    @contextmanager
    def open(self) -> Iterator[Upload]:
        upload = Upload(self)
        self._open.add(upload)
        try:
            yield upload
        finally:
            self._open.remove(upload)
            upload.release()

    def make_room(self, upload: Upload, num_bytes: int) -> None:
        """The largest unfinished body gives way, so bodies that stall cannot shut out a smaller one."""
        size = upload.num_held_bytes + num_bytes
        while size > _SMALL_BYTES and self.num_held_bytes + num_bytes > self._most_bytes:
            if self.num_held_bytes == upload.num_held_bytes:  # alone, it has only the limits of one body to meet
                return
            full = ApiError(f"open requests fill {self._most_bytes} bytes (--max-total-body-bytes)", status=429)
            others = (each for each in self._open if each.is_arriving and each is not upload)
            largest = max(others, key=lambda each: each.num_held_bytes, default=None)
            if largest is None or largest.num_held_bytes < size:
                raise full
            largest.interrupt(full)

    def shut(self, reason: ApiError) -> None:
        for upload in self._open:
            if upload.is_arriving:
                upload.interrupt(reason)


class BodyReceiver:
    """Puts a POST's `Upload` in the request's scope, once all of it is there."""

    def __init__(self, app: ASGIApp, uploads: Uploads, config: ServerConfig) -> None:
        self._app = app
        self._uploads = uploads
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        with self._uploads.open() as upload:
            app, scope["upload"] = self._app, upload
            try:
                await upload.receive(Request(scope, receive), self._config)
            except ApiError as error:
                app = error_response(error, scope)
            await app(scope, receive, send)


def _declared_size(headers: Headers) -> int:
    return int(headers.get("content-length", 0))


def _check_size(num_bytes: int, config: ServerConfig) -> None:
    if num_bytes > config.max_body_bytes:
        raise ApiError(f"the body is larger than {config.max_body_bytes} bytes (--max-body-bytes)", status=413)
