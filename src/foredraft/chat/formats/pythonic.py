"""Calls in Python's syntax, as LFM2 and OLMo 3 write them. Values are Python's or JSON.

<|tool_call_start|>[weather(city='Oslo', days=3), clock()]<|tool_call_end|>
<function_calls>weather(city="Oslo", days=3)
clock()</function_calls>
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from foredraft.chat.formats.base import MarkedCalls
from foredraft.chat.fragments import FragmentReader, JsonReader
from foredraft.chat.grammar import Grammar, literal
from foredraft.chat.parameters import Parameters, Schema, lengths
from foredraft.chat.parsing import PYTHON_CONSTANTS, Attempt, Call, Functions
from foredraft.chat.tools import Function, Message, Toolbox, as_json, surrounded
from foredraft.core.errors import OptionError

_LFM_OPEN, _LFM_CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
_LFM_LISTING = "List of tools: "  # its first templates have no other sign
_OLMO_OPEN, _OLMO_CLOSE = "<function_calls>", "</function_calls>"
_OLMO_LISTING = "<functions>"
_NAME = r"""[^\s=(),:\[\]{}'"\\]+"""
# Python's own parser would refuse names such as get-weather and from.
_PIECE = re.compile(
    r"""'(?P<single>(?:[^'\\]|\\.)*)'?|"(?P<double>(?:[^"\\]|\\.)*)"?"""
    rf"|(?P<word>{_NAME})\s*(?P<sign>[=(])?|(?P<end>\)\s*,?)",
    re.DOTALL,
)
_HEAD = re.compile(rf"\s*(?:\[\s*)?({_NAME})\s*\(")
_ESCAPE = re.compile(r'\\x[0-9a-fA-F]{2}|\\.|"', re.DOTALL)
_CHARACTER = r"""([^'\\]|\\['"\\nrt])"""  # between single quotes
_NEEDS_NO_ESCAPE = r"/[^'\\]*/"


class _Reader(JsonReader):
    signs: ClassVar[Mapping[str, str]] = {**JsonReader.signs, "=": ":", ")": "}"}
    quotes = ("'", '"')
    constants = PYTHON_CONSTANTS
    has_bare_keys = True
    has_raw_lines = True

    def unescaped(self, escape: str) -> str:
        return str(json.loads(f'"{_ESCAPE.sub(_escape_in_json, escape)}"', strict=False))


class _Attempt(Attempt):
    def __init__(self) -> None:
        super().__init__()
        self._quote = ""
        self._escaped = False

    def takes(self, word: str) -> bool:
        if not self._quote and word in (self.opening, self.closing, "\\"):
            return False
        for character in word:
            if character in "'\"" and self._quote in ("", character) and not self._escaped:
                self._quote = "" if self._quote else character
            self._escaped = character == "\\" and not self._escaped
        return True

    def readers(self, functions: Functions) -> list[FragmentReader]:
        return [_Reader(_HEAD, functions)]

    def calls(self, body: str, functions: Functions) -> list[Call]:
        listed = body[1:-1] if body.startswith("[") and body.endswith("]") else body
        calls = json.loads(f"[{_PIECE.sub(_in_json, listed).rstrip().removesuffix(',')}]", strict=False)
        if not all(isinstance(call, dict) for call in calls):
            raise ValueError("it holds something other than calls")
        return [Call.of(call.get("name"), call.get("arguments")) for call in calls]


class _LfmAttempt(_Attempt):
    opening = _LFM_OPEN
    closing = _LFM_CLOSE


class _OlmoAttempt(_Attempt):
    opening = _OLMO_OPEN
    closing = _OLMO_CLOSE


def _in_json(piece: re.Match[str]) -> str:
    if piece["end"]:
        return "}},"
    if piece["sign"] == "(":
        return f'{{"name": "{piece["word"]}", "arguments": {{'
    if piece["sign"] == "=":
        return f'"{piece["word"]}":'
    if piece["word"]:
        return PYTHON_CONSTANTS.get(piece["word"], piece[0])
    return '"' + _ESCAPE.sub(_escape_in_json, piece["single"] or piece["double"] or "") + '"'


def _escape_in_json(escape: re.Match[str]) -> str:
    text = escape[0]
    if len(text) > len(r"\x"):
        return rf"\u00{text[2:]}"
    if text == r"\'":
        return "'"
    return text if text != '"' and text[1] in '"\\/bfnrtu' else f"\\{text}"  # Python keeps an unknown one as it is


@dataclass(frozen=True, kw_only=True)
class Lfm2(MarkedCalls):
    reads_calls: bool = True  # otherwise the template wants them written out in the content

    syntax = _LfmAttempt
    call_markers = (_LFM_OPEN, _LFM_CLOSE)

    @classmethod
    def recognised(cls, template: str) -> Self | None:
        if _LFM_OPEN in template or (_LFM_LISTING in template and "tool_calls" not in template):
            return cls(reads_calls="tool_calls" in template)
        return None

    def call_rule(self, grammar: Grammar, toolbox: Toolbox) -> str:
        return f'"[" {_calls_rule(grammar, toolbox, _comma(grammar))} "]" {grammar.marker(_LFM_CLOSE)}'

    def history(self, turns: Sequence[Message]) -> Sequence[Message]:
        return [turn if self.reads_calls or "tool_calls" not in turn else _written_out(turn) for turn in turns]


class Olmo3(MarkedCalls):
    syntax = _OlmoAttempt
    call_markers = (_OLMO_OPEN, _OLMO_CLOSE)

    @classmethod
    def recognised(cls, template: str) -> Self | None:
        return cls() if all(sign in template for sign in (_OLMO_OPEN, _OLMO_LISTING, "tool_calls")) else None

    def call_rule(self, grammar: Grammar, toolbox: Toolbox) -> str:
        return f"EDGE? {_calls_rule(grammar, toolbox, 'EDGE')} EDGE? {grammar.marker(_OLMO_CLOSE)}"


def _written_out(turn: Message) -> Message:
    calls = []
    for call in turn["tool_calls"]:
        arguments = ", ".join(f"{key}={as_json(value)}" for key, value in call["function"]["arguments"].items())
        calls.append(f"{call['function']['name']}({arguments})")
    others = {key: value for key, value in turn.items() if key != "tool_calls"}
    return surrounded(others, "", f"{_LFM_OPEN}[{', '.join(calls)}]{_LFM_CLOSE}")


def _comma(grammar: Grammar) -> str:
    return grammar.terminal('"," GAP?')


def _calls_rule(grammar: Grammar, toolbox: Toolbox, separator: str) -> str:
    call = grammar.rule(*(_function_rule(grammar, function) for function in toolbox.callable_functions))
    return f"{call} ({separator} {call})*" if toolbox.parallel else call


def _function_rule(grammar: Grammar, function: Function) -> str:
    parameters = Parameters(function)
    objects = [_arguments_rule(grammar, parameters, choice) for choice in parameters.objects()]
    return f"{literal(function['name'] + '(')} {grammar.rule(*objects)}"


def _arguments_rule(grammar: Grammar, parameters: Parameters, choice: Schema) -> str:
    members, others = parameters.members(choice)
    row = []
    for key, schema, required in members:
        value = _value_rule(grammar, parameters, schema)
        if value and re.fullmatch(_NAME, key):
            row.append((f"{literal(key + '=')} {value}", required))
        elif required:
            raise OptionError(f"{key!r} cannot be written as a keyword argument")
    other = None
    if value := _value_rule(grammar, parameters, others):
        key = " & ".join([f"/{_NAME}/", *(f"~{literal(member.key)}" for member in members)])
        head = grammar.terminal(f'({key}) "="')
        other = f"{head} {value}"
    return grammar.members(row, other, _comma(grammar), '")"')


def _value_rule(grammar: Grammar, parameters: Parameters, schema: object) -> str | None:
    """Any value in JSON, and a scalar in Python too. None if no value fits."""
    rules = []
    words: list[str] = []
    for choice in parameters.choices(schema):
        kind = choice.get("type")
        rules.append(grammar.json(parameters.whole(choice), lenient=not parameters.strict))
        if "const" in choice:
            if isinstance(choice["const"], str | bool | None) and str(choice["const"]).isprintable():
                words.append(literal(repr(choice["const"])))
            continue
        if kind in (None, "boolean"):
            words += ['"True"', '"False"']
        if kind in (None, "null"):
            words.append('"None"')
        if kind in (None, "string") and parameters.knows_format(choice) and not _is_held_document(choice):
            words.append(_single_quoted(parameters, choice))
    if words:
        rules.append(grammar.terminal(*words))
    return grammar.rule(*rules) if rules else None


def _is_held_document(choice: Schema) -> bool:
    """Once in single quotes, a model would have to leave out each of its apostrophes and backslashes."""
    return "pattern" in choice and "contentMediaType" in choice


def _single_quoted(parameters: Parameters, choice: Schema) -> str:
    """A pattern is of the string and not of its escapes, so one that needs any must be written in JSON."""
    if "pattern" in choice or "format" in choice:
        return f'''"'" ({parameters.string(choice)} & {_NEEDS_NO_ESCAPE}) "'"'''
    return f"/'{_CHARACTER}{lengths(choice)}'/"
