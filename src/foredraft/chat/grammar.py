"""A grammar in llguidance's Lark syntax, built rule by rule.

A grammar leaves the model its own whitespace and token boundaries. One that took them away would push it to tokens
that it finds unlikely, and so change the very text: a model that may not open a line after "{" writes '{":title"'.

The lexer takes the longest terminal and never goes back. So where two ways begin alike, as with whitespace, each way
is one terminal up to where they part.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.chat.parameters import NOTES, Member, Parameters
from foredraft.chat.tools import Function

# Each gap is bounded, or a small model could spend its whole reply on blank lines.
_GAP = r"[ \t]{1,4}|[ ]{0,2}(\r?\n){1,2}[ \t]{0,80}"
_EDGE = r"[ ]|[ ]?\n{1,2}"
_PREAMBLE = f'%llguidance {{"no_forcing": true}}\nGAP: /{_GAP}/\nEDGE: /{_EDGE}/\nTEXT: /(?s:.*)/\n'
_MOST_FREE_MEMBERS = 64  # a rule's parameter has so many bits
_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$schema", *NOTES}
_JSON_KEY = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'
_JSON_OPTIONS = {"whitespace_pattern": _GAP, "json_allow_general_unicode_escapes": True}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Grammar:
    """Its methods take Lark expressions, and return one that stands for them.

    Every grammar has the terminals `TEXT`, `GAP` (between the parts of JSON) and `EDGE` (around an answer or a call).
    """

    def __init__(self, marker_tokens: Mapping[str, int], *, any_order: bool = True) -> None:
        """`marker_tokens` has the markers that are a token all by themselves, which no text matches.

        With `any_order`, an optional argument may come anywhere. A model that passed over one could not add it later.
        """
        self._any_order = any_order
        self.marker_tokens = marker_tokens
        self._definitions: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # by kind and body
        self._num_names = 0

    def text(self, start: str) -> str:
        return _PREAMBLE + "\n".join([f"start: {start}", *self._definitions])

    def reserve(self, kind: str = "rule") -> str:
        """A name to `define` later, for a rule that refers to itself."""
        self._num_names += 1
        return f"{kind}_{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._definitions.append(f"{name}: {body}")

    def rule(self, *choices: str) -> str:
        return self._named("rule", " | ".join(choices))

    def terminal(self, *choices: str) -> str:
        return self._named("TERMINAL", " | ".join(choices))

    def marker(self, marker: str) -> str:
        return f"<[{self.marker_tokens[marker]}]>" if marker in self.marker_tokens else literal(marker)

    def through(self, marker: str, text: str = "TEXT") -> str:
        """The terminal `text`, and then the marker. One that is a token ends it; one in letters must be looked for."""
        body = f"{text} {self.marker(marker)}"
        return self.rule(body) if marker in self.marker_tokens else self._named("lazy", body, "[lazy]")

    def members(self, members: Sequence[tuple[str, bool]], other: str | None, separator: str, end: str) -> str:
        """The `members`, each with whether it is required, and `end`. Any number of `other` follow the required ones.

        The required ones keep their order.
        """
        is_free = self._is_order_free([required for _, required in members])
        return (self._in_any_order if is_free else self._in_order)(members, other, separator, end)

    def _is_order_free(self, required: Sequence[bool]) -> bool:
        return self._any_order and 1 < len(required) <= _MOST_FREE_MEMBERS and not all(required)

    def _in_any_order(self, members: Sequence[tuple[str, bool]], other: str | None, separator: str, end: str) -> str:
        """The parameter of the rule `rest` has a bit for each member that was written."""
        key = "members", repr((members, other, separator, end))
        if key in self._names:
            return self._names[key]
        rest = self.reserve()
        first, later = [], []
        last_required = None
        for bit, (member, required) in enumerate(members):
            condition = f"bit_clear({bit})"
            if required and last_required is not None:
                condition = f"and({condition}, bit_set({last_required}))"
            else:
                first.append(f"{member} {rest}::{1 << bit:#x}")
            later.append(f"{separator} {member} {rest}::set_bit({bit}) %if {condition}")
            last_required = bit if required else last_required
        is_complete = "" if last_required is None else f" %if bit_set({last_required})"
        later += [end + is_complete, *([f"{separator} {other} {rest}::_{is_complete}"] if other else [])]
        if last_required is None:
            first += [end, *([f"{other} {rest}::0x0"] if other else [])]
        self.define(f"{rest}::_", "\n  | ".join(later))
        self._names[key] = self.rule(*first)
        return self._names[key]

    def _in_order(self, members: Sequence[tuple[str, bool]], other: str | None, separator: str, end: str) -> str:
        first = later = end  # from the last member back: what may follow no member, and what may follow one
        if other:
            later = self.rule(f"({separator} {other})* {end}")
            first = self.rule(f"{other} {later}", end)
        for member, required in reversed(members):
            rest = f"{member} {later}"
            first = self.rule(rest) if required else self.rule(rest, first)
            later = self.rule(f"{separator} {rest}") if required else self.rule(f"{separator} {rest}", later)
        return first

    def json(self, schema: Mapping[str, Any], **options: bool) -> str:
        return self.rule(f"%json {json.dumps({'x-guidance': _JSON_OPTIONS | options, **schema})}")

    def arguments(self, function: Function) -> str:
        """In JSON. Only a strict function is promised its whole schema, so only there is a keyword refused."""
        parameters = Parameters(function)
        root = parameters.root
        if self._any_order and root.keys() <= _PLAIN_KEYWORDS and root["type"] == "object":
            members, others = parameters.members(root)
            if self._is_order_free([member.required for member in members]):
                return self._json_object(parameters, members, others)
        return self.json(root, lenient=not parameters.strict)

    def _json_object(self, parameters: Parameters, members: Sequence[Member], others: object) -> str:
        """llguidance's own rule for an object holds its keys to the schema's order."""

        def member(key: str, schema: object) -> str:
            whole = parameters.whole(dict(schema) if isinstance(schema, Mapping) else {"allOf": [schema]})
            head = self.terminal(f'({key}) GAP? ":" GAP?')
            return f"{head} {self.json(whole, lenient=not parameters.strict)}"

        keys = [literal(literal(each.key)) for each in members]
        row = [(member(key, each.schema), each.required) for key, each in zip(keys, members, strict=True)]
        other = None if others is False else member(" & ".join([_JSON_KEY, *(f"~{key}" for key in keys)]), others)
        start, comma, end = map(self.terminal, ('"{" GAP?', 'GAP? "," GAP?', 'GAP? "}"'))
        return self.rule(f"{start} {self.members(row, other, comma, end)}")

    def _named(self, kind: str, body: str, attributes: str = "") -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = self.reserve(kind)
            self.define(self._names[kind, body] + attributes, body)
        return self._names[kind, body]
