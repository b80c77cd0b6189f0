"""A function's JSON schema, taken apart for the formats whose arguments are not JSON, which llguidance cannot hold."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from foredraft.chat.tools import Function, parameters_of
from foredraft.core.errors import OptionError

Schema = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

_MAX_STEPS = 20_000  # references can make a small schema stand for a huge one
_CHARACTERS_PER_STEP = 100
_MAX_DEPTH = 50
NOTES = ("title", "description", "default", "examples", "$comment", "$defs", "definitions")
_BEYOND_ANY = ("not", "if", "$dynamicRef")
_BEYOND_ARRAYS = ("uniqueItems", "contains", "additionalItems", "unevaluatedItems")
_BEYOND_OBJECTS = (
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_NO_LIMITS = {"uniqueItems": False}
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?|{_CLOCK_SPAN}|\d+W)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)
# JSON Schema's classes are ASCII, and Lark's patterns lie between slashes on one line.
_IN_LARK = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]", "/": r"\/", "\n": r"\n"}


class Member(NamedTuple):
    key: str
    schema: Any
    required: bool


class Items(NamedTuple):
    first: list[Any]  # the schemas of an array's first items
    others: Any
    least: int
    most: int | None


class Parameters:
    """What cannot be enforced raises `OptionError` if the function is strict, and is otherwise let go."""

    def __init__(self, function: Function) -> None:
        self.root = parameters_of(function)
        self.strict = bool(function.get("strict"))
        self._num_steps = 0

    def choices(self, schema: object) -> list[Schema]:
        """Schemas with a `const` or with one `type`, of which a value fits one. An empty one takes any value."""
        return list(self._flattened(schema, 0))

    def objects(self) -> list[Schema]:
        """The choices for the arguments as a whole."""
        objects = [choice for choice in self.choices(self.root) if choice.get("type") == "object"]
        if not objects:
            raise OptionError("they must be described as an object with properties")
        return objects

    def whole(self, choice: Schema) -> Schema:
        """For a value that is written in JSON: as a schema of its own, with all that it may refer to."""
        moved = _below_root(choice)
        if moved == choice:
            return choice
        self._spend(len(str(self.root)) // _CHARACTERS_PER_STEP)
        return {**moved, "$defs": {"root": _below_root(self.root)}}

    def members(self, choice: Schema) -> tuple[list[Member], Any]:
        """An object's named members, and the schema of any others, which is False if there are none."""
        self._let_go_any(choice, _BEYOND_OBJECTS)
        properties = choice.get("properties", {})
        required = choice.get("required", [])
        if not isinstance(properties, Mapping) or not _are_strings(required):
            raise OptionError("properties must be an object, and required a list of names")
        others = True if choice.get("patternProperties") else choice.get("additionalProperties", True)
        needed = set(required)
        schemas = {**properties, **{key: others for key in required if key not in properties}}
        return [Member(key, schema, key in needed) for key, schema in schemas.items()], others

    def items(self, choice: Schema) -> Items:
        self._let_go_any(choice, _BEYOND_ARRAYS)
        first = choice.get("prefixItems", [])
        others = choice.get("items", True)
        if not isinstance(first, list) or isinstance(others, list):
            raise OptionError("prefixItems must be a list, and items one schema")
        least = _count(choice, "minItems") or 0
        most = _count(choice, "maxItems")
        if others is False:
            most = len(first) if most is None else min(most, len(first))
        if most is not None and most < least:
            raise OptionError("no array fits a part of the schema")
        return Items(first, others, least, most)

    def string(self, choice: Schema) -> str | None:
        """A terminal for the unquoted strings that fit, or None if all do."""
        limits = []
        if "pattern" in choice:
            limits.append(_searching(str(choice["pattern"])))
        if "minLength" in choice or "maxLength" in choice:
            limits.append(f"/(?s:.{lengths(choice)})/")
        if not self.knows_format(choice):
            self._let_go(f"the format {choice['format']}")
        elif "format" in choice:
            limits.append(_regex(_FORMATS[choice["format"]]))
        return " & ".join(limits) or None

    def knows_format(self, choice: Schema) -> bool:
        return "format" not in choice or str(choice["format"]) in _FORMATS

    def _flattened(self, schema: object, depth: int) -> Iterator[Schema]:
        self._spend(1)
        if depth > _MAX_DEPTH:
            raise OptionError("the schema refers to nothing but itself")
        if not isinstance(schema, Mapping):
            yield from [] if schema is False else [{}]
            return
        keyword = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in schema), None)
        if keyword is None:
            self._let_go_any(schema, _BEYOND_ANY)
            yield from _by_type({key: value for key, value in schema.items() if key not in NOTES})
            return
        parts = [referred(schema[keyword], self.root)] if keyword == "$ref" else schema[keyword]
        if not isinstance(parts, list) or None in parts:
            raise OptionError(f"{keyword} must lead to schemas")
        if keyword == "oneOf":
            self._let_go(keyword)
        rest = {key: value for key, value in schema.items() if key != keyword}
        merged = [self._merged(rest, *parts)] if keyword == "allOf" else [self._merged(rest, part) for part in parts]
        for each in merged:
            yield from self._flattened(each, depth + 1)

    def _merged(self, *parts: object) -> Schema | bool:
        merged: Schema = {}
        for part in parts:
            if part is False:
                return False
            for key, value in part.items() if isinstance(part, Mapping) else ():
                earlier = merged.setdefault(key, value)
                if earlier is value or key in NOTES or earlier == value:
                    continue
                if key == "required" and _are_strings(earlier) and _are_strings(value):
                    merged[key] = earlier + value
                    continue
                self._let_go(f"{key}, given twice,")
                if key == "properties" and isinstance(earlier, dict) and isinstance(value, dict):
                    merged[key] = earlier | value
        return merged

    def _spend(self, num_steps: int) -> None:
        self._num_steps += num_steps
        if self._num_steps > _MAX_STEPS:
            raise OptionError("the schema has too many alternatives and references")

    def _let_go_any(self, schema: Mapping[str, Any], keywords: tuple[str, ...]) -> None:
        for keyword in keywords:
            if keyword in schema and schema[keyword] is not _NO_LIMITS.get(keyword):
                self._let_go(keyword)

    def _let_go(self, what: str) -> None:
        if self.strict:
            raise OptionError(f"{what} is not supported in this model's format of calls")


def _by_type(schema: Schema) -> Iterator[Schema]:
    named = schema.get("type", list(TYPES))
    types = named if isinstance(named, list) else [named]
    if not all(kind in TYPES for kind in types) or not isinstance(schema.get("enum", []), list):
        raise OptionError(f"type must be among {', '.join(TYPES)}, and enum must be a list")
    if "const" in schema:
        yield {"const": schema["const"]}
    elif "enum" in schema:
        yield from ({"const": value} for value in schema["enum"] if value is not None or "null" in types)
    elif schema:
        yield from (schema | {"type": kind} for kind in types)
    else:
        yield {}


def _below_root(node: Any) -> Any:
    """A copy whose references lead into a definition named root."""
    if isinstance(node, list):
        return [_below_root(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    moved = {key: _below_root(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved


def referred(reference: object, root: Mapping[str, Any]) -> Any:
    """What a reference within the schema points to, or `None`."""
    start, *path = str(reference).split("/")
    target: Any = root if start == "#" else None
    for step in path:
        steps = {str(i): item for i, item in enumerate(target)} if isinstance(target, list) else target
        target = steps.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(steps, Mapping) else None
    return target


def lengths(choice: Schema) -> str:
    """Of a string, as a regular expression's count."""
    most = _count(choice, "maxLength")
    return f"{{{_count(choice, 'minLength') or 0},{'' if most is None else most}}}"


def _count(choice: Schema, keyword: str) -> int | None:
    count = choice.get(keyword)
    if count is not None and (type(count) is not int or count < 0):
        raise OptionError(f"{keyword} must be a whole number")
    return count


def _are_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, but for those of its branches that are anchored."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    for pieces in branches:
        pieces[:] = pieces[1:] if pieces[:1] == ["^"] else ["(?s:.*)", *pieces]
        pieces[:] = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, "(?s:.*)"]
    return _regex("|".join(map("".join, branches)))


def _regex(pattern: str) -> str:
    escaped = re.sub(r"(?s)\\.|.", lambda match: _IN_LARK.get(match[0], match[0]), pattern)
    return f"/(?:{escaped})/"
