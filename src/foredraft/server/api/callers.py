"""Who sent a request: one of the keys, or on a server without any, an address."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft.server.api.answers import error_response
from foredraft.server.errors import ApiError
from foredraft.tasks.task import Generate


@dataclass(frozen=True)
class Caller:
    name: str
    key_digest: bytes
    is_owner: bool  # whether it may see figures that count other callers' requests
    key_number: int | None = None  # its key's place among the server's, from 1

    def claim(self, task: Generate) -> Generate:
        """Digests have one length, so no salt can make one key pass for another."""
        return replace(task, cache_salt=_digest(self.key_digest + task.cache_salt), client=self.name)


class KeyCheck:
    """Puts the `Caller` in the request's scope, as its `user`."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], open_paths: Collection[str]) -> None:
        self._app = app
        self._open_paths = open_paths
        # Looked up by digest, so the time of a comparison tells nothing about a key.
        digests = dict.fromkeys(_digest(key.encode(errors="surrogateescape")) for key in api_keys)
        self._callers = {
            digest: Caller(f"key {number}", digest, is_owner=number == 1, key_number=number)
            for number, digest in enumerate(digests, 1)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, scope["user"] = self._app, self._identify(scope)
        if scope["user"] is None and scope["path"] not in self._open_paths:
            refusal = ApiError(
                "send the API key as Authorization: Bearer KEY, or as x-api-key", None, 401, "invalid_api_key"
            )
            app = error_response(refusal, scope)
        await app(scope, receive, send)

    def _identify(self, scope: Scope) -> Caller | None:
        if not self._callers:
            return Caller(scope["client"][0] if scope["client"] else "", _digest(b""), is_owner=True)
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        return next(filter(None, (self._callers.get(_digest(key.encode("latin-1").strip())) for key in keys)), None)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
