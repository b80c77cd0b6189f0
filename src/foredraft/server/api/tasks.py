"""The parts of a task that every API builds alike, so that one conversation gives one prompt."""

from collections.abc import Collection, Sequence
from typing import Any

from foredraft.chat.tools import Function, Toolbox
from foredraft.core.config import flag
from foredraft.core.request import SamplingParams
from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig
from foredraft.tasks.errors import FieldError
from foredraft.tasks.toolboxes import toolbox_of

ANY_OBJECT = {"type": "object"}


def check_limit(param: str, value: int, config: ServerConfig, option: str) -> None:
    if value > (limit := getattr(config, option)):
        raise ApiError(f"{value} is over the limit of {limit} ({flag(option)})", param)


def sampling_params(config: ServerConfig, stops: Sequence[str] = (), **fields: Any) -> SamplingParams:
    """A field that is `None` is left to the server's flags, and then to the model."""
    check_limit("stop", len(stops), config, "max_stops")
    check_limit("stop", max(map(len, stops), default=0), config, "max_stop_length")
    if not all(stops):
        raise ApiError("a stop string cannot be empty", "stop")
    given = {name: value for name, value in fields.items() if value is not None}
    if given.get("top_p") == 0:
        given |= {"top_p": 1, "top_k": 1}
    return SamplingParams(**{"max_tokens": None, **config.sampling, **given}, stop=stops)


def toolbox(
    functions: Sequence[Function], mode: str = "auto", allowed: Collection[str] | None = None, *, parallel: bool = True
) -> Toolbox | None:
    try:
        return toolbox_of(functions, mode, allowed, parallel=parallel)
    except FieldError as error:
        raise ApiError.of(error) from None
