"""From an output format and a choice of tools to one grammar, in the model's chat format."""

import json

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from foredraft.chat.formats.base import ChatFormat
from foredraft.chat.grammar import Grammar, literal
from foredraft.chat.tools import Toolbox
from foredraft.core.errors import OptionError
from foredraft.tasks.task import OutputFormat


def reply_grammar(
    grammar: Grammar, form: ChatFormat | None, toolbox: Toolbox | None, output: OutputFormat | None
) -> str:
    """Unless a call is required, the reply may be an answer instead: free text, or in the `output` format.

    The continuation of a raw prompt has no `form`.
    """
    answer = _answer(grammar, output) if output else None
    return grammar.text(form.reply_rule(grammar, toolbox, answer) if form else answer or "TEXT")


def _answer(grammar: Grammar, output: OutputFormat) -> str:
    if output.kind == "json":
        return grammar.rule(f"EDGE? {grammar.json(output.value, lenient=output.lenient)} EDGE?")
    if output.kind == "choice":
        # As one terminal: thousands of rules would be more than the parser takes.
        return grammar.terminal(*map(literal, output.value))
    if output.kind == "grammar":
        return grammar.rule(f"%lark {{\n{_lark(output.value)}\n}}")
    (regex,) = json.loads(LLMatcher.grammar_from_regex(output.value or "(?:)"))["grammars"]
    return grammar.rule(str(regex["lark_grammar"]).removeprefix("start: "))


def _lark(text: str) -> str:
    try:
        return any_to_lark(text)
    except Exception as error:  # the converter raises plain Exception
        raise OptionError(f"it is neither llama.cpp's GBNF nor Lark ({error})") from None
