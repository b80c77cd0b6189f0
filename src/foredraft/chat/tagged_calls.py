"""Reads calls that are written as nested tags. Qwen's models write them, whichever form their template asks for."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from foredraft.chat.fragments import FragmentReader
from foredraft.chat.parameters import TYPES, referred
from foredraft.chat.parsing import PYTHON_CONSTANTS, UNREADABLE, Call, Functions

FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
NAME = r"[^<>\n]+"

_FUNCTION = re.compile(f"{FUNCTION_OPEN}({NAME})>(.*){FUNCTION_CLOSE}", re.DOTALL)
_HEAD = re.compile(rf"\s*{FUNCTION_OPEN}({NAME})>")
_NULLS = ("None", "null")
_LONGEST_NULL = len("\nNone\n")
# The last one may be open.
_PARAMETER = re.compile(rf"{PARAMETER_OPEN}({NAME})>\n?(.*?)\n?(?:{PARAMETER_CLOSE}|\Z)", re.DOTALL)


class TagScanner:
    """Follows the values of a call, word by word."""

    def __init__(self, opening: str, closing: str) -> None:
        """Those are the markers around the call, which a value may hold too."""
        self._opening = opening
        self._closing = closing
        self._in_value = False
        self._previous = ""  # whitespace aside

    def takes(self, word: str) -> bool:
        if word in (self._opening, self._closing) and not self._in_value:
            return False
        if (self._previous, word) == (FUNCTION_CLOSE, self._closing):
            return False
        self._in_value = word == PARAMETER_OPEN or (self._in_value and word != PARAMETER_CLOSE)
        self._previous = self._previous if word.isspace() else word
        return True


class TagReader(FragmentReader):
    markers = (FUNCTION_CLOSE, PARAMETER_OPEN, PARAMETER_CLOSE)

    def __init__(self, functions: Functions) -> None:
        super().__init__(_HEAD, functions)
        self._functions = functions
        self._read_next: Callable[[str], None] = self._read_between
        self._letters: list[str] = []  # of a key, or what is held of a value
        self._schemas: list[Mapping[str, Any]] = []  # of that value

    def _read(self, letter: str) -> None:
        if letter == FUNCTION_CLOSE:
            raise ValueError("the call may end here, even inside a value")
        self._read_next(letter)

    def _read_between(self, letter: str) -> None:
        if letter == PARAMETER_OPEN:
            if not self._json.expects_key:
                self._json.sign(",")
            self._letters = []
            self._read_next = self._read_key
        elif not letter.isspace():
            raise ValueError("it is no parameter")

    def _read_key(self, letter: str) -> None:
        if letter != ">":
            self._letters.append(letter)
            return
        key = "".join(self._letters)
        if not re.fullmatch(NAME, key):
            raise ValueError("it is no key")
        self._json.key(key)
        self._json.sign(":")
        self._schemas = _schemas_of(key, self._functions[str(self.name)])
        self._letters = []
        self._read_next = self._read_value

    def _read_value(self, letter: str) -> None:
        if letter == PARAMETER_CLOSE:
            self._json.value(_typed("".join(self._letters).removeprefix("\n").removesuffix("\n"), self._schemas))
            self._read_next = self._read_between
            return
        self._letters.append(letter)
        if len(self._letters) == _LONGEST_NULL + 1 and _is_string(self._schemas):
            begun, self._letters = "".join(self._letters).removeprefix("\n"), []
            self._json.open_string()
            self._read_next = self._read_string
            self._read_string(begun)

    def _read_string(self, text: str) -> None:
        """A line break is held, since the last one belongs to the closing tag."""
        if text == PARAMETER_CLOSE:
            self._json.close_string()
            self._read_next = self._read_between
        else:
            self._json.text("".join([*self._letters, text.removesuffix("\n")]))
            self._letters = ["\n"] if text.endswith("\n") else []


def call_in_tags(body: str, functions: Functions) -> Call:
    tagged = _FUNCTION.fullmatch(body)
    if tagged is None:
        raise ValueError("it is not one function")
    name, inside = tagged.groups()
    if inside.lstrip().startswith("{") and PARAMETER_OPEN not in inside:  # a blend of the two forms
        return Call.of(name, json.loads(inside))
    if FUNCTION_CLOSE in _PARAMETER.sub("", inside):
        raise ValueError("there are two functions in one call")
    function = functions.get(name, {})
    return Call.of(name, {key: _typed(text, _schemas_of(key, function)) for key, text in _PARAMETER.findall(inside)})


def _schemas_of(key: str, function: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    root = function.get("parameters") or {}
    properties = root["properties"] if isinstance(root.get("properties"), Mapping) else {}
    return list(_reached(properties.get(key, root.get("additionalProperties")), root))


def _allowed(schemas: list[Mapping[str, Any]]) -> tuple[list[Any], set[str]]:
    """The constants, and the types."""
    constants = [value for schema in schemas for value in _constants(schema)]
    return constants, {kind for schema in schemas if not _constants(schema) for kind in _types(schema)}


def _is_string(schemas: list[Mapping[str, Any]]) -> bool:
    constants, types = _allowed(schemas)
    only_strings = bool(constants) and types <= {"null"} and all(isinstance(each, str | None) for each in constants)
    return "string" in types or only_strings


def _typed(text: str, schemas: list[Mapping[str, Any]]) -> Any:
    """Tags do not tell a string from a number, but the function's schema does."""
    constants, types = _allowed(schemas)
    nullable = "null" in types or None in constants
    if text not in constants and (not _is_string(schemas) or (nullable and text in _NULLS)):
        with suppress(*UNREADABLE):
            value = json.loads(PYTHON_CONSTANTS.get(text, text))
            json.dumps(value, allow_nan=False)  # NaN, Infinity and 1e999 are read, but can only be sent as text
            return value
    return text


def _reached(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schema and those that it combines or refers to. It may be faulty in any way, since no grammar checked it."""
    pending = [schema]
    seen = set()
    while pending:
        each = pending.pop()
        if isinstance(each, Mapping) and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(each.get(key))]
            pending.append(referred(each.get("$ref"), root))


def _constants(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _types(schema: Mapping[str, Any]) -> list[str]:
    return [kind for kind in TYPES if kind in (schema.get("type"), *_listed(schema.get("type")))]


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
