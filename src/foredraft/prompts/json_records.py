"""The records of a JSON file, each with the number of its first line."""

import json
import re
from collections.abc import Iterable, Iterator

from foredraft.core.errors import PromptError

_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with cat keep their byte order marks
_NOT_JSON = {"`": "a code fence", "/": "a comment", "#": "a comment", "'": "single quotes"}


def json_records(lines: Iterator[tuple[int, str]], source: str) -> Iterator[tuple[int, object]]:
    """JSON Lines are read one by one. From a value that spans lines on, the rest of the file is read at once.

    A fault that spoils only its own line takes the place of that line's record. Any other is raised.
    """
    has_whole_lines = False
    ahead: list[tuple[int, str]] = []
    while line := (ahead.pop() if ahead else next(lines, None)):
        number, text = line
        if _is_unfinished(text):
            following = next((each for each in lines if each[1].strip()), (number + 1, ""))
            may_go_on = text.rstrip().endswith(("[", ",", ":")) and not has_whole_lines
            is_cut = _is_object(following[1]) or (has_whole_lines and not following[1])
            if may_go_on or not is_cut or not text.startswith("{"):
                gap = "\n" * (following[0] - number) * bool(following[1])
                yield from _records(
                    "\n".join([text + gap + following[1], *(rest for _, rest in lines)]), number, source
                )
                return
            ahead.append(following)
        yield from _records_of_line(text, number, source)
        has_whole_lines = has_whole_lines or bool(text.strip())


def _records_of_line(text: str, number: int, source: str) -> Iterable[tuple[int, object]]:
    if text.lstrip().startswith("["):  # a fault would take the rest of the list with it
        return _records(text, number, source)
    try:
        return list(_records(text, number, source))
    except PromptError as error:
        return [(number, error)]


def _is_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _is_unfinished(line: str) -> bool:
    try:
        json.loads(line := line.strip().lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        return isinstance(error, json.JSONDecodeError) and 0 < len(line) == error.pos
    return False


def _records(text: str, line: int, source: str) -> Iterator[tuple[int, object]]:
    """Values follow one another. A list is walked here, since `json` would not tell where its items stand."""

    def fault(reason: str) -> PromptError:
        return PromptError(f"{source}, line {line}: this is not valid JSON ({reason}); mend or remove the record")

    start = end = 0
    latest = ""  # in a list: "[", "," or "item"
    while True:
        place = next(_SPACE.finditer(text, end)).end()
        line += text.count("\n", start, place)
        start, end = place, place + 1
        match latest, text[start:end]:
            case "", "":
                return
            case _, "":
                raise fault("the list is not closed")
            case ("", "[" as sign) | ("item", "," as sign):
                latest = sign
            case ",", "]":
                raise fault("a comma stands before the ]")
            case "[" | "item", "]":
                latest = ""
            case "item", _:
                raise fault("a comma or ] is missing")
            case _, sign if sign in _NOT_JSON:
                raise fault(f"it has {_NOT_JSON[sign]}")
            case _:
                try:
                    record, end = json.JSONDecoder().raw_decode(text, start)
                except json.JSONDecodeError as error:
                    below = text.count("\n", start, error.pos)
                    where = f"on line {line + below}" if below else f"at column {error.colno}"
                    raise fault(f"{error.msg.removesuffix(' at')} {where}") from error
                except (ValueError, RecursionError) as error:
                    raise fault("too large or deep") from error
                yield line, record
                latest = latest and "item"
