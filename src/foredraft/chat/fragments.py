"""A call's arguments as JSON, while the model is still writing them.

What is given out cannot be taken back. So it is always the beginning of a JSON object, spelled as the whole call will
be, and it always ends inside a string: a client that mends half a call then sees that this value is not whole. At
anything unusual a reader just stops, and the rest comes when the call's own parser has read it all.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import ClassVar, NamedTuple

_LONGEST_HEAD = 300
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
_WHOLE_ESCAPE = re.compile(r"\\[^ux]|\\x..|\\u(?![dD][89abAB])....|\\u....\\u....", re.DOTALL)
_CLOSERS = {"{": "}", "[": "]"}


class Fragment(NamedTuple):
    """More of the arguments of the call that is being written. A `Call` or `Abandoned` follows the last one."""

    name: str
    text: str


class Abandoned(NamedTuple):
    """The fragments before it were cut off, or came to no call."""


class JsonWriter:
    """Raises `ValueError` at whatever JSON has no place for."""

    def __init__(self) -> None:
        self.in_string = False
        self.ready: list[str] = []
        self._held = ["{"]
        self._closers = ["}"]
        self._expected = "key"
        self._may_close = True

    @property
    def expects_key(self) -> bool:
        return self._expected == "key"

    def sign(self, sign: str) -> None:
        if sign in _CLOSERS:
            self._put("value", sign, then="key" if sign == "{" else "value")
            self._closers.append(_CLOSERS[sign])
            self._may_close = True
        elif sign == ",":
            self._put(",", ", ", then="key" if self._closers[-1] == "}" else "value")
        elif sign == ":":
            self._put(":", ": ", then="value")
        elif self._may_close and len(self._closers) > 1 and sign == self._closers.pop():
            self._put(self._expected, sign, then=",")
        else:
            raise ValueError("the arguments are over")

    def key(self, key: str) -> None:
        self._put("key", _spelled(key), then=":")

    def value(self, value: object) -> None:
        self._put("value", _spelled(value), then=",")

    def open_string(self) -> None:
        self._put("value", '"', then=",")
        self.ready += self._held
        self._held = []
        self.in_string = True

    def text(self, text: str) -> None:
        self.ready.append(_spelled(text)[1:-1])

    def close_string(self) -> None:
        self._held.append('"')
        self.in_string = False

    def _put(self, kind: str, text: str, then: str) -> None:
        if kind != self._expected:
            raise ValueError(f"a {self._expected} is missing")
        self._held.append(text)
        self._expected = then
        self._may_close = then == ","


def _spelled(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


class FragmentReader(ABC):
    """Reads the words of one call. It gives nothing unless the call names one of the functions."""

    markers: ClassVar[tuple[str, ...]] = ()  # the words that it does not read letter by letter

    def __init__(self, head: re.Pattern[str], names: Collection[str]) -> None:
        """`head` matches all that comes before the first argument, and its group is the name."""
        self.name: str | None = None
        self.has_given = False
        self._json = JsonWriter()
        self._head_pattern = head
        self._head = ""
        self._names = names
        self._has_stopped = False

    @property
    def is_in_string(self) -> bool:
        return self._json.in_string and not self._has_stopped

    def feed(self, word: str) -> list[Fragment]:
        if self._has_stopped:
            return []
        try:
            for letter in [word] if word in self.markers else word:
                if self.name is None:
                    self._read_head(letter)
                else:
                    self._read(letter)
        except (ValueError, RecursionError):
            self._has_stopped = True
        text = "".join(self._json.ready)
        self._json.ready.clear()
        self.has_given |= bool(text)
        return [Fragment(self.name, text)] if self.name and text else []

    def _read_head(self, letter: str) -> None:
        self._head += letter
        if len(self._head) > _LONGEST_HEAD:
            raise ValueError("it does not begin as a call does")
        if letter in "{(>" and (head := self._head_pattern.fullmatch(self._head)):
            if head[1] not in self._names:
                raise ValueError("it is not among the tools")
            self.name = head[1]

    @abstractmethod
    def _read(self, letter: str) -> None:
        """Raises `ValueError` to stop."""


class JsonReader(FragmentReader):
    """Also for the notations that differ from JSON only in their signs, quotes and constants."""

    signs: ClassVar[Mapping[str, str]] = {sign: sign for sign in "{}[],:"}
    quotes: ClassVar[tuple[str, ...]] = ('"',)
    constants: ClassVar[Mapping[str, str]] = {}
    has_bare_keys: ClassVar[bool] = False
    has_escapes: ClassVar[bool] = True
    has_raw_lines: ClassVar[bool] = False  # whether a string may hold a control character as it is

    def __init__(self, head: re.Pattern[str], names: Collection[str]) -> None:
        super().__init__(head, names)
        self._quote = ""
        self._escape = ""
        self._letters: list[str] = []  # of a key, a number or a constant

    def unescaped(self, escape: str) -> str:
        return str(json.loads(f'"{escape}"'))

    def _read(self, letter: str) -> None:
        if self._quote:
            self._read_quoted(letter)
        elif letter in self.signs:
            self._end_bare_word()
            self._json.sign(self.signs[letter])
        elif letter in self.quotes:
            self._end_bare_word()
            self._quote = letter
            if not self._json.expects_key:
                self._json.open_string()
        else:
            self._letters.append(letter)

    def _read_quoted(self, letter: str) -> None:
        if self._escape or (letter == "\\" and self.has_escapes):
            self._escape += letter
            if _WHOLE_ESCAPE.fullmatch(self._escape):
                self._add(self.unescaped(self._escape))
                self._escape = ""
            elif len(self._escape) > _LONGEST_ESCAPE:
                raise ValueError("it has half of a surrogate pair")
        elif letter < " " and not self.has_raw_lines:
            raise ValueError("it has a control character")
        elif letter != self._quote:
            self._add(letter)
        else:
            self._quote = ""
            if self._json.in_string:
                self._json.close_string()
            else:
                self._json.key(self._taken())

    def _add(self, text: str) -> None:
        if self._json.in_string:
            self._json.text(text)
        else:
            self._letters.append(text)

    def _end_bare_word(self) -> None:
        word = self._taken().strip()
        if word and self._json.expects_key and self.has_bare_keys:
            self._json.key(word)
        elif word:
            self._json.value(json.loads(self.constants.get(word, word)))

    def _taken(self) -> str:
        letters, self._letters = self._letters, []
        return "".join(letters)
