"""The tools of a task, built alike for every door, so that one conversation gives one prompt."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from foredraft.chat.tools import Function, Toolbox
from foredraft.tasks.errors import FieldError

TOOL_MODES = ("none", "auto", "required")


def declared_function(
    name: str, description: str | None, parameters: Mapping[str, Any] | None, strict: bool | None = None
) -> dict[str, Any]:
    """Many templates print it whole. Some APIs' clients spell out that it is not strict, and others cannot."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {key: value for key, value in fields.items() if value is not None}


def toolbox_of(
    functions: Sequence[Function], mode: str = "auto", allowed: Collection[str] | None = None, *, parallel: bool = True
) -> Toolbox | None:
    names = {each["name"] for each in functions}
    if len(names) < len(functions):
        raise FieldError("two functions have the same name", "tools")
    callable_names = names if allowed is None else set(allowed)
    if callable_names - names or (mode == "required" and not callable_names):
        raise FieldError("it asks for a function that is not among the tools", "tool_choice")
    if mode == "none" or not callable_names:
        return None
    return Toolbox(functions=functions, required=mode == "required", allowed=allowed, parallel=parallel)


def chosen_toolbox(tools: object, choice: object, parallel: object) -> Toolbox | None:
    """From a program's values, in OpenAI's shapes. A function may be bare, and a choice may be a bare name."""
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise FieldError(f"it must be a list, not {type(tools).__name__}", "tools")
    if not isinstance(parallel, bool):
        raise FieldError("it must be True or False", "parallel_tool_calls")
    functions = [_function_of(tool) for tool in tools]
    match choice:
        case str(mode) if mode in TOOL_MODES:
            return toolbox_of(functions, mode, parallel=parallel)
        case str(name) | {"function": {"name": str(name)}}:
            return toolbox_of(functions, "required", {name}, parallel=False)
    raise FieldError("it must be auto, none, required or a function's name", "tool_choice")


def _function_of(tool: object) -> Function:
    match tool:
        case {"function": {"name": str(name), **others}} | {"name": str(name), **others}:
            if unknown := [key for key in others if key not in ("type", "description", "parameters", "strict")]:
                raise FieldError(f'{name} has "{unknown[0]}"; a function has a description and parameters', "tools")
            description, parameters = others.get("description"), others.get("parameters")
            if isinstance(description, str | None) and isinstance(parameters, Mapping | None):
                return declared_function(name, description, parameters, bool(others.get("strict")))
    raise FieldError('each must be {"type": "function", "function": {"name": ..., "parameters": {...}}}', "tools")
