"""As much of a JSON schema as a grammar can enforce."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher

from foredraft.chat.parameters import Schema, referred

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_ESSENTIAL = ("type", "enum", "const", "$ref")  # a fault in one of these is a mistake, not a limit of grammars
_COUNTING = ("minProperties", "properties", "required", "additionalProperties", "patternProperties")
_VERSIONED_UUID = re.compile(r"uuid[1-8]")  # pydantic's formats
_HEX = "[0-9a-fA-F]"


def spelled_out(schema: Mapping[str, Any]) -> Schema:
    """With the keywords that llguidance would skip put in terms that it knows, and without one that it misreads."""

    def spell(node: Schema) -> Schema:
        if isinstance(kind := node.get("format"), str) and _VERSIONED_UUID.fullmatch(kind):
            node = {"pattern": _uuid_pattern(kind)} | _without(node, "format")
        if "propertyNames" in node and not (node.get("properties") or "patternProperties" in node):
            node = node | _naming(_resolved(node["propertyNames"], schema), node.get("additionalProperties", True))
        if "minProperties" in node and not _counts_exactly(node):
            node = _without(node, "minProperties")
        return node

    return dict(_mapped(schema, spell))


def _uuid_pattern(kind: str) -> str:
    version, variant = (_HEX, _HEX) if kind == "uuid" else (kind[-1], "[89abAB]")
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}$"


def _naming(names: Any, values: Any) -> Schema:
    """The keywords that hold an object's keys to the schema `names`, if there are such."""
    match names:
        case {"enum": list(listed)} if all(isinstance(name, str) for name in listed):
            return {"properties": dict.fromkeys(listed, values), "additionalProperties": False}
        case {"const": str(name)}:
            return {"properties": {name: values}, "additionalProperties": False}
        case {"pattern": str(pattern)}:
            pass
        case {"format": str(kind)} if kind == "uuid" or _VERSIONED_UUID.fullmatch(kind):
            pattern = _uuid_pattern(kind)
        case {"minLength": int()} | {"maxLength": int()}:
            pattern = rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        case _:
            return {}
    return {"patternProperties": {pattern: values}, "additionalProperties": False}


def _counts_exactly(node: Schema) -> bool:
    """Otherwise a lenient grammar would not count the optional properties, and so make the model invent others."""
    return _compiles({key: value for key, value in _outline(node).items() if key in _COUNTING}, lenient=False)


def enforceable(schema: Mapping[str, Any], proceed: Callable[[], None], *, forgiving: bool) -> Schema:
    """Without the keywords that do not compile, and with all others. `forgiving` lets mistakes go too."""

    def relax(node: Schema) -> Schema:
        proceed()
        if _compiles(outline := _outline(node)):
            return node
        kept: Schema = {}
        for key in sorted(outline, key=lambda key: key not in _ESSENTIAL):
            if _compiles(kept | {key: outline[key]}) or (key in _ESSENTIAL and not forgiving):
                kept[key] = outline[key]
            elif key == "patternProperties":
                node = _with_any_names(node)
            else:
                node = _without(node, key)
        return node

    def relax_reference(node: Schema) -> Schema:
        dangling = "$ref" in node and _resolved(node, schema) is None
        return relax(_without(node, "$ref") if dangling and forgiving else node)

    return dict(_mapped(schema, relax_reference))


def _compiles(outline: Schema, *, lenient: bool = True) -> bool:
    """A schema that nothing fits is enforced all the same: as a property, it is never written."""
    error = LLMatcher.validate_grammar(f"start: %json {json.dumps(outline | {'x-guidance': {'lenient': lenient}})}")
    return not error or "Unsatisfiable" in error.partition("\n")[0]


def _outline(node: Schema) -> Schema:
    """Its own keywords, with any value allowed in the schemas below it."""
    return _with_children(_without(node, "$ref"), lambda child: True if isinstance(child, Mapping) else child)


def _with_any_names(node: Schema) -> Schema:
    """Without the patterns alone, the names that they let in would be shut out."""
    patterns, others = node["patternProperties"], node.get("additionalProperties", True)
    values = [*patterns.values(), others] if isinstance(patterns, Mapping) else [True]
    return _without(node, "patternProperties") | {"additionalProperties": {"anyOf": values}}


def _mapped(node: Any, change: Callable[[Schema], Schema]) -> Any:
    if not isinstance(node, Mapping):
        return node
    return change(_with_children(dict(node), lambda child: _mapped(child, change)))


def _with_children(node: Schema, change: Callable[[Any], Any]) -> Schema:
    changed = dict(node)
    for key, value in node.items():
        if key in _SCHEMA_LISTS and isinstance(value, list):
            changed[key] = [change(child) for child in value]
        elif key in _SCHEMA_MAPS and isinstance(value, Mapping):
            changed[key] = {name: change(child) for name, child in value.items()}
        elif key in _ONE_SCHEMA:
            changed[key] = change(value)
    return changed


def _resolved(node: Any, root: Mapping[str, Any]) -> Any:
    """What a reference within the schema points to, or `None`. Any other node is itself."""
    if not isinstance(node, Mapping) or "$ref" not in node:
        return node
    return referred(node["$ref"], root)


def _without(node: Schema, key: str) -> Schema:
    return {name: value for name, value in node.items() if name != key}
