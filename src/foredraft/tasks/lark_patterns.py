"""From a Lark grammar to a pattern. A call holds a text quoted and escaped, and only a pattern reaches inside that."""

import json
import re
from collections import deque
from collections.abc import Iterator

from foredraft.core.errors import OptionError

_WORD = re.compile(
    r"""(?P<blank>[^\S\n]+|(?://|\#).*|->[ \t]*\w+)
    |"(?:[^"\\\n]|\\.)*"i?
    |/(?:[^/\\\n]|\\.)+/[imsux]*
    |%?[A-Za-z_]\w*(?:-\w+)*|\d+|\.\.|\n|.""",
    re.VERBOSE,
)
_HEAD = re.compile(r"(?:[?!] )?(?P<name>[A-Za-z_][\w-]*)(?: \.(?: -)? \d+)?")  # with its priority
_COUNT = re.compile(r"~(\d+)(?:(\.\.)(\d+))?|\{(\d*)(,?)(\d*)\}")
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][0-9a-zA-Z_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}
_IMPORT = re.compile(r"common (?:\. (?P<one>\w+)|\( (?P<several>\w+(?: , \w+)*) \))")


def lark_pattern(grammar: str, most_characters: int) -> str:
    """It matches the grammar's texts, whole. `most_characters` bounds the work, since each name is written out."""
    try:
        return f"^{_Translator(grammar, most_characters).pattern()}$"
    except RecursionError:
        raise OptionError("it is nested too deep") from None


class _Translator:
    def __init__(self, grammar: str, most_characters: int) -> None:
        self._num_left = most_characters
        self._spend(grammar)
        self._bodies: dict[str, list[str]] = {}
        self._patterns: dict[str, str] = {}
        self._ignored: list[list[str]] = []
        self._gap = ""  # what may follow each of a rule's terminals
        for first, *rest in _statements(grammar):
            if first == "%ignore":
                self._ignored.append(rest)
            elif first == "%import":
                self._import(" ".join(rest))
            else:
                self._define([first, *rest])

    def pattern(self) -> str:
        if ignored := "|".join(self._whole(words, "") for words in self._ignored):
            self._gap = f"(?:{ignored})*"
        return self._gap + self._named("start")

    def _import(self, what: str) -> None:
        found = _IMPORT.fullmatch(what)
        for name in (found["one"] or found["several"]).split(" , ") if found else [""]:
            if name not in _COMMON:
                raise OptionError(
                    f"it imports {what.replace(' ', '')[:100]}, which is not among Lark's common terminals"
                )
            self._patterns[name] = f"(?:{_COMMON[name]})"

    def _define(self, words: list[str]) -> None:
        colon = words.index(":") if ":" in words else 0
        head = _HEAD.fullmatch(" ".join(words[:colon]))
        if head is None:
            raise _unsupported("".join(words[: colon or None]))
        if head["name"] in self._bodies:
            raise OptionError(f"{head['name']} is defined twice")
        self._bodies[head["name"]] = words[colon + 1 :]

    def _named(self, name: str) -> str:
        if name not in self._patterns:
            if name not in self._bodies:
                raise OptionError(f"{name} is not defined")
            self._patterns[name] = ""
            self._patterns[name] = self._whole(self._bodies[name], "" if name.isupper() else self._gap)
        if not self._patterns[name]:
            raise OptionError(f"{name} refers to itself; write it with * or +, or describe the input in words")
        return self._patterns[name]

    def _whole(self, words: list[str], gap: str) -> str:
        return self._choices(deque([*words, "\n"]), "\n", gap)

    def _choices(self, words: deque[str], end: str, gap: str) -> str:
        pieces = []
        while (word := words.popleft()) != end:
            pieces.append(word if word == "|" else self._spend(_repeated(self._atom(word, words, gap), words)))
        return f"(?:{''.join(pieces)})"

    def _atom(self, word: str, words: deque[str], gap: str) -> str:
        if word == "(":
            return self._choices(words, ")", gap)
        if word == "[":
            return f"(?:{self._choices(words, ']', gap)}?)"
        if word[0].isalpha() or word[0] == "_":
            return f"(?:{self._named(word)}{gap})" if gap and word.isupper() else self._named(word)
        if len(word) == 1 or word[0] not in '"/':
            raise _unsupported(word)
        quoted, _, flags = word[1:].rpartition(word[0])
        if word[0] == "/":
            body = quoted
        elif words[0] == "..":
            words.popleft()
            body = f"[{_literal(word)}-{_literal(words.popleft())}]"
        else:
            body = _literal(f'"{quoted}"')
        return f"(?:(?{flags}:{body}){gap})" if gap else f"(?{flags}:{body})"

    def _spend(self, text: str) -> str:
        self._num_left -= len(text)
        if self._num_left < 0:
            raise OptionError("it is too large with each name written out")
        return text


def _statements(grammar: str) -> Iterator[list[str]]:
    """A line that begins with a bar goes on from the one before it."""
    statement: list[str] = []
    begins_line = False
    for word in (found[0] for found in _WORD.finditer(grammar) if not found["blank"]):
        if word != "\n":
            if begins_line and word != "|" and statement:
                yield statement
                statement = []
            statement.append(word)
        begins_line = word == "\n"
    if statement:
        yield statement


def _repeated(atom: str, words: deque[str]) -> str:
    if words[0] in ("?", "*", "+"):
        return atom + words.popleft()
    if words[0] not in ("~", "{"):
        return atom
    written = words.popleft()
    while words[0].isdigit() or words[0] in ("..", ",", "}"):
        written += words.popleft()
    if not (count := _COUNT.fullmatch(written)):
        raise _unsupported(written)
    least, is_range, most = count.groups("")[:3] if count[1] else count.groups("")[3:]
    return f"{atom}{{{least or 0}{',' if is_range else ''}{most}}}"


def _literal(string: str) -> str:
    try:
        text = json.loads(
            re.sub(r"\\(.)", lambda found: r"\u00" if found[1] == "x" else found[0], string), strict=False
        )
    except ValueError:
        raise _unsupported(string) from None
    return "".join(each if each.isalnum() or not each.isascii() else rf"\x{ord(each):02x}" for each in str(text))


def _unsupported(words: str) -> OptionError:
    return OptionError(f"{words[:100]!r} is out of place, or is not plain Lark")
