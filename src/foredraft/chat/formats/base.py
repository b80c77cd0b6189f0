"""What the rest of Foredraft asks of a chat format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from foredraft.chat.formats.think_tags import THINK_TAGS
from foredraft.chat.grammar import Grammar
from foredraft.chat.parsing import Attempt, Parser, ReplyParser
from foredraft.chat.thinking import Thinking, Thought
from foredraft.chat.tools import Function, Message, Toolbox


@dataclass(frozen=True, kw_only=True)
class ChatFormat(ABC):
    """It holds no state, and travels from the engine's process to the front, where replies are parsed."""

    thought: Thought = THINK_TAGS

    call_markers: ClassVar[tuple[str, ...]] = ()  # the control tokens of calls and results
    hidden_markers: ClassVar[tuple[str, ...]] = ()  # those that its grammar takes, and that no reply shows
    end_markers: ClassVar[tuple[str, ...]] = ()  # they end a reply, even if the model's config forgets them
    efforts: ClassVar[tuple[str, ...]] = ()  # the levels that the model knows, if its template would take any
    always_thinks: ClassVar[bool] = False  # although its template does not show it
    drops_begun_thought: ClassVar[bool] = False  # its template keeps none in a message's content
    escapes_strings: ClassVar[bool] = True  # in its calls, as JSON does
    one_call_per_turn: ClassVar[bool] = False  # its template takes no more

    @classmethod
    @abstractmethod
    def recognised(cls, template: str) -> Self | None:
        """The format, if a chat template with this source is written in it."""

    @abstractmethod
    def parser(
        self, thinking: Thinking, toolbox: Toolbox | None, *, continued: bool = False, fragments: bool = False
    ) -> Parser:
        """For one reply. With `fragments`, it also gives a call's arguments as they are written, where it can."""

    @abstractmethod
    def reply_rule(self, grammar: Grammar, toolbox: Toolbox | None, answer: str | None) -> str:
        """What follows the reasoning. Unless a call is required, that may be the rule `answer`, or else free text."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The control tokens that a reply's text shows."""
        return (*self.thought.markers, *self.call_markers)

    @property
    def kept_markers(self) -> tuple[str, ...]:
        """Those that stay control tokens in an assistant's or a system's message. None of them can end a turn."""
        return self.markers

    @property
    def call_opening(self) -> str:
        """The marker that begins a call, in the answer or in a thought, if there is one."""
        return ""

    @property
    def call_ending(self) -> str:
        """What such a call's text ends with."""
        return ""

    def history(self, turns: Sequence[Message]) -> Sequence[Message]:
        """The turns with the fields that its templates read. Their text is not yet escaped."""
        return turns

    def declared(self, function: Function) -> Function:
        """A tool as its templates can list it."""
        return function

    def mended(self, prompt: str) -> str:
        """What its templates cannot be given to write. No message's text spells a control token at this point."""
        return prompt


class MarkedCalls(ChatFormat):
    """A format whose reply is a thought, and then text with calls."""

    syntax: ClassVar[type[Attempt]]

    @abstractmethod
    def call_rule(self, grammar: Grammar, toolbox: Toolbox) -> str:
        """What follows one opening marker."""

    def parser(
        self, thinking: Thinking, toolbox: Toolbox | None, *, continued: bool = False, fragments: bool = False
    ) -> Parser:
        return ReplyParser(self.thought, self.syntax, thinking, toolbox, continued=continued, fragments=fragments)

    def reply_rule(self, grammar: Grammar, toolbox: Toolbox | None, answer: str | None) -> str:
        if toolbox is None:
            return answer or "TEXT"
        opening = grammar.marker(self.call_opening)
        call = grammar.rule(f"{self.call_rule(grammar, toolbox)} EDGE?")
        rest = grammar.rule(f"{call} ({opening} {call})*") if toolbox.parallel else call
        calls = f"EDGE? {opening} {rest}"
        if toolbox.required:
            return calls
        return f"{calls} | {answer}" if answer else f"TEXT | {grammar.through(self.call_opening)} {rest}"

    @property
    def call_opening(self) -> str:
        return self.syntax.opening

    @property
    def call_ending(self) -> str:
        return self.syntax.closing
