import json
import os
import re
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import typer
from typer import Option

from foredraft.cli import terminal
from foredraft.cli.idle import IdleOptions
from foredraft.cli.options import ModelArgument, ModelDefaultOptions
from foredraft.cli.server_log import LogLevel, showing_requests
from foredraft.core.errors import OptionError
from foredraft.server.settings import ServerConfig

_DEFAULT = ServerConfig()


@dataclass
class ServerOptions:
    host: Annotated[str, Option(help="0.0.0.0 opens the server to other machines.")] = _DEFAULT.host
    port: Annotated[int, Option(help="0 takes any free one.")] = _DEFAULT.port
    api_key: Annotated[
        list[str] | None,
        Option(help="Asked of every client. Repeatable; keys share no cache. [default: $FOREDRAFT_API_KEY]"),
    ] = None
    allowed_origins: Annotated[
        list[str] | None, Option(help="A site whose pages may call the server, such as https://a.example. Repeatable.")
    ] = None
    served_model_name: Annotated[
        str | None, Option(help="The model's name for clients. [default: MODEL, or a GGUF file's bare name]")
    ] = None
    allowed_media_domains: Annotated[
        list[str] | None, Option(help="A HOST or HOST:PORT from which image URLs are fetched. Repeatable.")
    ] = None
    replicas: Annotated[int, Option(help="Whole engines behind these routes, on Ray Serve.")] = _DEFAULT.replicas
    ray_address: Annotated[str | None, Option(help="A Ray cluster: auto or HOST:PORT. [default: a local Ray]")] = None
    drain_seconds: Annotated[int, Option(help="For open requests to finish after SIGTERM.")] = _DEFAULT.drain_seconds
    client_timeout_seconds: Annotated[int, Option(help="For a client that stops sending or reading.")] = (
        _DEFAULT.client_timeout_seconds
    )
    max_connections: Annotated[int, Option(help="Past it, idle ones are closed.")] = _DEFAULT.max_connections
    max_total_body_bytes: Annotated[
        int | None, Option(help="For all open requests together. [default: 16 of the largest]")
    ] = None
    max_body_bytes: Annotated[int, Option(help="The largest request.")] = _DEFAULT.max_body_bytes
    max_stored_bytes: Annotated[
        int, Option(help="For responses that a later request may go on from; 0 keeps none.")
    ] = _DEFAULT.max_stored_bytes
    max_json_depth: Annotated[int, Option(help="The deepest nesting in one.")] = _DEFAULT.max_json_depth
    max_json_objects: Annotated[int, Option(help="The most objects in one.")] = _DEFAULT.max_json_objects
    max_json_values: Annotated[int, Option(help="The most items of lists and objects.")] = _DEFAULT.max_json_values
    max_token_ids: Annotated[int, Option(help="The most token ids in one.")] = _DEFAULT.max_token_ids
    stop_with_stdin: Annotated[bool, Option(hidden=True)] = False
    max_waiting_requests: Annotated[int, Option(help="Beyond --max-num-seqs.")] = _DEFAULT.max_waiting_requests
    max_prompts: Annotated[int, Option(help="The most prompts in a request.")] = _DEFAULT.max_prompts
    max_n: Annotated[int, Option(help="The most choices for a prompt.")] = _DEFAULT.max_n
    max_stops: Annotated[int, Option(help="The most stop strings.")] = _DEFAULT.max_stops
    max_stop_length: Annotated[int, Option(help="The most characters in one.")] = _DEFAULT.max_stop_length
    max_logprobs: Annotated[int, Option(help="The most alternatives for a token.")] = _DEFAULT.max_logprobs

    def config(self, sampling: ModelDefaultOptions) -> ServerConfig:
        values: dict[str, Any] = asdict(self) | {
            "api_keys": [key.strip() for key in self.api_key or _keys_from_environment()],
            "allowed_origins": [origin for given in self.allowed_origins or () for origin in _origins(given)],
            "sampling": sampling.given(),
            "allowed_media_domains": self.allowed_media_domains or (),
        }
        del values["api_key"]
        return ServerConfig(**values)


def _keys_from_environment() -> list[str]:
    """One to a line. A variable that is set but empty counts as an empty key, so it never opens the server."""
    text = os.environ.get("FOREDRAFT_API_KEY")
    return [] if text is None else [line for line in text.splitlines() if line.strip()] or [""]


def _origins(given: str) -> list[str]:
    """From a JSON list, as vLLM takes them, or parted by commas, as Ollama does. Spelled as a browser would."""
    try:
        listed = json.loads(given) if given.lstrip().startswith("[") else given.split(",")
    except ValueError as error:
        raise OptionError(f"--allowed-origins is not a JSON list; put it in single quotes ({error})") from None
    origins = (re.sub(r"(?<!/)/$", "", str(origin).strip().lower()) for origin in listed)
    return [origin.removesuffix(":443" if origin.startswith("https:") else ":80") for origin in origins]


def serve(
    server: ServerOptions,
    options: IdleOptions,
    sampling: ModelDefaultOptions,
    name: ModelArgument = None,
    log_level: Annotated[
        LogLevel,
        Option(case_sensitive=False, help="info has a line for each request; warning only for those that fail."),
    ] = "info",
) -> None:
    """Serve OpenAI's API, and a chat page at /."""
    engine = options.with_model(name).config()
    config = server.config(sampling)

    terminal.show_status("Loading...")
    from foredraft.server import run
    from foredraft.server.embedded import ANNOUNCEMENT
    from foredraft.server.process.child import EngineDiedError

    try:
        with showing_requests(log_level):
            run.serve(engine, config, lambda url: terminal.note(ANNOUNCEMENT + url))
    except EngineDiedError as error:
        terminal.report_error(str(error))
        raise typer.Exit(1) from error
