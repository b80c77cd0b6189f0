"""Calls that are written in JSON: what several formats share in reading them and in their grammars."""

import json
import re
from collections import defaultdict

from foredraft.chat.grammar import Grammar, literal
from foredraft.chat.parsing import Call
from foredraft.chat.tools import Function

# An object up to its arguments. It may be the first of a list.
OBJECT_HEAD = re.compile(r'\s*(?:\[\s*)?\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class JsonScanner:
    """Follows the strings and the nesting of JSON, word by word."""

    def __init__(self) -> None:
        self.quoted = False
        self.closed = False  # whether the outermost bracket is
        self._escaped = False
        self._depth = 0

    def takes(self, word: str) -> bool:
        """It refuses a backslash outside a string, which could bring two scanners of one text back in step."""
        if word == "\\" and not self.quoted:
            return False
        self.quoted ^= word == '"' and not self._escaped
        self._escaped = word == "\\" and not self._escaped
        if not self.quoted and word in ("{", "["):
            self._depth += 1
        elif not self.quoted and word in ("}", "]"):
            self._depth -= 1
            self.closed = self._depth <= 0
        return True


def call_in_object(value: object) -> Call:
    if not isinstance(value, dict):
        raise ValueError("a call is an object")
    return Call.of(value.get("name"), value.get("arguments", value.get("parameters", {})))


def names_by_arguments(grammar: Grammar, functions: list[Function]) -> dict[str, list[str]]:
    """For each rule of JSON arguments, the functions that take them."""
    names = defaultdict[str, list[str]](list)
    for function in functions:
        names[grammar.arguments(function)].append(function["name"])
    return names


def object_rule(grammar: Grammar, functions: list[Function], key: str, last_member: str = "") -> str:
    """An object with a function's name, and its arguments under `key`. `last_member` is made of terminals."""
    # Up to the arguments these are JSON's own terminals, so that an answer in JSON may begin as a call does.
    head = grammar.rule(r'"{" GAP? "\"name\"" GAP? ":" GAP?')
    neck = grammar.rule(rf'GAP? "," GAP? "\"{key}\"" GAP? ":" GAP?')
    tail = grammar.terminal(f'{last_member} GAP? "}}"')
    choices = []
    for arguments, names in names_by_arguments(grammar, functions).items():
        quoted = grammar.terminal(*(literal(json.dumps(name, ensure_ascii=False)) for name in names))
        choices.append(f"{quoted} {neck} {arguments}")
    return grammar.rule(f"{head} {grammar.rule(*choices)} {tail}")
