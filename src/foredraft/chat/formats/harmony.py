"""Harmony, as gpt-oss writes it. A reply is a row of messages, each with a header: a channel, and perhaps a recipient.

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>It rains.<|return|>
<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>

The `openai-harmony` package is not used: it downloads a vocabulary of its own, and so fails offline.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Self

from foredraft.chat.formats.base import ChatFormat
from foredraft.chat.fragments import Abandoned, JsonReader
from foredraft.chat.grammar import Grammar, literal
from foredraft.chat.json_calls import JsonScanner, names_by_arguments
from foredraft.chat.parsing import UNREADABLE, Call, Parser, Part, Text, Words, joined
from foredraft.chat.thinking import Thinking, Thought
from foredraft.chat.tools import Function, Message, Toolbox, as_json

_START, _END = "<|start|>", "<|end|>"
_CHANNEL, _CONSTRAIN, _MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
_NEXT_MESSAGE = f"{_END}{_START}assistant"
_THOUGHT = Thought(
    opening=f"{_CHANNEL}analysis{_MESSAGE}",
    closing=_NEXT_MESSAGE,
    markers=(_CHANNEL, _END),
    header_end=_MESSAGE,
    answer_header=f"{_CHANNEL}final{_MESSAGE}",
)
_NAMESPACE = "functions."
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)([^\s<]+)")  # before the channel or after it; the model itself is none
# What a header is made of. Its last word may be cut off.
_HEADER = re.compile(
    rf"(?:\s*(?:to=[^\s<{{]*|{re.escape(_CHANNEL)}(?:analysis|commentary|final|[a-z]*\Z)?"
    rf"|{re.escape(_CONSTRAIN)}|json(?=\s*[{{<]|\Z)))*"
)
_CALL_HEAD = re.compile(rf"{re.escape(_NAMESPACE)}(\S+)\s+\{{")  # the recipient, a space and the body
_BETWEEN_MESSAGES = "\n\n"


class _Parser:
    """Analysis is reasoning. The final message is content, and so is commentary that is addressed to nobody."""

    def __init__(self, thinking: Thinking, toolbox: Toolbox | None, *, fragments: bool = False) -> None:
        self._words = Words([_NEXT_MESSAGE, _MESSAGE])
        self._may_call = toolbox is not None
        self._streamed_names = {function["name"] for function in toolbox.functions} if toolbox and fragments else set()
        self._reader = JsonReader(_CALL_HEAD, ())
        self._in_header = thinking is Thinking.POSSIBLE
        self._kind: Literal["reasoning", "content"] = "reasoning" if thinking is Thinking.OPEN else "content"
        self._header = ""
        self._recipient = ""
        self._json = JsonScanner()
        self._held: list[str] = []  # a header, or the body of a message with a recipient
        self._kinds_begun: set[str] = set()
        self._gap = ""  # before this message's first word

    def feed(self, text: str, *, last: bool) -> list[Part]:
        words = self._words.feed(text, may_hold=True)
        if last and not self._words.held.startswith(_END):  # a reply may stop between two messages
            words += self._words.feed("", may_hold=False)
        parts = [part for word in words for part in self._read(word)]
        return joined([*parts, *(self._finish() if last else ())])

    def _read(self, word: str) -> Iterator[Part]:
        if self._in_header and word == _MESSAGE:
            self._begin("".join([*self._held, word]))
        elif word == _NEXT_MESSAGE and not self._json.quoted:
            yield from self._finish()
        elif self._in_header:
            self._held.append(word)
        elif self._recipient:
            self._json.takes(word)
            self._held.append(word)
            yield from self._reader.feed(word)
        else:
            yield self._text(word)

    def _begin(self, header: str) -> None:
        recipient = _RECIPIENT.search(header)
        self._header = header
        self._recipient = recipient[1] if recipient else ""
        self._reader = JsonReader(_CALL_HEAD, self._streamed_names)
        self._reader.feed(f"{self._recipient} ")
        self._kind = "reasoning" if f"{_CHANNEL}analysis" in header else "content"
        self._gap = _BETWEEN_MESSAGES if self._kind in self._kinds_begun else ""
        self._in_header = False
        self._held = []

    def _finish(self) -> Iterator[Part]:
        held = "".join(self._held)
        if self._in_header:
            held = self._past_unclosed_header(held)
        if call := self._call(held):
            yield call
        elif self._recipient:
            if self._reader.has_given:
                yield Abandoned()
            if not self._reader.is_in_string:  # or its fragments hold all of it
                yield self._text(self._header + held)
        elif held:
            yield self._text(held.lstrip() if self._header else held)
        self._in_header = True
        self._recipient = ""
        self._json = JsonScanner()
        self._held = []

    def _past_unclosed_header(self, message: str) -> str:
        """A model may leave out a header, or the marker that ends it. Then what is no part of one is the body."""
        header = next(_HEADER.finditer(message))[0]
        body = message.removeprefix(header)
        if not body.strip():
            return ""
        # Stray words in any other channel would spoil the answer that follows them.
        is_stray = _CHANNEL in header and f"{_CHANNEL}final" not in header and not _RECIPIENT.search(header)
        self._begin(_THOUGHT.opening if is_stray else header)
        return body

    def _call(self, body: str) -> Call | None:
        if self._may_call and self._recipient.startswith(_NAMESPACE):
            with suppress(*UNREADABLE):
                return Call.of(self._recipient.removeprefix(_NAMESPACE), json.loads(body))
        return None

    def _text(self, text: str) -> Text:
        text = self._gap + text
        self._gap = ""
        self._kinds_begun.add(self._kind)
        return Text(self._kind, text)


@dataclass(frozen=True, kw_only=True)
class Harmony(ChatFormat):
    thought: Thought = _THOUGHT

    call_markers = (_START, _CONSTRAIN, _MESSAGE)
    end_markers = ("<|return|>", "<|call|>")
    efforts = ("low", "medium", "high")
    always_thinks = True
    drops_begun_thought = True
    one_call_per_turn = True

    @classmethod
    def recognised(cls, template: str) -> Self | None:
        return cls() if _CHANNEL in template and _MESSAGE in template else None

    @property
    def kept_markers(self) -> tuple[str, ...]:
        return ()  # they are those of turns

    def parser(
        self, thinking: Thinking, toolbox: Toolbox | None, *, continued: bool = False, fragments: bool = False
    ) -> Parser:
        return _Parser(thinking, toolbox, fragments=fragments)

    def reply_rule(self, grammar: Grammar, toolbox: Toolbox | None, answer: str | None) -> str:
        """A call ends the reply, so there is never more than one."""
        channel, constrain, message = map(grammar.marker, (_CHANNEL, _CONSTRAIN, _MESSAGE))
        header_end = grammar.rule(f'(" json" | " "? {constrain} " "? "json")? {message}')
        final = f'{channel} "final" {header_end} {answer or "TEXT"}'
        if toolbox is None:
            return final
        calls = []
        for arguments, names in names_by_arguments(grammar, toolbox.callable_functions).items():
            recipient = grammar.terminal(*(literal(f" to={_NAMESPACE}{name}") for name in names))
            named = f'{channel} ("commentary" | "analysis")'
            calls.append(f"({recipient} {named} | {named} {recipient}) {header_end} EDGE? {arguments} EDGE?")
        call = grammar.rule(*calls)
        if toolbox.required:
            return call
        if answer:
            return f"{call} | {final}"
        preamble = f'{channel} "commentary" {message} {grammar.through(_END)} {grammar.marker(_START)} "assistant"'
        return f"({preamble})* ({call} | {final})"

    def history(self, turns: Sequence[Message]) -> Sequence[Message]:
        return [each for turn in turns for each in (_parted(turn) if turn["role"] == "assistant" else [turn])]

    def declared(self, function: Function) -> Function:
        listed = {**function, "description": function.get("description") or ""}
        parameters = function.get("parameters")
        if isinstance(parameters, Mapping) and isinstance(parameters.get("properties"), Mapping):
            properties = {key: _with_spelled_default(schema) for key, schema in parameters["properties"].items()}
            listed["parameters"] = {**parameters, "properties": properties}
        return listed

    def mended(self, prompt: str) -> str:
        """Text that leads up to a call is commentary, which the template has no way to write."""
        messages = prompt.split(_NEXT_MESSAGE)
        for index, (message, following) in enumerate(itertools.pairwise(list(messages))):
            leads_up = _END not in message and following.startswith((" to=", _THOUGHT.opening))
            if leads_up and message.startswith(_THOUGHT.answer_header):
                messages[index] = f"{_CHANNEL}commentary{_MESSAGE}{message.removeprefix(_THOUGHT.answer_header)}"
        return _NEXT_MESSAGE.join(messages)


def _with_spelled_default(schema: object) -> object:
    """Beside alternatives, its template fails on a default that is no string."""
    if not isinstance(schema, Mapping) or isinstance(schema.get("default", ""), str):
        return schema
    return {**schema, "default": as_json(schema["default"])} if schema.get("enum") or schema.get("oneOf") else schema


def _parted(turn: Message) -> Iterator[Message]:
    """Its template reads reasoning from `thinking`, refuses it in the content, and takes text beside a call for it."""
    thinking = turn.get("thinking") or turn.get("reasoning_content")
    content = turn["content"]
    if isinstance(content, str) and content.startswith(_CHANNEL):  # a reply as Python and the terminal give it
        parts = _Parser(Thinking.POSSIBLE, None).feed(content, last=True)
        texts = [part for part in parts if isinstance(part, Text)]
        thinking = thinking or "".join(text for kind, text in texts if kind == "reasoning")
        content = "".join(text for kind, text in texts if kind == "content")
    if content and "tool_calls" in turn:
        yield {"role": "assistant", "content": content}
        content = ""
    fields = {key: value for key, value in turn.items() if key != "thinking"}
    yield fields | {"content": content} | ({"thinking": thinking} if thinking else {})
