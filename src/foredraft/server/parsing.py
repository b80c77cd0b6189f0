"""Parts a reply's text into reasoning, content and tool calls. How the text is cut into pieces changes nothing."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from foredraft.markers import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, Thinking
from foredraft.server.tools import Toolbox, ToolFormat

_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_UNREADABLE = (ValueError, RecursionError)


class Text(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


class Call(NamedTuple):
    name: str
    arguments: str


class ReplyParser:
    """A call comes whole, once it is known to be one. What only looked like one stays content.

    Whitespace next to a marker belongs to neither side.
    """

    def __init__(self, thinking: Thinking, toolbox: Toolbox | None, form: ToolFormat) -> None:
        self._thinking = thinking
        self._functions = {function["name"]: function for function in toolbox.functions} if toolbox else {}
        self._form = form if toolbox else None
        self._held = ""
        self._after_marker = thinking is Thinking.OPEN

    def feed(self, text: str, *, last: bool) -> list[Text | Call]:
        self._held += text
        return [part for part in self._parts(last) if isinstance(part, Call) or part.text]

    def _parts(self, last: bool) -> Iterator[Text | Call]:
        if self._thinking is Thinking.POSSIBLE:
            start = self._held.lstrip()
            if start.startswith(THINK_OPEN):
                self._thinking, self._held, self._after_marker = Thinking.OPEN, start[len(THINK_OPEN) :], True
            elif THINK_OPEN.startswith(start) and not last:
                return
            else:
                self._thinking = Thinking.OVER
        if self._thinking is Thinking.OPEN:
            yield Text("reasoning", self._take_before(THINK_CLOSE, last))
            if not self._held.lstrip().startswith(THINK_CLOSE):
                return
            self._thinking, self._held, self._after_marker = Thinking.OVER, self._held.partition(THINK_CLOSE)[2], True
        if self._form is ToolFormat.QWEN:
            yield from self._marked_calls(last)
        elif self._form is ToolFormat.LLAMA and self._held.lstrip()[:1] in ("", "{"):
            if last:
                yield from (calls := self._bare_calls())
                yield Text("content", "" if calls else self._take_before(None, last))
        else:
            self._form = None
            yield Text("content", self._take_before(None, last))

    def _take_before(self, marker: str | None, last: bool) -> str:
        """The text that is sure to lie before the marker and the whitespace in front of it."""
        if self._after_marker:
            self._held = self._held.lstrip()
        held, end = self._held, len(self._held)
        if marker and marker in held:
            end = len(held[: held.index(marker)].rstrip())
        elif marker and not last:
            begun = next(size for size in range(len(marker) - 1, -1, -1) if held.endswith(marker[:size]))
            end = len(held[: end - begun].rstrip())
        self._held, self._after_marker = held[end:], self._after_marker and not end
        return held[:end]

    def _marked_calls(self, last: bool) -> Iterator[Text | Call]:
        while True:
            yield Text("content", self._take_before(CALL_OPEN, last))
            space, opened, body = self._held.partition(CALL_OPEN)
            if not opened:
                return
            # An argument may itself hold the closing marker, and a model may end its turn without one.
            ends = [match.span() for match in re.finditer(CALL_CLOSE, body)] + [(len(body), len(body))] * last
            for end, next_start in ends:
                if call := self._call_in(body[:end].strip()):
                    yield call
                    self._held, self._after_marker = body[next_start:], True
                    break
            else:
                if not last:
                    return
                yield Text("content", space + opened)
                self._held, self._after_marker = body, False

    def _bare_calls(self) -> list[Call]:
        calls, rest = [], self._held.strip()
        with suppress(*_UNREADABLE):
            while rest:
                value, end = json.JSONDecoder().raw_decode(rest)
                if (call := _json_call(value)) is None or call.name not in self._functions:
                    break
                calls.append(call)
                rest = rest[end:].lstrip("; \n")
        return [] if rest else calls

    def _call_in(self, body: str) -> Call | None:
        with suppress(*_UNREADABLE):
            if (tagged := _FUNCTION.fullmatch(body)) is None:
                return _json_call(json.loads(body))
            if "</function>" not in _PARAMETER.sub("", tagged[2]):
                root = self._functions.get(tagged[1], {}).get("parameters") or {}
                values = {
                    key: _typed(text, _types(_within(root, ["properties", key]), root))
                    for key, text in _PARAMETER.findall(tagged[2])
                }
                return _json_call({"name": tagged[1], "arguments": values})
        return None


def _json_call(value: Any) -> Call | None:
    match value:
        case {"name": str(name), **others} if isinstance(
            arguments := others.get("arguments", others.get("parameters", {})), dict
        ):
            return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    return None


def _typed(text: str, types: set[str]) -> Any:
    """Tags do not tell a string from a number, but the function's schema does."""
    if "string" not in types or ("null" in types and text in ("None", "null")):
        with suppress(*_UNREADABLE):
            return json.loads(_PYTHON_CONSTANTS.get(text, text))
    return text


def _types(schema: object, root: object) -> set[str]:
    """Whether the schema admits strings, and null. Other types need no telling apart."""
    types, pending, seen = set(), [schema], set()
    while pending:
        if isinstance(each := pending.pop(), Mapping) and id(each) not in seen:
            seen.add(id(each))
            constants = _listed(each.get("enum")) + ([each["const"]] if "const" in each else [])
            types |= {name for name in ("string", "null") if name in (each.get("type"), *_listed(each.get("type")))}
            types |= {"null" if value is None else "string" for value in constants if isinstance(value, str | None)}
            pending += [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(each.get(key))]
            if isinstance(reference := each.get("$ref"), str):
                pending.append(_within(root, reference.split("/")[1:]))
    return types


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _within(schema: object, path: Iterable[str]) -> object:
    for key in path:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema
