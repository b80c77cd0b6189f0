"""Hermes JSON, as Qwen2.5, Qwen3, SmolLM3 and Granite 4 write it.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

import json
from typing import Self

from foredraft.chat.formats.base import MarkedCalls
from foredraft.chat.fragments import FragmentReader, JsonReader
from foredraft.chat.grammar import Grammar
from foredraft.chat.json_calls import OBJECT_HEAD, JsonScanner, call_in_object, object_rule
from foredraft.chat.parsing import Attempt, Call, Functions
from foredraft.chat.tagged_calls import (
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    TagReader,
    TagScanner,
    call_in_tags,
)
from foredraft.chat.tools import Toolbox

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"

_OTHER_BODY = "<arg_key>"  # GLM's templates put tags of their own between the same markers


class _Attempt(Attempt):
    """Its first word says whether it is JSON or Qwen's tags."""

    opening = CALL_OPEN
    closing = CALL_CLOSE
    inner_markers = (FUNCTION_OPEN, FUNCTION_CLOSE, PARAMETER_OPEN, PARAMETER_CLOSE)

    def __init__(self) -> None:
        super().__init__()
        self._json: JsonScanner | None = None
        self._tags: TagScanner | None = None

    def takes(self, word: str) -> bool:
        if self._tags:
            return self._tags.takes(word)
        if self._json:
            return (self._json.quoted or word not in (CALL_OPEN, CALL_CLOSE)) and self._json.takes(word)
        if word == "{":
            self._json = JsonScanner()
        elif word == FUNCTION_OPEN:
            self._tags = TagScanner(CALL_OPEN, CALL_CLOSE)
        else:
            return word.isspace()
        return self.takes(word)

    @property
    def is_read_again(self) -> bool:
        return self._tags is None

    def readers(self, functions: Functions) -> list[FragmentReader]:
        return [JsonReader(OBJECT_HEAD, functions), TagReader(functions)]

    def calls(self, body: str, functions: Functions) -> list[Call]:
        return [call_in_tags(body, functions) if self._tags else call_in_object(json.loads(body))]


class Hermes(MarkedCalls):
    syntax = _Attempt
    call_markers = (CALL_OPEN, CALL_CLOSE, RESULT_OPEN, RESULT_CLOSE)

    @classmethod
    def recognised(cls, template: str) -> Self | None:
        return cls() if CALL_OPEN in template and _OTHER_BODY not in template else None

    def call_rule(self, grammar: Grammar, toolbox: Toolbox) -> str:
        call = object_rule(grammar, toolbox.callable_functions, "arguments")
        return f"EDGE? {call} EDGE? {grammar.marker(CALL_CLOSE)}"
