"""Mistral. Older models write one list of calls, and newer ones a marker for each, some with an id.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]
[THINK]...[/THINK][TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
"""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from foredraft.chat.formats.base import MarkedCalls
from foredraft.chat.formats.think_tags import THINK_TAGS
from foredraft.chat.fragments import FragmentReader, JsonReader
from foredraft.chat.grammar import Grammar, literal
from foredraft.chat.json_calls import OBJECT_HEAD, JsonScanner, call_in_object, names_by_arguments, object_rule
from foredraft.chat.parsing import Attempt, Call, Functions
from foredraft.chat.thinking import Thought
from foredraft.chat.tools import Message, Toolbox, surrounded

_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_THINK_OPEN, _THINK_CLOSE = "[THINK]", "[/THINK]"
_THINK = Thought(opening=_THINK_OPEN, closing=_THINK_CLOSE, markers=(_THINK_OPEN, _THINK_CLOSE))
_ID_LENGTH = 9
_ID = f"[a-zA-Z0-9]{{{_ID_LENGTH}}}"
_NAMING = rf"([^\s\[{{]+)(?:{re.escape(_CALL_ID)}\w*)?(?:{re.escape(_ARGS)})?\s*"
_NAMED_CALL = re.compile(rf"{_NAMING}(\{{.*)", re.DOTALL)
_NAMED_HEAD = re.compile(rf"\s*{_NAMING}\{{")


class _Attempt(Attempt):
    """No marker closes a call: it ends with its JSON."""

    opening = _CALLS
    inner_markers = (_CALL_ID, _ARGS)

    def __init__(self) -> None:
        super().__init__()
        self._json = JsonScanner()

    def takes(self, word: str) -> bool:
        return not self._json.closed and (self._json.quoted or word != _CALLS) and self._json.takes(word)

    def may_end_before(self, word: str) -> bool:
        return self._json.closed

    def readers(self, functions: Functions) -> list[FragmentReader]:
        return [JsonReader(OBJECT_HEAD, functions), JsonReader(_NAMED_HEAD, functions)]

    def calls(self, body: str, functions: Functions) -> list[Call]:
        if named := _NAMED_CALL.match(body):
            return [Call.of(named[1], json.loads(named[2]))]
        value = json.loads(body)
        return [call_in_object(each) for each in (value if isinstance(value, list) else [value])]


@dataclass(frozen=True, kw_only=True)
class Mistral(MarkedCalls):
    as_list: bool = False
    reads_reasoning: bool = False  # whether the template takes it from a message's own field

    syntax = _Attempt
    call_markers = (_CALLS, _CALL_ID, _ARGS)

    @classmethod
    def recognised(cls, template: str) -> Self | None:
        if _CALLS not in template:
            return None
        return cls(
            thought=_THINK if _THINK_OPEN in template else THINK_TAGS,
            as_list=_ARGS not in template,
            reads_reasoning="reasoning_content" in template,
        )

    @property
    def call_ending(self) -> str:
        return "]" if self.as_list else "}"

    def call_rule(self, grammar: Grammar, toolbox: Toolbox) -> str:
        if self.as_list:
            return _list_rule(grammar, toolbox)
        call_id = f"({grammar.marker(_CALL_ID)} /{_ID}/)?"
        calls = [
            f"{grammar.terminal(*map(literal, names))} {call_id} {grammar.marker(_ARGS)} EDGE? {arguments}"
            for arguments, names in names_by_arguments(grammar, toolbox.callable_functions).items()
        ]
        return grammar.rule(*calls)

    def history(self, turns: Sequence[Message]) -> Sequence[Message]:
        return [_with_short_ids(self._with_thought(turn)) for turn in turns]

    def _with_thought(self, turn: Message) -> Message:
        reasoning = turn.get("reasoning_content")
        if self.thought != _THINK or self.reads_reasoning or turn["role"] != "assistant" or not reasoning:
            return turn
        return surrounded(turn, f"{_THINK_OPEN}{reasoning}{_THINK_CLOSE}", "")


def _list_rule(grammar: Grammar, toolbox: Toolbox) -> str:
    call_id = rf'(GAP? "," GAP? "\"id\"" GAP? ":" GAP? /"{_ID}"/)?'
    call = object_rule(grammar, toolbox.callable_functions, "arguments", call_id)
    start, comma, end = map(grammar.terminal, ('EDGE? "[" GAP?', 'GAP? "," GAP?', 'GAP? "]"'))
    return f"{start} {call} ({comma} {call})* {end}" if toolbox.parallel else f"{start} {call} {end}"


def _with_short_ids(turn: Message) -> Message:
    if turn["role"] == "tool":
        return turn | {"tool_call_id": _short(turn.get("tool_call_id"))}
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": _short(call["id"])} for call in turn["tool_calls"]]}
    return turn


def _short(call_id: object) -> str:
    """Its templates refuse any id but nine letters and digits. A digest is the same in every request."""
    if isinstance(call_id, str) and re.fullmatch(_ID, call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:_ID_LENGTH]
