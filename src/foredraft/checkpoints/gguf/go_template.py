"""From Go's template language to Jinja. The result expects the namespace `go`, with the data as `go.root`."""

import ast
import itertools
import json
import re
from collections import ChainMap, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_STRING = r'"(?:[^"\\\n]|\\.)*"|`[^`]*`'
_ACTION = re.compile(
    rf'\{{\{{(?P<trims_before>-\s)?(?:/\*.*?\*/|(?P<body>(?:{_STRING}|[^"`{{}}])*?))(?P<trims_after>\s-)?\}}\}}',
    re.DOTALL,
)
_WORD = re.compile(rf"{_STRING}|:=|\)[.\w]*|-?[$.\w]+|\S")
_SPACES = " \t\r\n"
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BLOCKS = ("if", "with", "range")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def refusal(reason: str) -> str:
    """An expression that fails only when it is reached, as most conversations reach no branch for tools."""
    return f"raise_exception({literal(f'{reason}; use the GGUF file of the model from huggingface.co')})"


def as_jinja(template: str, printed: Callable[[str], str] = str) -> str:
    """`printed` may change each expression whose value is written. A malformed template gives a ValueError."""
    try:
        return "".join(_Translation(printed).statements(template))
    except (IndexError, KeyError, SyntaxError, RecursionError) as error:
        raise ValueError("it is malformed") from error


@dataclass
class _Block:
    names: ChainMap[str, str]  # Jinja's, for the dot and the variables
    is_loop: bool = False
    is_chained: bool = False  # by `else if`, so that one `end` also closes the block around it


class _Translation:
    """Jinja forgets what a loop assigns, so each of Go's variables is an attribute of the namespace."""

    def __init__(self, printed: Callable[[str], str]) -> None:
        self._printed = printed
        self._blocks = [_Block(ChainMap({".": "go.root", "$": "go.root"}))]
        self._unused_names = (f"go.value{number}" for number in itertools.count())
        self._words: deque[str] = deque()

    def statements(self, template: str) -> Iterator[str]:
        while (start := template.find("{{")) >= 0:
            if not (action := _ACTION.match(template, start)):
                raise ValueError(f"{template[start : start + 40]!r} is not closed")
            text, template = template[:start], template[action.end() :]
            yield self._text(text.rstrip(_SPACES) if action["trims_before"] else text)
            template = template.lstrip(_SPACES) if action["trims_after"] else template
            if words := _WORD.findall(action["body"] or ""):
                self._words = deque(words)
                yield self._action()
                if self._words:
                    raise ValueError(f"{action[0][:80]!r} is malformed")
        yield self._text(template)
        if len(self._blocks) != 1:
            raise ValueError("a block has no end")

    def _text(self, text: str) -> str:
        return text and self._output(literal(text))

    def _output(self, expression: str) -> str:
        return f"{{{{ {self._printed(expression)} }}}}"

    def _action(self) -> str:
        if self._words[0] in _BLOCKS:
            return self._open()
        if self._skips("else"):
            return self._otherwise()
        if self._skips("end"):
            return self._close()
        if self._words[0] in ("break", "continue"):
            return _tags(self._words.popleft())
        if self._words[0] in ("define", "block", "template"):
            raise ValueError(f"{self._words[0]!r} is not supported")
        variables, are_new = self._variables()
        value = self._pipeline()
        return self._assigned(variables, [value], are_new=are_new) if variables else self._output(value)

    def _open(self, *, is_chained: bool = False) -> str:
        keyword, subject = self._words.popleft(), next(self._unused_names)
        variables, are_new = self._variables()
        opening = _tags(f"set {subject} = {self._pipeline()}")
        self._blocks.append(_Block(self._names.new_child(), keyword == "range", is_chained))
        if keyword == "range":
            opening += _tags(f"if {subject}", f"for item in {subject}")
            opening += self._assigned(["."], ["item"], are_new=True)
            return opening + self._assigned(variables, ["loop.index0", "item"], are_new=are_new)
        if keyword == "with":
            self._names["."] = subject
        return opening + self._assigned(variables, [subject], are_new=are_new) + _tags(f"if {subject}")

    def _otherwise(self) -> str:
        block = self._blocks[-1]
        tags = _tags("endfor", "else") if block.is_loop else _tags("else")
        block.is_loop, block.names["."] = False, self._blocks[-2].names["."]
        return tags + (self._open(is_chained=True) if self._words and self._words[0] in _BLOCKS else "")

    def _close(self) -> str:
        block = self._blocks.pop()
        tags = _tags("endfor", "endif") if block.is_loop else _tags("endif")
        return tags + (self._close() if block.is_chained else "")

    def _variables(self) -> tuple[list[str], bool]:
        """Those that the action sets, and whether it declares them."""
        if not {":=", "="}.intersection(self._words):
            return [], False
        variables = [self._words.popleft()]
        if self._skips(","):
            variables.append(self._words.popleft())
        return variables, self._words.popleft() == ":="

    def _assigned(self, variables: list[str], values: list[str], *, are_new: bool) -> str:
        """A single variable takes the last value."""
        if are_new:
            self._names.update(zip(variables, self._unused_names, strict=False))
        pairs = zip(reversed(variables), reversed(values), strict=False)
        return _tags(*(f"set {self._names[variable]} = {value}" for variable, value in pairs))

    def _pipeline(self) -> str:
        value = self._command()
        while self._skips("|"):
            value = self._command(value)
        return value

    def _command(self, *piped: str) -> str:
        if not self._words[0].isidentifier() or self._words[0] in _CONSTANTS:
            return self._operand()
        function, arguments = self._words.popleft(), []
        while self._words and self._words[0][0] not in "|)":
            arguments.append(self._operand())
        return f"({_call(function, [*arguments, *piped])})"

    def _operand(self) -> str:
        word = self._words.popleft()
        if word[0] in '"`':
            return literal(ast.literal_eval(word) if word[0] == '"' else word[1:-1])
        if word.isidentifier():
            return _CONSTANTS.get(word) or f"({_call(word, [])})"
        if word == "(":
            value, word = self._pipeline(), self._words.popleft()
        elif word[0] in "$.":
            value = self._names[word.partition(".")[0] or "."]
        else:
            return f"({int(word)})"
        return value + "".join(f"[{literal(field)}]" for field in word.split(".")[1:] if field)

    def _skips(self, word: str) -> bool:
        return bool(self._words and self._words[0] == word and self._words.popleft())

    @property
    def _names(self) -> ChainMap[str, str]:
        return self._blocks[-1].names


def _tags(*statements: str) -> str:
    return "".join(f"{{% {statement} %}}" for statement in statements)


def _call(function: str, arguments: list[str]) -> str:
    match function, arguments:
        case "and" | "or", [_, *_]:
            return f" {function} ".join(arguments)
        case "not", [value]:
            return f"not {value}"
        case "eq", [value, *others]:
            return f"{value} in [{', '.join(others)}]"
        case _, [left, right] if function in _COMPARISONS:
            return f"{left} {_COMPARISONS[function]} {right}"
        case "len", [value]:
            return f"{value} | length"
        case "index", [value, *keys]:
            return value + "".join(f"[{key}]" for key in keys)
        case "slice", [value, start, *end]:
            return f"{value}[{start}:{''.join(end[:1])}]"
        case "print", [_, *_]:
            return " ~ ".join(arguments)
        case "printf", [form, *values]:
            return f'{form} | replace("%v", "%s") | format({", ".join(values)})'
        case "currentDate", _:
            return 'strftime_now("%Y-%m-%d")'
    return refusal(f"Ollama's template calls {function}, which is not supported")
