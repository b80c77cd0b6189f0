"""Tools on their way in: how a model is told of them, in the format that it calls them in."""

import json
import re
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pydantic_core import from_json

from foredraft.errors import PromptError
from foredraft.markers import CALL_CLOSE, CALL_OPEN

Message = dict[str, Any]

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama's, LangChain's, a custom tool's


class ToolFormat(Enum):
    QWEN = auto()  # between markers, as JSON or, since Qwen3.5, as nested tags
    LLAMA = auto()  # the whole reply is JSON

    @classmethod
    def of(cls, template: str) -> "ToolFormat":
        return cls.LLAMA if knows_tools(template) and CALL_OPEN not in template else cls.QWEN


@dataclass(frozen=True, kw_only=True)
class Toolbox:
    functions: Sequence[Mapping[str, Any]]  # as in OpenAI's `function`
    required: bool = False
    chosen: str | None = None
    parallel: bool = True

    @property
    def constrained(self) -> bool:
        """Whether a grammar must hold the reply to what was asked."""
        return self.required or not self.parallel or any(function.get("strict") for function in self.functions)


def knows_tools(template: str) -> bool:
    return CALL_OPEN in template or re.search(r"ipython|python_tag", template) is not None


def for_template(messages: Sequence[Message], template: str, toolbox: Toolbox | None = None) -> Sequence[Message]:
    """The turns in a shape of which `template` loses nothing."""
    if ToolFormat.of(template) is ToolFormat.LLAMA:
        return one_call_per_turn(messages)
    return messages if knows_tools(template) else _in_plain_turns(messages, toolbox)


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


def _in_plain_turns(messages: Sequence[Message], toolbox: Toolbox | None) -> list[Message]:
    """For a template that would drop them: the tools, calls and results as text, in Qwen's format."""
    turns = []
    for message in messages:
        role, before, after = message["role"], "", ""
        if role == "tool":
            role, before, after = "user", "<tool_response>\n", "\n</tool_response>"
        for call in message.get("tool_calls", ()):
            after += f"\n{CALL_OPEN}\n{json.dumps(call['function'], ensure_ascii=False, default=str)}\n{CALL_CLOSE}"
        turns.append(_surrounded(message | {"role": role}, before, after))
    if toolbox:
        listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in toolbox.functions)
        notice = (
            f"These functions are at your disposal:\n{listing}\nTo use one, write:\n"
            f'{CALL_OPEN}\n{{"name": "its name", "arguments": {{...}}}}\n{CALL_CLOSE}'
        )
        system = turns.pop(0) if turns[0]["role"] == "system" else {"role": "system", "content": ""}
        turns.insert(0, _surrounded(system, "", f"\n\n{notice}"))
    return turns


def _surrounded(message: Message, before: str, after: str) -> Message:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": before + content + (after if content or before else after.lstrip())}
    first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return message | {"content": [*first, *content, *last]}


def one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Llama's templates take no more. Each call is then followed by its own result; a stray result takes the first."""
    turns: list[Message] = []
    unanswered = OrderedDict[int, Message]()  # by the call's place in its message
    places_by_id = defaultdict[str, list[int]](list)  # the last first; a file's id may be of any type
    for message in messages:
        if message["role"] == "tool" and unanswered:
            places = places_by_id[repr(message.get("tool_call_id"))]
            while places and places[-1] not in unanswered:
                places.pop()
            turns += [unanswered.pop(places[-1] if places else next(iter(unanswered))), message]
        else:
            turns += unanswered.values()
            calls = message.get("tool_calls", ())
            unanswered = OrderedDict(enumerate(message | {"tool_calls": [call]} for call in calls))
            places_by_id.clear()
            for place in reversed(unanswered):
                places_by_id[repr(calls[place]["id"])].append(place)
            turns += [] if unanswered else [message]
    return [*turns, *unanswered.values()]
