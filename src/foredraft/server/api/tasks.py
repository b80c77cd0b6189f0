"""The parts of a task that every API builds alike, so that one conversation gives one prompt."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from foredraft.chat.tools import Function, Toolbox
from foredraft.core.config import flag
from foredraft.core.request import SamplingParams
from foredraft.server.errors import ApiError
from foredraft.server.settings import ServerConfig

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


def function(
    name: str, description: str | None, parameters: Mapping[str, Any] | None, strict: bool | None = None
) -> dict[str, Any]:
    """Many templates print it whole. Some APIs' clients spell out that it is not strict, and others cannot."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {key: value for key, value in fields.items() if value is not None}


def toolbox(
    functions: Sequence[Function], mode: str = "auto", allowed: Collection[str] | None = None, *, parallel: bool = True
) -> Toolbox | None:
    """`mode` is none, auto or required."""
    names = {each["name"] for each in functions}
    if len(names) < len(functions):
        raise ApiError("two functions have the same name", "tools")
    callable_names = names if allowed is None else set(allowed)
    if callable_names - names or (mode == "required" and not callable_names):
        raise ApiError("it asks for a function that is not among the tools", "tool_choice")
    if mode == "none" or not callable_names:
        return None
    return Toolbox(functions=functions, required=mode == "required", allowed=allowed, parallel=parallel)
