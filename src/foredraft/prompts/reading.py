"""From a file to its prompts, one at a time, in whichever format it has."""

import io
import itertools
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import cast

from foredraft.core.errors import EmptyPromptError, PromptError, blaming
from foredraft.core.text_files import numbered_lines, read_chunks
from foredraft.prompts.json_records import json_records
from foredraft.prompts.prompt import Prompt
from foredraft.prompts.records import prompt_of, unwrapped
from foredraft.prompts.tables import TableRecord, begins_with_header, table_records
from foredraft.prompts.unseen import as_it_looks

_log = logging.getLogger(__name__)

_STANDARD_INPUT = Path("-")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_START = re.compile(
    r"""
    \s*+ (?: ```json\w*\s*+ )?
    (?: (?: \[\s*+ )? \{\s*+ "                       # an object, or a list of them
      | \[ [^\S\n]*+ \n \s*+ "                       # strings, each on its line
      | \[ [^\S\n]*+ ["'] (?: .*[\],] [^\S\n]*+ (?:\n|\Z) | .{9999} )  # on one line, with no question after them
    )
    """,
    re.VERBOSE,
)


def read_prompt_files(paths: Iterable[Path], limit: int | None = None, *, raw: bool = False) -> list[Prompt]:
    prompts: list[Prompt] = []
    for path in paths:
        prompts += read_prompts(path, limit, first_index=len(prompts), raw=raw)
    return prompts


def read_prompts(path: Path, limit: int | None = None, first_index: int = 0, *, raw: bool = False) -> list[Prompt]:
    return list(itertools.islice(stream_prompts(path, first_index, raw=raw), limit))


def stream_prompts(
    path: Path, first_index: int = 0, *, raw: bool = False, skip_empty: bool = False
) -> Iterator[Prompt]:
    """The file's first characters tell its format, or else its name. Blank lines are skipped.

    A `raw` prompt is to be continued, so it keeps every character.
    """
    source = source_of(path)
    index = first_index
    empty_lines = []
    for line, value in stream_values(path, raw=raw):
        if isinstance(value, PromptError):
            raise value
        for record in unwrapped(value.fields if isinstance(value, TableRecord) else value):
            try:
                with blaming(origin := f"{source}, line {line}"):
                    prompt = prompt_of(record, index, origin)
            except EmptyPromptError:
                if not skip_empty:
                    raise
                empty_lines.append(line)
                continue
            yield prompt if raw else as_it_looks(prompt)
            index += 1
    if empty_lines:
        _log.warning("%s: %d left out as empty, the first on line %d", source, len(empty_lines), empty_lines[0])
    if index == first_index:
        raise PromptError(f"{source} holds no prompts; put one on each line")


def source_of(path: Path) -> str:
    return "standard input" if path == _STANDARD_INPUT else str(path)


def stream_values(path: Path, *, raw: bool, wanted: Sequence[str] = ()) -> Iterator[tuple[int, object]]:
    """With its line, each JSON value, `TableRecord` or line of text, or the `PromptError` that spoils only it."""
    source = source_of(path)
    try:
        with _opened(path) as file:
            yield from _values(read_chunks(file, source), path.suffix.lower(), source, wanted, raw=raw)
    except OSError as error:
        raise PromptError(f"the prompts file {path} cannot be read: {error.strerror}") from error


def _opened(path: Path) -> AbstractContextManager[io.BufferedIOBase]:
    return nullcontext(cast(io.BufferedIOBase, sys.stdin.buffer)) if path == _STANDARD_INPUT else path.open("rb")


def _values(
    chunks: Iterator[str], suffix: str, source: str, wanted: Sequence[str], *, raw: bool
) -> Iterator[tuple[int, object]]:
    beginning = next(chunks)
    chunks = itertools.chain([beginning], chunks)
    if suffix in _JSON_SUFFIXES or _JSON_START.match(beginning):
        return json_records(numbered_lines(chunks), source)
    # Files joined with cat keep their byte order marks.
    lines = ((number, line.removeprefix("\ufeff")) for number, line in numbered_lines(chunks))
    if suffix in _TABLE_SUFFIXES or begins_with_header(beginning, wanted):
        return table_records((line for _, line in lines), source, wanted)
    return ((number, line if raw else line.rstrip()) for number, line in lines if line.strip())
