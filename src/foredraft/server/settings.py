"""The server's own options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from foredraft.core.config import check_count
from foredraft.core.errors import OptionError
from foredraft.core.request import SamplingParams

_DEEPEST_JSON = 200  # beyond it, validating and pickling would meet Python's recursion limit
_BODIES_AT_ONCE = 16
_ORIGIN = re.compile(r"\*|null|[a-z*][a-z0-9+.*-]*://[a-z0-9.:*_\[\]-]*")


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()  # as browsers spell them, with * for any text
    served_model_name: str | None = None
    allowed_media_domains: Sequence[str] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # for requests that leave these fields out
    replicas: int = 1
    ray_address: str | None = None
    drain_seconds: int = 30
    stop_with_stdin: bool = False  # for a parent that must take the server with it, however it ends
    client_timeout_seconds: int = 60
    max_connections: int = 4096
    max_body_bytes: int = 32 << 20
    max_total_body_bytes: int | None = None
    max_stored_bytes: int = 256 << 20
    max_json_depth: int = 64
    max_json_objects: int = 20_000
    max_json_values: int = 100_000
    max_token_ids: int = 1 << 21
    max_waiting_requests: int = 1024
    max_prompts: int = 256
    max_n: int = 64
    max_stops: int = 64
    max_stop_length: int = 1024
    max_logprobs: int = 20

    def __post_init__(self) -> None:
        SamplingParams(**self.sampling)
        check_count("port", self.port, least=0, most=65535)
        check_count("max_json_depth", self.max_json_depth, most=_DEEPEST_JSON)
        for option in ("replicas", "max_body_bytes", "max_json_objects", "max_prompts", "max_n", "max_stop_length"):
            check_count(option, getattr(self, option))
        for option in ("client_timeout_seconds", "max_connections", "max_json_values", "max_token_ids"):
            check_count(option, getattr(self, option))
        check_count("max_total_body_bytes", self.total_body_bytes, least=self.max_body_bytes)
        for option in ("drain_seconds", "max_waiting_requests", "max_stops", "max_logprobs", "max_stored_bytes"):
            check_count(option, getattr(self, option), least=0)
        for option, value in (
            *(("--api-key", key) for key in self.api_keys),
            ("--host", self.host),
            ("--ray-address", self.ray_address),
            ("--served-model-name", self.served_model_name),
        ):
            if value is not None and not value.strip():
                raise OptionError(f"{option} is empty; give it a value, or leave it out")
        if self.ray_address and (self.ray_address == "local" or "://" in self.ray_address):
            raise OptionError(
                "--ray-address must be auto or the head's HOST:PORT, and `serve` must run on a node of it"
            )
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise OptionError(
                    f"--allowed-origins takes a scheme and a host, such as https://example.com, or *; not {origin!r}"
                )

    @property
    def total_body_bytes(self) -> int:
        if self.max_total_body_bytes is None:
            return _BODIES_AT_ONCE * self.max_body_bytes
        return self.max_total_body_bytes
