"""From a schema, a regex, choices or a grammar, as a program or a file has them, to the format of a task."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.core.errors import OptionError
from foredraft.tasks.task import OutputFormat

FORMAT_KEYWORDS = ("schema", "regex", "choices", "grammar")

_DESCRIBING = {"type", "properties", "items", "prefixItems", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_DESCRIBING |= {"additionalProperties", "patternProperties", "required", "pattern", "format"}
_NOTES = {"$schema", "$id", "$comment", "title", "description"}


def output_format(keywords: Mapping[str, Any]) -> OutputFormat | None:
    match [(name, keywords[name]) for name in FORMAT_KEYWORDS if name in keywords]:
        case []:
            return None
        case [("schema", schema)]:
            return _json_format(schema)
        case [("choices", choices)]:
            is_list = isinstance(choices, Sequence) and not isinstance(choices, str)
            if not (is_list and choices and all(isinstance(choice, str) for choice in choices)):
                raise OptionError("choices must be a list of one or more strings")
            return OutputFormat("choices", "choice", list(choices))
        case [(name, str(text))]:
            return OutputFormat(name, "regex" if name == "regex" else "grammar", text)
        case [(name, value)]:
            raise OptionError(f"{name} must be a string, not {type(value).__name__}")
        case several:
            raise OptionError(f"{several[0][0]} cannot be combined with {several[1][0]}; give one of them")


def _json_format(schema: Any) -> OutputFormat:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        # What a grammar cannot enforce is left to the class, which checks the reply.
        return OutputFormat("schema", "json", _closed(schema.model_json_schema()), lenient=True, schema_class=schema)
    try:
        value = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        raise OptionError(f"schema must be a JSON schema or a pydantic class ({error})") from None
    return _unwrapped(value)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A class drops the keys that it does not know, and a model could spend its whole reply on them."""

    def close(node: dict[str, Any]) -> dict[str, Any]:
        return {"additionalProperties": False} | node if "properties" in node else node

    return close(schema) | {"$defs": {name: close(node) for name, node in schema.get("$defs", {}).items()}}


def _unwrapped(value: object, *, lenient: bool = False) -> OutputFormat:
    """As a schema, a wrapper would allow any JSON at all. Only `"strict": false` skips keywords."""
    match value:
        case {"response_format": inner} | {"json_schema": inner}:
            return _unwrapped(inner)
        case {"type": "json_object", **others} if "schema" not in others:
            return OutputFormat("schema", "json", {"type": "object"})
        case {"schema": inner, **others} if others.get("type") in (None, "json_schema", "json_object"):
            return _unwrapped(inner, lenient=others.get("strict") is False)
        case dict() if value.keys() & _DESCRIBING or value.keys() <= _NOTES:
            return OutputFormat("schema", "json", value, lenient)
        case dict():
            raise OptionError(
                'schema has no "type" or "properties", so it would allow anything; '
                "give a JSON schema, and not an example of the reply"
            )
    raise OptionError(f"schema must be a JSON object, not {type(value).__name__}")
