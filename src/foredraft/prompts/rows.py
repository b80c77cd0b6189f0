"""Records with all their columns, for a job in which a bad one fails alone."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.core.errors import PromptError, blaming
from foredraft.prompts.fields import KNOWN_KEYS, key_of, listed, named
from foredraft.prompts.prompt import Prompt
from foredraft.prompts.reading import source_of, stream_values
from foredraft.prompts.records import prompt_of, unwrapped
from foredraft.prompts.tables import TableRecord
from foredraft.prompts.template import Template
from foredraft.prompts.unseen import as_it_looks

_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_ONLY_FOR_SERVERS = ("model", "stream", "stream_options")


class Row(NamedTuple):
    """It holds only JSON's types."""

    origin: str
    id: str | int
    record: Any
    columns: dict[str, Any]
    url: str = ""  # of a request in OpenAI's batch format
    fault: str = ""  # why it could not be read


@dataclass(frozen=True)
class PromptFiles:
    paths: Sequence[Path]
    limit: int | None = None  # for each file
    raw: bool = False
    template: Template | None = None

    def rows(self) -> Iterator[Row]:
        """A fault that leaves the rest of a file in doubt is raised."""
        indices = itertools.count()
        for path in self.paths:
            rows = itertools.islice(self._rows(path, indices), self.limit)
            if (first := next(rows, None)) is None:
                raise PromptError(f"{source_of(path)} holds no prompts; put one on each line")
            yield first
            yield from rows

    def is_raw(self, row: Row) -> bool:
        return self.raw or row.url == _COMPLETIONS

    def prompt(self, row: Row) -> Prompt:
        with blaming(row.origin):
            if row.fault:
                raise PromptError(row.fault)
            if self.template:
                text = self.template.filled(self._columns(row), raw=self.raw)
                prompt = Prompt.of_text(row.id, text, row.origin)
            else:
                prompt = _request(row) if row.url else prompt_of(row.record, 0, row.origin)
        prompt = replace(prompt, id=row.id)
        return prompt if self.is_raw(row) else as_it_looks(prompt)

    def _columns(self, row: Row) -> dict[str, Any]:
        return row.columns | {"text": row.record} if isinstance(row.record, str) else row.columns

    def _rows(self, path: Path, indices: Iterator[int]) -> Iterator[Row]:
        wanted = self.template.names if self.template else ()
        source = source_of(path)
        for line, value in stream_values(path, raw=self.raw, wanted=wanted):
            origin = f"{Path(source).name}, line {line}"  # it may be written, and must not depend on the folder
            match value:
                case PromptError():
                    yield Row(
                        origin, next(indices), None, {}, fault=str(value).removeprefix(f"{source}, line {line}: ")
                    )
                case TableRecord(fields, cells):
                    yield Row(origin, _id(fields, next(indices)), fields, cells)
                case dict() if "custom_id" in value and isinstance(body := value.get("body"), dict):
                    url = str(value.get("url") or (_CHAT if "messages" in body else _COMPLETIONS))
                    yield Row(origin, _id(value, next(indices)), body, {}, url)
                case _:
                    # A record's own list, under a name such as "data", is a column if the template names it.
                    is_whole = wanted and isinstance(value, dict) and all(named(value, name) for name in wanted)
                    for record in [value] if is_whole else unwrapped(value):
                        columns = _without_nan(record) if isinstance(record, dict) else {"prompt": record}
                        yield Row(origin, _id(columns, next(indices)), record, columns)


def _without_nan(record: dict[str, Any]) -> dict[str, Any]:
    """pandas writes it for a missing value."""
    return {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in record.items()}


def _id(fields: dict[str, Any], index: int) -> str | int:
    ids = (fields[name] for key in ("id", "custom_id") for name in named(fields, key))
    return next((id for id in ids if type(id) in (str, int)), index)


def _request(row: Row) -> Prompt:
    """Unlike a data set's record, it holds nothing but options, so each is honoured or refused."""
    if row.url not in (_CHAT, _COMPLETIONS):
        raise PromptError(f"the url {listed([row.url])} is not supported; use {_CHAT} or {_COMPLETIONS}")
    if unwritten := [name for name in ("echo", "return_token_ids") if row.record.get(name)]:
        raise PromptError(f"{listed(unwritten)} is not supported in a batch; leave it out")
    prompt = prompt_of(row.record, 0, row.origin)
    others = {
        name: value
        for name, value in row.record.items()
        if key_of(name) not in KNOWN_KEYS and name not in _ONLY_FOR_SERVERS and value is not None
    }
    return replace(prompt, options={**others, **prompt.options})
