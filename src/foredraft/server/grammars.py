"""From an output format and a choice of tools to one grammar, in llguidance's Lark syntax."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher

from foredraft.markers import CALL_CLOSE, CALL_OPEN
from foredraft.server.messages import OutputFormat
from foredraft.tools import Toolbox, ToolFormat

# With free whitespace, a small model can spend its whole reply on blank lines.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = r"/(?s:.*)/"

MarkerToken = Callable[[str], int | None]
"""The token that is a marker all by itself, if the vocabulary has one."""


def answer_grammar(output: OutputFormat) -> str:
    return f"start: {_answer(output)}"


def arguments_grammar(function: Mapping[str, Any]) -> str:
    return f"start: {_arguments(function)}"


def tool_grammar(toolbox: Toolbox, form: ToolFormat, output: OutputFormat | None, marker_token: MarkerToken) -> str:
    """Unless a call is required, the reply may be an answer instead: free text, or in the `output` format."""
    key = "parameters" if form is ToolFormat.LLAMA else "arguments"
    functions = [function for function in toolbox.functions if toolbox.chosen in (None, function["name"])]
    rules = {f"arguments_{i}": _arguments(function) for i, function in enumerate(functions)}
    heads = [_literal(f'{{"name": {json.dumps(function["name"])}, "{key}": ') for function in functions]
    rules["call"] = " | ".join(f'{head} arguments_{i} "}}"' for i, head in enumerate(heads))
    several = "*" if toolbox.parallel and toolbox.chosen is None else ""
    if form is ToolFormat.LLAMA:
        rules["calls"] = 'call ("; " call)*' if several else "call"
        free = r"/\s*[^\s{](?s:.*)/ | calls"
    else:
        opening, closing = (
            _literal(marker) if (token := marker_token(marker)) is None else f"<[{token}]>"
            for marker in (CALL_OPEN, CALL_CLOSE)
        )
        rules["rest"] = rf'"\n" call "\n" {closing}' + (
            rf' ("\n" {opening} "\n" call "\n" {closing})*' if several else ""
        )
        rules["calls"], rules["TEXT"] = f"{opening} rest", _ANY_TEXT
        # A marker that is a token ends the text by itself. One that is spelled out must be looked for.
        rules["lead" if marker_token(CALL_OPEN) is not None else "lead[lazy]"] = f"TEXT {opening}"
        free = "TEXT | lead rest"
    if output:
        rules["answer"] = _answer(output)
    rules["start"] = "calls" if toolbox.required else "calls | answer" if output else free
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _answer(output: OutputFormat) -> str:
    if output.kind == "json":
        return _json(output.value, lenient=output.lenient)
    if output.kind == "choice":
        # As one terminal: thousands of rules would be more than the parser takes.
        return f"CHOICE\nCHOICE: {' | '.join(map(_literal, output.value))}"
    (grammar,) = json.loads(LLMatcher.grammar_from_regex(output.value or "(?:)"))["grammars"]
    return str(grammar["lark_grammar"]).removeprefix("start: ")


def _arguments(function: Mapping[str, Any]) -> str:
    """Only a strict function is promised its whole schema, so only there is an unsupported keyword refused."""
    return _json(
        {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}, lenient=not function.get("strict")
    )


def _json(schema: Mapping[str, Any], **options: bool) -> str:
    return f"%json {json.dumps({'x-guidance': _ONE_LINE | options, **schema})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
