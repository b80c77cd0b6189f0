"""The tools on offer, and the calls in a conversation, in whatever format."""

import json
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from foredraft.core.errors import PromptError

Message = dict[str, Any]
Function = Mapping[str, Any]  # as in OpenAI's `function`

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama's, LangChain's, a custom tool's
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class Toolbox:
    functions: Sequence[Function]
    required: bool = False
    allowed: Collection[str] | None = None  # the names that may be called, if not all
    parallel: bool = True
    grammars: Mapping[str, str] = field(default_factory=dict)  # by a function's name, the Lark for its one argument

    @property
    def constrained(self) -> bool:
        """Whether a grammar must hold the reply to what was asked."""
        limited = self.required or self.allowed is not None or not self.parallel
        return limited or bool(self.grammars) or any(function.get("strict") for function in self.functions)

    @property
    def callable_functions(self) -> list[Function]:
        return [function for function in self.functions if self.allowed is None or function["name"] in self.allowed]


def parameters_of(function: Function) -> dict[str, Any]:
    return {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}


def with_parsed_calls(message: Mapping[str, Any]) -> Message:
    """A turn from the API or its logs, as chat templates expect it."""
    turn = {key: value for key, value in message.items() if key != "tool_calls"}
    if turn["role"].strip().lower() == "developer":
        turn["role"] = "system"
    if calls := _unquoted(message.get("tool_calls")):
        turn["tool_calls"] = [_parsed_call(call) for call in (calls if isinstance(calls, list | tuple) else [calls])]
    return turn


def _parsed_call(call: object) -> Message:
    """Some data sets leave out the wrapper around the function."""
    function = _field(call, "function") or _field(call, "custom") or call
    if not isinstance(name := _field(function, "name"), str):
        raise PromptError('each of "tool_calls" must be {"function": {"name": ..., "arguments": ...}}')
    given = next(filter(None, (_field(function, key) for key in _ARGUMENT_KEYS)), None)
    return {"id": _field(call, "id"), "type": "function", "function": {"name": name, "arguments": _arguments(given)}}


def _field(holder: object, key: str) -> object:
    """In Python, a call may be an object, as OpenAI's client gives it."""
    return holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key, None)


def _arguments(given: object) -> dict[str, Any]:
    """Templates want an object, and another model may have written anything."""
    value = _unquoted(given)
    return value if isinstance(value, dict) else {"arguments": given} if value else {}


def _unquoted(value: object) -> object:
    """What a string of JSON holds. Anything else stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, TypeError):  # the latter is for half of a surrogate pair
            return from_json(value)
    return value


def with_quoted_arguments(message: Message) -> Message:
    """For a template that wants each call's arguments as a string of JSON."""
    calls = [
        call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def surrounded(message: Message, before: str, after: str) -> Message:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": before + content + (after if content or before else after.lstrip())}
    first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return message | {"content": [*first, *content, *last]}


def one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call is then followed by its own result; a stray result takes the first."""
    turns: list[Message] = []
    for run in _runs_with_results(messages):
        message, *results = run
        if not (calls := message.get("tool_calls")):
            turns += run
            continue
        first = len(turns)
        unanswered = OrderedDict[int, Message](
            enumerate({"role": message["role"], "content": "", "tool_calls": [call]} for call in calls)
        )
        places_by_id = defaultdict[str, list[int]](list)  # the last first; a file's id may be of any type
        for place in reversed(unanswered):
            places_by_id[repr(calls[place]["id"])].append(place)
        for result in results:
            places = places_by_id[repr(result.get("tool_call_id"))]
            while places and places[-1] not in unanswered:
                places.pop()
            if unanswered:
                turns.append(unanswered.pop(places[-1] if places else next(iter(unanswered))))
            turns.append(result)
        turns += unanswered.values()
        turns[first] = message | {"tool_calls": turns[first]["tool_calls"]}  # its text and reasoning, once
    return turns


def _runs_with_results(messages: Sequence[Message]) -> list[list[Message]]:
    runs: list[list[Message]] = []
    for message in messages:
        if runs and message["role"] == "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    return runs
