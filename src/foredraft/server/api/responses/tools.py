"""Namespaces and custom tools, as the plain functions that a chat template knows."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from foredraft.chat.tools import Function, Toolbox
from foredraft.server.api import tasks
from foredraft.server.api.responses import schema
from foredraft.tasks.toolboxes import declared_function

INPUT = "input"  # the one argument of a custom tool's function


class Callee(NamedTuple):
    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class Tools:
    def __init__(self, tools: Iterable[schema.Tool]) -> None:
        self._functions: list[Function] = []
        self._callees: dict[str, Callee] = {}
        self._grammars: dict[str, str] = {}
        for tool in tools:
            if isinstance(tool, schema.Namespace):
                for index, member in enumerate(tool.tools):
                    self._add(member, tool.name, preface="" if index else tool.description)
            elif not isinstance(tool, schema.HostedTool):
                self._add(tool, None, preface="")

    def callee(self, name: str) -> Callee:
        """The model may call a function that there is not, and the client then tells it so."""
        return self._callees.get(name, Callee(name))

    def toolbox(self, body: schema.CountRequest) -> Toolbox | None:
        chosen = self._chosen(body)
        return chosen and replace(chosen, grammars=self._grammars)

    def _chosen(self, body: schema.CountRequest) -> Toolbox | None:
        match choice := body.tool_choice:
            case schema.NamedTool():
                allowed = {function_name(choice.name, choice.namespace)}
                return tasks.toolbox(self._functions, "required", allowed, parallel=False)
            case schema.ToolSubset():
                named = [tool for tool in choice.tools if isinstance(tool, schema.NamedTool)]
                allowed = {function_name(tool.name, tool.namespace) for tool in named}
                return tasks.toolbox(self._functions, choice.mode, allowed, parallel=body.parallel_tool_calls)
        return tasks.toolbox(self._functions, choice, parallel=body.parallel_tool_calls)

    def _add(self, tool: schema.FunctionTool | schema.CustomTool, namespace: str | None, preface: str) -> None:
        name = function_name(tool.name, namespace)
        description = f"{preface}\n\n{tool.description or ''}".rstrip() if preface else tool.description
        self._callees[name] = Callee(tool.name, namespace, isinstance(tool, schema.CustomTool))
        if isinstance(tool, schema.CustomTool):
            self._functions.append(_custom_function(name, description, tool.format))
            if isinstance(tool.format, schema.GrammarInput) and tool.format.syntax == "lark":
                self._grammars[name] = tool.format.definition
        else:
            self._functions.append(declared_function(name, description, tool.parameters, tool.strict))


def _custom_function(name: str, description: str | None, form: object) -> Function:
    """A Lark grammar is shown as it was written, which a model reads better than the pattern that enforces it."""
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if isinstance(form, schema.GrammarInput) and form.syntax == "regex":
        text["pattern"] = f"^(?:{form.definition})$"
    elif isinstance(form, schema.GrammarInput):
        text["description"] += f" It must follow this Lark grammar:\n{form.definition}"
    parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT], "additionalProperties": False}
    return declared_function(name, description, parameters, strict="pattern" in text)


def custom_input(arguments: str) -> str:
    """A model may give the text under another name."""
    values: Mapping[str, Any] = json.loads(arguments)
    value = next(iter(values.values())) if len(values) == 1 else values.get(INPUT)
    return value if isinstance(value, str) else arguments
