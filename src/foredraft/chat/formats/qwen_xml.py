"""Qwen's XML, as Qwen3-Coder and Qwen3.5 write it. A string is bare, and any other value is JSON or Python's.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import json
import re
from typing import Self

from foredraft.chat.formats.hermes import CALL_CLOSE, CALL_OPEN, Hermes
from foredraft.chat.grammar import Grammar, literal
from foredraft.chat.json_calls import object_rule
from foredraft.chat.parameters import Parameters, Schema
from foredraft.chat.tagged_calls import FUNCTION_CLOSE, FUNCTION_OPEN, NAME, PARAMETER_CLOSE, PARAMETER_OPEN
from foredraft.chat.tools import Function, Toolbox
from foredraft.core.errors import OptionError

_VALUE_END = f"\n{PARAMETER_CLOSE}"


class QwenXml(Hermes):
    """Its replies are read as those of Hermes JSON are: a model may write either form."""

    escapes_strings = False

    @classmethod
    def recognised(cls, template: str) -> Self | None:
        return cls() if CALL_OPEN in template and FUNCTION_OPEN in template else None

    def call_rule(self, grammar: Grammar, toolbox: Toolbox) -> str:
        calls = []
        for function in toolbox.callable_functions:
            try:
                calls.append(_tagged_rule(grammar, function))
            except OptionError:
                if not function.get("strict"):
                    raise
                calls.append(object_rule(grammar, [function], "arguments"))  # llguidance enforces more of JSON
        return f"EDGE? {grammar.rule(*calls)} EDGE? {grammar.marker(CALL_CLOSE)}"


def _tagged_rule(grammar: Grammar, function: Function) -> str:
    parameters = Parameters(function)
    objects = [_members_rule(grammar, parameters, choice) for choice in parameters.objects()]
    head = literal(f"{FUNCTION_OPEN}{function['name']}>")
    return f"{head} {grammar.rule(*objects)}"


def _members_rule(grammar: Grammar, parameters: Parameters, choice: Schema) -> str:
    def opening(key: str) -> str:
        return grammar.terminal(f'EDGE? {literal(PARAMETER_OPEN)} {key} ">\\n"')

    members, others = parameters.members(choice)
    row = []
    for key, schema, required in members:
        value = _value_rule(grammar, parameters, schema)
        if value and re.fullmatch(NAME, key):
            row.append((f"{opening(literal(key))} {value}", required))
        elif required:
            raise OptionError(f"{key!r} cannot be written as a tag")
    other = None
    if value := _value_rule(grammar, parameters, others):
        key = " & ".join([f"/{NAME}/", *(f"~{literal(member.key)}" for member in members)])
        other = f"{opening(f'({key})')} {value}"
    return grammar.members(row, other, "", grammar.terminal(f"EDGE? {literal(FUNCTION_CLOSE)}"))


def _value_rule(grammar: Grammar, parameters: Parameters, schema: object) -> str | None:
    """With its closing tag. None if no value fits."""
    words: list[str] = []
    rules = []
    for choice in parameters.choices(schema):
        kind = choice.get("type")
        if "const" in choice:
            words += map(literal, _spellings(choice["const"]))
        elif kind in ("boolean", "null"):
            values = [True, False] if kind == "boolean" else [None]
            words += [literal(spelling) for value in values for spelling in _spellings(value)]
        elif kind not in (None, "string"):
            rules.append(
                f"{grammar.json(parameters.whole(choice), lenient=not parameters.strict)} {literal(_VALUE_END)}"
            )
        elif limited := parameters.string(choice):
            rules.append(grammar.through(_VALUE_END, grammar.terminal(limited)))
        else:
            return grammar.through(PARAMETER_CLOSE)
    if words:
        rules.append(grammar.terminal(f"({' | '.join(words)}) {literal(_VALUE_END)}"))
    return grammar.rule(*rules) if rules else None


def _spellings(value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [json.dumps(value, ensure_ascii=False), *([str(value)] if isinstance(value, bool | None) else [])]
