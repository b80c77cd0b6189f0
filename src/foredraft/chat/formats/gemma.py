"""Gemma 4. Keys are bare and sorted, and a string lies between two tokens, with no escapes. Gemma 3 has no format.

<|channel>thought
...<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from foredraft.chat.formats.base import MarkedCalls
from foredraft.chat.fragments import FragmentReader, JsonReader
from foredraft.chat.grammar import Grammar, literal
from foredraft.chat.parameters import TYPES, Parameters, Schema
from foredraft.chat.parsing import Attempt, Call, Functions
from foredraft.chat.thinking import Thought
from foredraft.chat.tools import Function, Toolbox
from foredraft.core.errors import OptionError

_CHANNEL_OPEN, _CHANNEL_CLOSE = "<|channel>", "<channel|>"
_CALL_OPEN, _CALL_CLOSE = "<|tool_call>", "<tool_call|>"
_TURN_CLOSE = "<turn|>"
_QUOTE = '<|"|>'
_THOUGHT = Thought(opening=f"{_CHANNEL_OPEN}thought", closing=_CHANNEL_CLOSE, markers=(_CHANNEL_OPEN, _CHANNEL_CLOSE))
_CALL = re.compile(r"call:([^\s{]+)\s*(\{.*)", re.DOTALL)
_HEAD = re.compile(r"\s*call:([^\s{]+)\s*\{")
_BARE_KEY = r'[^\s:,{}\[\]<"]([^\n:,{}\[\]<"]*[^\s:,{}\[\]<"])?'
_SCALAR = re.compile(
    rf'{re.escape(_QUOTE)}(?P<string>.*?){re.escape(_QUOTE)}|"(?:[^"\\]|\\.)*"'
    r"|(?P<word>[^\s:,{}\[\]][^:,{}\[\]]*)(?P<colon>:)?",
    re.DOTALL,
)


class _Reader(JsonReader):
    markers = (_QUOTE,)
    quotes = (_QUOTE,)
    constants: ClassVar[Mapping[str, str]] = {"None": "null"}
    has_bare_keys = True
    has_escapes = False
    has_raw_lines = True

    def _read(self, letter: str) -> None:
        if letter == '"' and not self._quote:
            raise ValueError("a string in JSON's quotes would be taken for a bare word")
        super()._read(letter)


class _Attempt(Attempt):
    opening = _CALL_OPEN
    closing = _CALL_CLOSE
    inner_markers = (_QUOTE,)

    def __init__(self) -> None:
        super().__init__()
        self._quoted = False

    def takes(self, word: str) -> bool:
        self._quoted ^= word == _QUOTE
        return self._quoted or word not in (_CALL_OPEN, _CALL_CLOSE)

    def readers(self, functions: Functions) -> list[FragmentReader]:
        return [_Reader(_HEAD, functions)]

    def calls(self, body: str, functions: Functions) -> list[Call]:
        call = _CALL.match(body)
        if call is None:
            raise ValueError("it names no function")
        return [Call.of(call[1], json.loads(_SCALAR.sub(_in_json, call[2])))]


def _in_json(scalar: re.Match[str]) -> str:
    if scalar["string"] is not None:
        return json.dumps(scalar["string"])
    if scalar["colon"]:
        return f"{json.dumps(scalar['word'].rstrip())}:"
    return "null" if scalar[0].rstrip() == "None" else scalar[0]  # as its first templates write it


@dataclass(frozen=True, kw_only=True)
class Gemma(MarkedCalls):
    thought: Thought = _THOUGHT

    syntax = _Attempt
    call_markers = (_CALL_OPEN, _CALL_CLOSE, _QUOTE)
    end_markers = (_TURN_CLOSE, "<|tool_response>")  # after its calls, the model opens the first result itself
    drops_begun_thought = True
    escapes_strings = False

    @classmethod
    def recognised(cls, template: str) -> Self | None:
        return cls() if _CALL_OPEN in template else None

    def mended(self, prompt: str) -> str:
        """Some templates close the turn after the text that leads up to a call, and open no other."""
        return prompt.replace(f"{_TURN_CLOSE}\n{_CALL_OPEN}", _CALL_OPEN)

    def call_rule(self, grammar: Grammar, toolbox: Toolbox) -> str:
        calls = [_Values(grammar, function).call() for function in toolbox.callable_functions]
        return f"{grammar.rule(*calls)} {grammar.marker(_CALL_CLOSE)}"


class _Values:
    """The rules of one function's arguments."""

    def __init__(self, grammar: Grammar, function: Function) -> None:
        self._grammar = grammar
        self._name = function["name"]
        self._parameters = Parameters(function)
        self._quote = grammar.marker(_QUOTE)
        self._comma = grammar.terminal('"," " "?')
        self._rules: dict[str, str] = {}  # by the schema's text, which ends the descent into one that refers to itself
        self._unwritten: list[tuple[str, object]] = []

    def call(self) -> str:
        arguments = self._value(self._parameters.root)
        while self._unwritten:
            name, schema = self._unwritten.pop()
            choices = self._parameters.choices(schema)
            if not choices:
                raise OptionError("no value fits a part of the schema")
            if {} in choices:
                choices = [{"type": kind} for kind in TYPES if kind != "integer"]
            self._grammar.define(name, " | ".join(map(self._choice, choices)))
        return f"{literal(f'call:{self._name}')} {arguments}"

    def _value(self, schema: object) -> str:
        text = json.dumps(schema)
        if text not in self._rules:
            self._rules[text] = self._grammar.reserve()
            self._unwritten.append((self._rules[text], schema))
        return self._rules[text]

    def _choice(self, choice: Schema) -> str:
        if "const" in choice:
            return self._constant(choice["const"])
        match choice["type"]:
            case "string":
                limited = self._parameters.string(choice)
                return f"{self._quote} {self._grammar.through(_QUOTE, self._grammar.terminal(limited or 'TEXT'))}"
            case "null":
                return self._constant(None)
            case "array":
                return self._array(choice)
            case "object":
                return self._object(choice)
        return self._grammar.json(choice, lenient=not self._parameters.strict)

    def _constant(self, value: object) -> str:
        if isinstance(value, str):
            return f"{self._quote} {literal(value) if value else ''} {self._quote}"
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            return self._array({"prefixItems": items, "items": False, "minItems": len(items)})
        if isinstance(value, Mapping):
            properties = {key: {"const": item} for key, item in value.items()}
            return self._object({"properties": properties, "required": list(value), "additionalProperties": False})
        return '("null" | "None")' if value is None else literal(json.dumps(value))

    def _array(self, choice: Schema) -> str:
        first_items, items, least, most = self._parameters.items(choice)
        # Each item up to here has a rule of its own, for its schema or for the comma that the first one lacks.
        leading = (first_items or [items])[:most]
        rest = ""
        if most is None or most > len(leading):
            counts = f"{max(0, least - len(leading))},{'' if most is None else most - len(leading)}"
            rest = f"({self._comma} {self._value(items)}){{{counts}}}"
        for index in reversed(range(len(leading))):
            row = self._grammar.rule(f"{self._comma if index else ''} {self._value(leading[index])} {rest}")
            rest = row if index < least else f"{row}?"
        return f'"[" {rest} "]"'

    def _object(self, choice: Schema) -> str:
        members, others = self._parameters.members(choice)
        row = []
        for key, schema, required in sorted(members, key=lambda member: member.key.lower()):
            if schema is not False or required:
                head = self._key(literal(key)) if re.fullmatch(_BARE_KEY, key) else f'{self._constant(key)} ":"'
                row.append((f"{head} {self._value(schema)}", required))
        other = None
        if others is not False:
            free_key = " & ".join([f"/{_BARE_KEY}/", *(f"~{literal(member.key)}" for member in members)])
            other = f"{self._key(f'({free_key})')} {self._value(others)}"
        return '"{" ' + self._grammar.members(row, other, self._comma, '"}"')

    def _key(self, key: str) -> str:
        return self._grammar.terminal(f'{key} ":" " "?')
