"""The rows of a CSV or TSV file as records, each with the number of its first line."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from foredraft.core.errors import PromptError
from foredraft.prompts.fields import KNOWN_KEYS, PROMPT_KEYS, QUESTION_KEYS, key_of, listed, named, whole_number

_SEPARATORS = ",\t;|"
_ONE_COLUMN = "\x1f"  # a separator that text does not hold, so that a lone column's commas need no quotes
_TEXT = "text"  # a table's usual name for its prompts; in JSON it is a whole document, with the answer
_PROMPT_COLUMNS = {*PROMPT_KEYS, *QUESTION_KEYS, _TEXT}
_MOST_LINES_ABOVE_HEADER = 20
_LONGEST_HEADER = 1 << 16
_MAX_CELL_CHARACTERS = 1 << 27
_NAME = re.compile(r"[\w.-]*( [\w.-]+)?")
_USUAL_COLUMNS = {*KNOWN_KEYS, _TEXT, "answer", "response", "output", "label", "category"}
_SENTENCE = re.compile(r"\s\S*[.?!]$|(\s\S+){5}|[\u3002\uff01\uff1f]")
_FENCE = re.compile(r"```(csv|tsv)?\s*")
_ANNOTATION = re.compile(rf'\W*$|"?#|"?sep=|{_FENCE.pattern}$')
_TOTAL = re.compile(r"(grand )?totals?:?|sum", re.IGNORECASE)


class _Header(NamedTuple):
    names: list[str]
    separator: str
    num_lines: int  # with those above it


class TableRecord(NamedTuple):
    fields: dict[str, object]  # as a JSON record would have them
    cells: dict[str, str]  # all of them, under the header's own names


def begins_with_header(text: str, wanted: Sequence[str] = ()) -> bool:
    """For a file whose name does not say so, such as the .txt that Excel saves. Prose may begin much like one."""
    line, *below = [each.strip() for each in text.lstrip()[:_LONGEST_HEADER].split("\n")[:_MOST_LINES_ABOVE_HEADER]]
    if wanted and _as_header(line, 1, wanted):
        return True
    if not (header := _as_header(line, 1)):
        return False
    if header.separator == _ONE_COLUMN:  # a list of words may begin with "problem"
        is_word_list = any(below) and all(each.isalpha() and each.isascii() for each in below if each)
        return key_of(line) == "prompt" or not is_word_list
    if header.separator == "\t":  # or "Question:" is a label, and a prompt follows it
        is_label = header.names[0].endswith(":") and not header.names[1].endswith(":")
        return not is_label and not (len(header.names) == 2 and _SENTENCE.search(header.names[1]))
    has_only_names = all(_NAME.fullmatch(name) and not name.endswith(".") for name in header.names)
    has_usual_names = all(key_of(name) in _USUAL_COLUMNS for name in header.names)
    return has_only_names and (has_usual_names or f"{header.separator} " not in line)  # "Question, please"


def table_records(
    lines: Iterator[str], source: str, wanted: Sequence[str] = ()
) -> Iterator[tuple[int, TableRecord | PromptError]]:
    """With the columns `wanted` by a template, none need be the prompt. A bad row's fault takes its place."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    top = list(itertools.islice(lines, _MOST_LINES_ABOVE_HEADER))
    header = _find_header(top, wanted) or _no_header(top, source, wanted)
    names = _without_unnamed_end(header.names) if wanted else _names(header, source)
    if doubled := [name for name in wanted if len(named(names, name)) > 1]:
        where = f"{source}, line {header.num_lines}"
        raise PromptError(f"{where}: more than one column is named {listed(doubled)}; rename all but one")
    width = len(names)
    titles = _distinct(header.names[:width])
    for line, cells in _rows(itertools.chain(top[header.num_lines :], lines), header, source):
        if isinstance(cells, PromptError):
            yield line, cells
            continue
        if not any(cells) or (header.num_lines and cells == header.names):  # files joined with cat repeat it
            continue
        if len(cells) > max(width, len(header.names)) or any(cells[width:]):
            yield (
                line,
                PromptError(
                    f"{source}, line {line}: this row has more cells than the columns {listed(header.names)}; "
                    f"put double quotes around a cell that holds {header.separator!r}"
                ),
            )
        elif len(cells) < width and header.separator != "\t":  # editors trim the tabs at a line's end
            yield (
                line,
                PromptError(
                    f"{source}, line {line}: this row has fewer cells than the columns {listed(header.names)}; "
                    "give it all of them, and put double quotes around a cell that holds a line break"
                ),
            )
        elif width > 1 and _TOTAL.fullmatch(cells[0]) and not re.search(r"[^\W\d]", "".join(cells[1:])):
            yield line, PromptError(f"{source}, line {line}: this is a row of totals, not a prompt; remove it")
        else:
            filled = [*cells[:width], *[""] * (width - len(cells))]
            fields = {name: _value(name, cell) for name, cell in zip(names, filled, strict=True) if name}
            yield line, TableRecord(fields, dict(zip(titles, filled, strict=True)))


def _distinct(names: Sequence[str]) -> list[str]:
    """A column with no name, or with an earlier one's, is told by its place."""
    titles: dict[str, None] = {}
    for place, name in enumerate(names, 1):
        title = name or f"column_{place}"
        while title in titles:
            title += f"_{place}"
        titles[title] = None
    return list(titles)


def _without_unnamed_end(names: Sequence[str]) -> list[str]:
    return list(names[: max(place for place, name in enumerate(names, 1) if name)])


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _as_header(line: str, num_lines: int, wanted: Sequence[str] = ()) -> _Header | None:
    """The separator is the one that brings a prompt's column to light, or else all that are wanted."""
    if wanted:
        for separator in (*_SEPARATORS, _ONE_COLUMN) if len(line) < _LONGEST_HEADER else ():
            names = _cells(line, separator)
            if (len(names) > 1 or separator == _ONE_COLUMN) and all(named(names, each) for each in wanted):
                return _Header(names, separator, num_lines)
        return None
    for separator in _SEPARATORS if len(line) < _LONGEST_HEADER else ():
        names = _cells(line, separator)
        if len(names) > 1 and _PROMPT_COLUMNS & set(map(key_of, names)):
            return _Header(names, separator, num_lines)
    names = _cells(line, _ONE_COLUMN)
    is_header = len(names) == 1 and _NAME.fullmatch(names[0]) and key_of(names[0]) in _PROMPT_COLUMNS
    return _Header(names, _ONE_COLUMN, num_lines) if is_header else None


def _find_header(top: Sequence[str], wanted: Sequence[str]) -> _Header | None:
    """A title or an export's notes may stand above it. A row that holds a word such as "question" is not it."""
    for index, line in enumerate(top):
        if header := _as_header(line, index + 1, wanted):
            above = list(itertools.takewhile(lambda each: not _ANNOTATION.match(each), reversed(top[:index])))
            num_filled = [sum(map(bool, _cells(each, header.separator))) for each in above]
            return header if max(num_filled, default=0) < sum(map(bool, header.names)) else None
    return None


def _no_header(top: Sequence[str], source: str, wanted: Sequence[str]) -> _Header:
    """One column that begins with a sentence has only prompts. Anything else needs a name for them."""
    number, line = next(((number, line) for number, line in enumerate(top, 1) if line.strip()), (0, ""))
    names = max((_cells(line, separator) for separator in _SEPARATORS), key=len)
    if line and wanted:
        raise PromptError(
            f"{source}, line {number}: --template needs {listed(wanted)}, and the columns are {listed(names)}; "
            "name them alike in the template and in the first row"
        )
    if line and (len(names) > 1 or _NAME.fullmatch(names[0])):
        raise PromptError(
            f"{source}, line {number}: none of the columns {listed(names)} is clearly the prompt; "
            'name that one "prompt" in the first row, or for a prompt on each line end the file\'s name in .txt'
        )
    return _Header(["prompt"], _ONE_COLUMN, 0)


def _names(header: _Header, source: str) -> list[str]:
    """Up to the last column that has one."""
    names, keys = list(header.names), [key_of(name) for name in header.names]
    where = f"{source}, line {header.num_lines}"
    counts = Counter(name.lower() for name, key in zip(names, keys, strict=True) if key in (*KNOWN_KEYS, _TEXT))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise PromptError(f"{where}: more than one column is named {listed(repeated)}; rename all but one")
    if not any(key in PROMPT_KEYS for key in keys):
        if len(candidates := [name for name in names if key_of(name) in _PROMPT_COLUMNS]) > 1:
            raise PromptError(f'{where}: each of the columns {listed(candidates)} may be the prompt; name one "prompt"')
        if _TEXT in keys:
            names[keys.index(_TEXT)] = "question"
    names = _without_unnamed_end(names)
    return ["" if key_of(name) == "n" else name for name in names]  # it numbers the rows, and asks for no replies


def _rows(lines: Iterable[str], header: _Header, source: str) -> Iterator[tuple[int, list[str] | PromptError]]:
    taken: list[str] = []  # the lines of the row that is being read

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line + "\n"

    reader = csv.reader(noted(), delimiter=header.separator, skipinitialspace=True, strict=True)
    number = header.num_lines + 1
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or header.separator not in ("\t", _ONE_COLUMN):
                fault = PromptError(
                    f"{source}, line {number}: a cell's double quotes do not match; "
                    "put a pair around the whole cell, and write each one inside it twice"
                )
                if len(taken) > 1:  # there is no telling where the next row begins
                    raise fault from error
                yield number, fault
                number += 1
                taken.clear()
                continue
            cells = taken[0].split(header.separator)  # such files are often written with no quoting at all
        if not _FENCE.fullmatch(taken[0]):
            yield number, [_trimmed(cell) for cell in cells]
        number += len(taken)
        taken.clear()


def _trimmed(cell: str) -> str:
    """Text of several lines, such as code, keeps its indentation and its last line break."""
    return cell.rstrip(" ") if "\n" in cell else cell.strip()


def _value(name: str, cell: str) -> object:
    if key_of(name) == "id":
        number = whole_number(cell or None)
        return number if cell in (str(number), f"{number}.0") else cell or None  # 007 stays as it is
    return cell
