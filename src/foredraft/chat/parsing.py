"""Parts a reply's text into reasoning, content and tool calls. How the text is cut into pieces changes nothing."""

import itertools
import json
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from foredraft.chat.fragments import Abandoned, Fragment, FragmentReader
from foredraft.chat.thinking import Thinking, Thought
from foredraft.chat.tools import Toolbox

UNREADABLE = (ValueError, RecursionError)
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # with their JSON

Functions = Mapping[str, Mapping[str, Any]]  # by name


class Text(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


class Call(NamedTuple):
    name: str
    arguments: str

    @classmethod
    def of(cls, name: object, arguments: object) -> "Call":
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("a call has a name, and an object of arguments")
        return cls(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


Part = Text | Call | Fragment | Abandoned


class Parser(Protocol):
    def feed(self, text: str, *, last: bool) -> list[Part]: ...


class Words:
    """Cuts text into markers, whitespace, single quotes, backslashes and brackets, and runs of anything else."""

    def __init__(self, markers: Iterable[str]) -> None:
        """Each begins with an angle bracket or a square one."""
        markers = list(filter(None, markers))
        self.held = ""  # what may be the beginning of a marker
        self._longest = max(map(len, markers))
        self._beginnings = {marker[:size] for marker in markers for size in range(1, len(marker))}
        self._word = re.compile("|".join([*map(re.escape, markers), r"\s+", r'[^\s<"\\\[\]{}]+', "."]))

    def feed(self, text: str, *, may_hold: bool) -> list[str]:
        text = self.held + text
        endings = (text[-size:] for size in range(min(len(text), self._longest), 0, -1))
        self.held = next(filter(self._beginnings.__contains__, endings), "") if may_hold else ""
        return self._word.findall(text.removesuffix(self.held))


class Attempt(ABC):
    """The words after an opening marker. It finds where a call would end, since an argument may hold a marker."""

    opening: ClassVar[str]  # with none, the calls are JSON that makes up the whole answer
    closing: ClassVar[str] = ""
    inner_markers: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self.words: list[str] = []

    @abstractmethod
    def takes(self, word: str) -> bool:
        """Whether the next word belongs to it."""

    @abstractmethod
    def calls(self, body: str, functions: Functions) -> list[Call]:
        """Raises one of `UNREADABLE` if there are none."""

    def readers(self, functions: Functions) -> list[FragmentReader]:
        """One for each way to write the call. With none, it comes only whole."""
        return []

    def may_end_before(self, word: str) -> bool:
        return word == self.closing

    @property
    def is_read_again(self) -> bool:
        """Whether its words are, if it fails. A stray quote can hide later calls.

        Where one mark both opens and closes strings, an attempt that begins inside another's string stays out of step
        with it until one of them ends, so only a few cover any word. Without such a bound the work would be quadratic.
        """
        return True


class ReplyParser:
    """A call comes once it is known to be one. What only looked like one stays content.

    Calls inside the reasoning count only if the reply ends on them, so they have no fragments.

    Whitespace next to a marker belongs to neither side. What is held back is not looked at again until it is
    decided, so a reply costs time in proportion to its length.
    """

    def __init__(
        self,
        thought: Thought,
        syntax: type[Attempt],
        thinking: Thinking,
        toolbox: Toolbox | None,
        *,
        continued: bool,
        fragments: bool,
    ) -> None:
        """A `continued` reply goes on from the client's own words, so its first space counts."""
        self._thought = thought
        self._thinking = thinking
        self._functions = {function["name"]: function for function in toolbox.functions} if toolbox else {}
        self._syntax = syntax if toolbox else None  # while a call may come
        self._words = Words([thought.opening, thought.closing, syntax.opening, syntax.closing, *syntax.inner_markers])
        self._unread: deque[str] = deque()
        self._held: list[str] = []  # whitespace that a marker may follow
        self._attempt: Attempt | None = None
        self._gives_fragments = fragments
        self._readers: list[FragmentReader] = []  # of the attempt
        self._calls_in_thought: list[Call] = []  # their text is held
        self._after_marker = thinking is Thinking.OPEN and not continued

    def feed(self, text: str, *, last: bool) -> list[Part]:
        self._unread += self._words.feed(text, may_hold=not (last or self._plain))
        return joined(self._parts(last))

    @property
    def _plain(self) -> bool:
        """Whether no marker can come any more."""
        return self._thinking is Thinking.OVER and self._syntax is None and self._attempt is None

    def _parts(self, last: bool) -> Iterator[Part]:
        while self._unread or (last and self._attempt):
            if not self._attempt:
                yield from self._read(self._unread.popleft())
            elif self._unread and not self._ends_thinking(self._unread[0]) and self._attempt.takes(self._unread[0]):
                self._attempt.words.append(self._unread.popleft())
                for reader in self._readers:
                    yield from reader.feed(self._attempt.words[-1])
            else:
                yield from self._decide(self._attempt)
        if last and self._calls_in_thought:
            yield from self._calls_in_thought
        elif self._held and (last or self._plain):
            yield self._release()

    def _ends_thinking(self, word: str) -> bool:
        return self._thinking is Thinking.OPEN and word == self._thought.closing

    def _read(self, word: str) -> Iterator[Text]:
        if word.isspace():
            if not self._after_marker:
                self._held.append(word)
        elif self._thinking is Thinking.POSSIBLE and word == self._thought.opening:
            self._thinking = Thinking.OPEN
            self._pass_marker()
        elif self._ends_thinking(word):
            if self._calls_in_thought:
                yield Text("reasoning", self._release().text.rstrip())
            self._thinking = Thinking.OVER
            self._pass_marker()
        else:
            if self._thinking is Thinking.POSSIBLE:
                self._thinking = Thinking.OVER
            self._attempt = self._attempt_at(word)
            if self._attempt is None:
                yield self._release(word)
            elif self._gives_fragments and self._thinking is Thinking.OVER:
                self._readers = self._attempt.readers(self._functions)

    def _attempt_at(self, word: str) -> Attempt | None:
        syntax = self._syntax
        if syntax and word == syntax.opening:
            return syntax()
        if syntax and not syntax.opening and self._thinking is Thinking.OVER:
            self._syntax = None  # only the answer's first word can begin them
            if word == "{":
                self._unread.appendleft(word)
                return syntax()
        return None

    def _pass_marker(self) -> None:
        self._held = []
        self._after_marker = True

    def _release(self, *words: str) -> Text:
        text = "".join([*self._held, *words])
        self._held = []
        self._calls_in_thought = []
        self._after_marker = False
        return Text("reasoning" if self._thinking is Thinking.OPEN else "content", text)

    def _decide(self, attempt: Attempt) -> Iterator[Part]:
        self._attempt = None
        readers, self._readers = self._readers, []
        calls: list[Call] = []
        if not self._unread or attempt.may_end_before(self._unread[0]):  # a model may end its turn without the marker
            with suppress(*UNREADABLE):
                calls = attempt.calls("".join(attempt.words).strip(), self._functions)
        if not calls and any(reader.has_given for reader in readers):
            yield Abandoned()
            if not self._unread and any(reader.is_in_string for reader in readers):  # its fragments hold all of it
                self._pass_marker()
                return
        if not calls:
            while attempt.words and (attempt.is_read_again or attempt.words[-1].isspace()):
                self._unread.appendleft(attempt.words.pop())
            yield self._release(attempt.opening, *attempt.words)
            return
        if self._unread and self._unread[0] == attempt.closing:
            attempt.words.append(self._unread.popleft())
        if self._thinking is Thinking.OPEN:
            self._calls_in_thought += calls
            self._held += [attempt.opening, *attempt.words]
            self._after_marker = False
        else:
            self._pass_marker()
            yield from calls


def joined(parts: Iterable[Part]) -> list[Part]:
    """With neighbouring texts of one kind as one, and neighbouring fragments too."""
    whole: list[Part] = []
    for _, run in itertools.groupby(parts, lambda part: part.kind if isinstance(part, Text) else type(part)):
        first, *others = alike = list(run)
        if others and isinstance(first, Text | Fragment):
            whole.append(first._replace(text="".join(part.text for part in alike if isinstance(part, Text | Fragment))))
        else:
            whole += alike
    return whole
