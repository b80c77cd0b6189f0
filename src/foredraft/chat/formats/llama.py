"""Llama 3: an answer that is wholly calls in JSON, with no marker.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

import json
import re
from typing import Self

from foredraft.chat.formats.base import MarkedCalls
from foredraft.chat.grammar import Grammar
from foredraft.chat.json_calls import call_in_object, object_rule
from foredraft.chat.parsing import Attempt, Call, Functions
from foredraft.chat.tools import Toolbox

_PYTHON_TAG = "<|python_tag|>"  # Llama 3.1 may write it before a call
_SIGNS = ("ipython", "python_tag")
_BETWEEN_CALLS = re.compile(r"[; \n]*")
_NOT_A_CALL = r"/\s*[^\s{](?s:.*)/"


class _Attempt(Attempt):
    """It has no fragments: until the reply ends, more words may show it to be an answer."""

    opening = ""

    def takes(self, word: str) -> bool:
        return True

    def calls(self, body: str, functions: Functions) -> list[Call]:
        """Only a known name tells a call from an answer in JSON."""
        calls = []
        place = 0
        while place < len(body):
            value, end = json.JSONDecoder().raw_decode(body, place)
            calls.append(call_in_object(value))
            place = next(_BETWEEN_CALLS.finditer(body, end)).end()
        if any(call.name not in functions for call in calls):
            raise ValueError("it is not among the tools")
        return calls


class Llama(MarkedCalls):
    syntax = _Attempt
    hidden_markers = (_PYTHON_TAG,)
    one_call_per_turn = True

    @classmethod
    def recognised(cls, template: str) -> Self | None:
        return cls() if any(sign in template for sign in _SIGNS) else None

    def call_rule(self, grammar: Grammar, toolbox: Toolbox) -> str:
        return object_rule(grammar, toolbox.callable_functions, "parameters")

    def reply_rule(self, grammar: Grammar, toolbox: Toolbox | None, answer: str | None) -> str:
        if toolbox is None:
            return answer or "TEXT"
        tag = f"{grammar.marker(_PYTHON_TAG)}?" if _PYTHON_TAG in grammar.marker_tokens else ""
        call = self.call_rule(grammar, toolbox)
        more = f'(";" EDGE? {call})*' if toolbox.parallel else ""
        calls = f"{tag} EDGE? {call} {more} EDGE?"
        return calls if toolbox.required else f"{calls} | {answer or _NOT_A_CALL}"
