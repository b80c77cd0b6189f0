"""The records of a JSON file, each with the number of its first line."""

import itertools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from foredraft.core.errors import PromptError

_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with cat keep their byte order marks
_LINES_AHEAD = 16
_NOT_JSON = {"`": "a code fence", "/": "a comment", "#": "a comment", "'": "single quotes"}


def json_records(lines: Iterator[tuple[int, str]], source: str) -> Iterator[tuple[int, object]]:
    """JSON Lines are read one by one. From a value that spans lines on, the rest of the file is read at once.

    A fault that spoils only its own line takes the place of that line's record. Any other is raised.
    """
    has_whole_lines = False
    ahead: deque[tuple[int, str]] = deque()
    while line := (ahead.popleft() if ahead else next(lines, None)):
        number, text = line
        if _is_unfinished(text):
            ahead.extend(itertools.islice((each for each in lines if each[1].strip()), _LINES_AHEAD - len(ahead)))
            if not _is_cut(text, [each for _, each in ahead], has_whole_lines=has_whole_lines):
                pairs = itertools.pairwise(itertools.chain([line], ahead, lines))
                rest = "".join("\n" * (below - above) + each for (above, _), (below, each) in pairs)
                yield from _records(text + rest, number, source)
                return
        yield from _records_of_line(text, number, source)
        has_whole_lines = has_whole_lines or bool(text.strip())


def _records_of_line(text: str, number: int, source: str) -> Iterable[tuple[int, object]]:
    if text.lstrip().startswith("["):  # a fault would take the rest of the list with it
        return _records(text, number, source)
    try:
        return list(_records(text, number, source))
    except PromptError as error:
        return [(number, error)]


def _is_cut(text: str, below: Sequence[str], *, has_whole_lines: bool) -> bool:
    """Whether an unfinished line is a record of JSON Lines that lacks its end, or the first line of a longer value."""
    may_hold_all_records = not has_whole_lines and "[" in text and text.rstrip().endswith(("[", ",", ":"))
    if may_hold_all_records or not text.startswith("{"):
        return False
    if not (below[0].startswith("{") if below else has_whole_lines):
        return False
    joined = "\n".join([text, *below]).rstrip()
    try:
        json.JSONDecoder().raw_decode(joined)
    except json.JSONDecodeError as error:
        return error.pos < len(joined) or len(below) < _LINES_AHEAD
    except (ValueError, RecursionError):
        return True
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
