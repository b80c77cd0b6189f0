"""Flags that say what a reply must be like, and the files that they name."""

import json
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from foredraft.core.errors import OptionError
from foredraft.core.text_files import decode_text

if TYPE_CHECKING:
    from foredraft.prompts import Prompt
    from foredraft.tasks.options import ReplyOptions

_MOST_FILE_BYTES = 32 << 20  # as in a request's body
_INLINE_ADVICE = "put it in single quotes, with double ones inside, or in a file"
_FILE_ADVICE = "it takes no comments, Markdown fences, single quotes or comma before a closing bracket"
_INLINE_JSON = re.compile(r"\s*['{\[]")
_INLINE_GRAMMAR = re.compile(r".*(::=|\bstart\s*:)", re.DOTALL)


@dataclass
class FormatOptions:
    system: Annotated[str | None, Option("--system", "--system-prompt", help="A system message.")] = None
    schema: Annotated[
        str | None,
        Option("--schema", "--json-schema", metavar="FILE", help="Reply in JSON of this schema: a file, or its text."),
    ] = None
    regex: Annotated[str | None, Option(help="Reply with a match of this regular expression.")] = None
    choice: Annotated[list[str] | None, Option(help="Reply with one of these. Repeatable.")] = None
    grammar: Annotated[
        str | None, Option(metavar="FILE", help="Reply in this grammar, in GBNF or Lark: a file, or its text.")
    ] = None
    thinking_token_budget: Annotated[int | None, Option(min=0, help="The most tokens of reasoning.")] = None

    def keywords(self) -> dict[str, Any]:
        """Those of `LLM.chat`, with what the files hold. A pipe can be read only once, so they are kept."""
        return dict(self._keywords)

    @cached_property
    def _keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self._values().items() if value is not None}

    def _values(self) -> dict[str, Any]:
        return {
            "schema": None if self.schema is None else _json("--schema", self.schema),
            "regex": self.regex,
            "choices": self.choice or None,
            "grammar": None if self.grammar is None else _grammar(self.grammar),
            "thinking_token_budget": self.thinking_token_budget,
        }

    def options(self) -> "ReplyOptions":
        from foredraft.tasks.options import ReplyOptions

        return ReplyOptions.of(self.keywords())


@dataclass
class AbilityOptions(FormatOptions):
    tools: Annotated[
        str | None, Option(metavar="FILE", help="OpenAI's list of tools, in JSON: a file, or its text.")
    ] = None
    tool_choice: Annotated[str | None, Option(help="auto, none, required or a function's name. [default: auto]")] = None
    logprobs: Annotated[
        int | None, Option(min=0, help="Give each token's logprob and this many alternatives, with --json.")
    ] = None
    prediction: Annotated[
        Path | None, Option(metavar="FILE", help="Text that the reply will largely repeat, to draft from.")
    ] = None

    def check(self, *, raw: bool, as_json: bool) -> None:
        if raw and (self.system is not None or self.tools is not None or self.thinking_token_budget is not None):
            raise OptionError("--system, --tools and --thinking-token-budget need the chat template; leave --raw out")
        if self.logprobs is not None and not as_json:
            raise OptionError("--logprobs has no place in plain text; add --json")

    def with_system(self, prompt: "Prompt") -> "Prompt":
        """A record's own system message goes before the flag."""
        if self.system is None or str(prompt.messages[0].get("role")).strip().lower() in ("system", "developer"):
            return prompt
        return replace(prompt, messages=[{"role": "system", "content": self.system}, *prompt.messages])

    def _values(self) -> dict[str, Any]:
        return super()._values() | {
            "tools": None if self.tools is None else _tools(self.tools),
            "tool_choice": self.tool_choice,
            "logprobs": self.logprobs,
            "prediction": None if self.prediction is None else _read("--prediction", os.fspath(self.prediction)),
        }


def _read(flag: str, name: str) -> str:
    try:
        with open(os.path.expanduser(name), "rb") as file:
            content = file.read(_MOST_FILE_BYTES + 1)
    except OSError as error:
        raise OptionError(f"{flag}: the file {name} cannot be read: {error.strerror}") from error
    if len(content) > _MOST_FILE_BYTES:
        raise OptionError(f"{flag}: {name} has more than {_MOST_FILE_BYTES:,} bytes; is it the right file?")
    return decode_text(content, name)


def _json(flag: str, given: str) -> Any:
    is_inline = bool(_INLINE_JSON.match(given)) and not os.path.exists(given)
    text, source = (given, flag) if is_inline else (_read(flag, given), given)
    if not text.strip():
        raise OptionError(f"{source} is empty; give {flag} a file of JSON")
    try:
        value = json.loads(text, object_pairs_hook=_object, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        advice = _INLINE_ADVICE if is_inline else _FILE_ADVICE
        place = f"line {error.lineno}, column {error.colno}"
        raise OptionError(f"{source}, {place}: this is not JSON ({error.msg}); {advice}") from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{source}: this JSON cannot be used ({error})") from None
    if value is None:
        raise OptionError(f"{source} holds only null; give {flag} a JSON object")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f'"{key}" is given twice in one object')
    return fields


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no number in JSON")


def _tools(given: str) -> Any:
    """A file may hold the list, one tool, or the list under its key in a request."""
    value = _json("--tools", given)
    return value.get("tools", [value]) if isinstance(value, dict) else value


def _grammar(given: str) -> str:
    is_inline = _INLINE_GRAMMAR.match(given) and not os.path.exists(given)
    return given if is_inline else re.sub(r"\r\n?", "\n", _read("--grammar", given))
