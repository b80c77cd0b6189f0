"""The matcher that holds a reply to its output format and its choice of tools."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher

from foredraft.chat.formats.base import ChatFormat
from foredraft.chat.grammar import Grammar
from foredraft.chat.tools import Function, Toolbox, parameters_of
from foredraft.core.errors import OptionError
from foredraft.sampling.guide import Lexicon
from foredraft.tasks.errors import naming
from foredraft.tasks.grammars import reply_grammar
from foredraft.tasks.json_schemas import enforceable, spelled_out
from foredraft.tasks.lark_patterns import lark_pattern
from foredraft.tasks.task import OutputFormat

_MOST_PATTERN_CHARACTERS = 2_000_000  # for all of a request's Lark grammars


class Constraints:
    def __init__(self, lexicon: Lexicon, form: ChatFormat | None, proceed: Callable[[], None]) -> None:
        """`proceed` is called between compilations, and raises if the request is no longer wanted."""
        self._lexicon = lexicon
        self._form = form
        self._proceed = proceed

    def for_output(self, output: OutputFormat) -> tuple[LLMatcher, OutputFormat]:
        """The matcher, and the format as far as it is enforced."""
        with naming(output.param):
            if output.lenient:
                output = replace(output, value=spelled_out(output.value))
                with suppress(OptionError):
                    return self._compile(None, output), output
                output = replace(output, value=enforceable(output.value, self._proceed, forgiving=False))
            return self._compile(None, output), output

    def for_tools(self, toolbox: Toolbox, output: OutputFormat | None) -> LLMatcher:
        with naming("tools"):
            functions = [_as_enforced(function, toolbox.grammars) for function in toolbox.callable_functions]
            with suppress(OptionError):
                return self._compile_calls(replace(toolbox, functions=functions), output)
            functions = [self._enforceable(function) for function in functions]
            return self._compile_calls(replace(toolbox, functions=functions), output)

    def past_header(self, matcher: LLMatcher, header: str) -> LLMatcher:
        """For a prompt that ends inside the answer's message, in a format with headers."""
        tokens = self._lexicon.spell(header.encode())
        if matcher.try_consume_tokens(tokens) < len(tokens):
            raise OptionError("the final message begins an answer, and this model cannot go on from it to a call")
        return matcher

    def continued(self, matcher: LLMatcher, begun: str) -> LLMatcher:
        """After the part of the answer that the request wrote itself. Words that only lead up to it are passed over."""
        call_opening = self._form.call_opening if self._form else ""
        openings = [opening for opening in (call_opening, "{", "[") if opening and opening in begun]
        for start in (0, *sorted(map(begun.find, openings))):
            after = matcher.deep_copy()
            tokens = self._lexicon.spell(begun[start:].encode())
            if after.try_consume_tokens(tokens) == len(tokens):
                return after
        if any(matcher.validate_tokens(self._lexicon.spell(opening.encode())) for opening in openings):
            raise OptionError("the final message begins an answer that does not fit the format; mend it")
        return matcher

    def _enforceable(self, function: Function) -> Function:
        """A function that is not strict takes any object only if its schema is beyond a grammar as a whole."""
        try:
            self._compile(Toolbox(functions=[function], required=True), None)
        except OptionError as error:
            if function.get("strict"):
                raise OptionError(f"the parameters of {function['name']} cannot be enforced: {error}") from error
            function = _taking(function, enforceable(function["parameters"], self._proceed, forgiving=True))
            try:
                self._compile(Toolbox(functions=[function], required=True), None)
            except OptionError:
                return _taking(function, {"type": "object"})
        return function

    def _compile(self, toolbox: Toolbox | None, output: OutputFormat | None, *, any_order: bool = False) -> LLMatcher:
        self._proceed()
        grammar = Grammar(self._lexicon.marker_tokens, any_order=any_order)
        return self._lexicon.compile(reply_grammar(grammar, self._form, toolbox, output))

    def _compile_calls(self, toolbox: Toolbox, output: OutputFormat | None) -> LLMatcher:
        """Arguments in any order take a larger grammar, and a value for each that can be written."""
        with suppress(OptionError):
            return self._compile(toolbox, output, any_order=True)
        return self._compile(toolbox, output)


def _as_enforced(function: Function, grammars: Mapping[str, str]) -> Function:
    parameters = parameters_of(function)
    if (grammar := grammars.get(function["name"])) is None:
        return function if function.get("strict") else _taking(function, spelled_out(parameters))
    try:
        pattern = lark_pattern(grammar, _MOST_PATTERN_CHARACTERS // len(grammars))
    except OptionError as error:
        raise OptionError(f"the grammar of {function['name']} cannot be enforced: {error}") from error
    text = {"type": "string", "contentMediaType": "text/plain", "pattern": pattern}
    properties = dict.fromkeys(parameters["properties"], text)
    return _taking({**function, "strict": True}, parameters | {"properties": properties})


def _taking(function: Function, parameters: Mapping[str, Any]) -> Function:
    return {**function, "parameters": parameters}
