"""How a record's replies, or its failure, stand in the output. Nothing here may differ between two runs."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from foredraft.core.errors import OptionError, ReplyError
from foredraft.jobs.spool import MOST_COLUMNS, Spool
from foredraft.prompts.rows import Row
from foredraft.prompts.template import cell_text
from foredraft.server.api.openai.choices import ChatChoice, TextChoice
from foredraft.tasks.answers import Answer
from foredraft.tasks.task import Chat

Json = dict[str, Any]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_TABLE_FIELDS = ("reply", "reasoning", "tool_calls", "finish_reason", "error")
_FIELDS = (*_TABLE_FIELDS, "parsed", "logprobs", "prompt_tokens", "completion_tokens")
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\u200b\ufeff]*+[-+=@]")
_NUMBER = re.compile(r"[-+]?\d++(\.\d++)?([eE][-+]?\d++)?")


class Written(NamedTuple):
    content: bytes
    error: str | None


class Layout(Protocol):
    def answered(self, place: int, row: Row, answers: Sequence[Answer]) -> Written:
        """It may raise `ReplyError`."""

    def failed(self, place: int, row: Row, error: str) -> Written: ...


def layout_for(path: Path, spool: Spool, model: str) -> Layout:
    if separator := _SEPARATORS.get(path.suffix.lower()):
        return _Table(spool, separator)
    return _OpenAiBatch(model) if spool.has_requests else _Records(spool)


class _Records:
    def __init__(self, spool: Spool) -> None:
        self._columns = spool.columns

    def answered(self, place: int, row: Row, answers: Sequence[Answer]) -> Written:
        replies = [_reply(row, answer, f"{place}_{index}") for index, answer in enumerate(answers)]
        error = next((reply["error"] for reply in replies if reply["error"]), None)
        return Written(self._encoded(place, [self._beside(row) | reply for reply in replies]), error)

    def failed(self, place: int, row: Row, error: str) -> Written:
        record = self._beside(row) | {"reply": None, "finish_reason": None, "error": error}
        return Written(self._encoded(place, [record]), error)

    def _beside(self, row: Row) -> Json:
        return {"id": row.id} | {self._title(name): value for name, value in row.columns.items()}

    def _title(self, name: str) -> str:
        """A column makes way for a field of the same name."""
        title = name
        while title in _FIELDS or (title != name and title in self._columns):
            title = f"input_{title}"
        return title

    def _encoded(self, place: int, records: Sequence[Json]) -> bytes:
        return _json_lines(records)


class _Table(_Records):
    def __init__(self, spool: Spool, separator: str) -> None:
        super().__init__(spool)
        if len(spool.columns) > MOST_COLUMNS:
            raise OptionError(f"the records have more than {MOST_COLUMNS:,} different keys; give --out a .jsonl file")
        self._separator = separator
        self._header = list(dict.fromkeys(["id", *map(self._title, spool.columns), *_TABLE_FIELDS]))

    def _encoded(self, place: int, records: Sequence[Json]) -> bytes:
        rows = [[cell_text(record.get(name)) for name in self._header] for record in records]
        text = io.StringIO()
        # All are quoted, since a spreadsheet may also split at semicolons.
        writer = csv.writer(text, delimiter=self._separator, quoting=csv.QUOTE_ALL)
        writer.writerows(map(_inert, cells) for cells in ([self._header, *rows] if place == 0 else rows))
        return text.getvalue().encode(errors="backslashreplace")


class _OpenAiBatch:
    def __init__(self, model: str) -> None:
        self._model = model

    def answered(self, place: int, row: Row, answers: Sequence[Answer]) -> Written:
        is_chat = isinstance(answers[0].task.prompts, Chat)
        choices = [{"index": index} | _choice(answer, f"{place}_{index}") for index, answer in enumerate(answers)]
        completions = [answer.completion(row.id) for answer in answers]
        read, written = completions[0].prompt_tokens, sum(len(each.token_ids) for each in completions)
        body = {
            "id": f"{'chat' * is_chat}cmpl-{place}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": 0,
            "model": self._model,
            "choices": choices,
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }
        response = {"status_code": 200, "request_id": f"req_{place}", "body": body}
        return Written(self._line(place, row, response, None), None)

    def failed(self, place: int, row: Row, error: str) -> Written:
        return Written(self._line(place, row, None, {"code": "invalid_request", "message": error}), error)

    def _line(self, place: int, row: Row, response: Json | None, error: Json | None) -> bytes:
        id = None if row.fault else row.id
        return _json_lines([{"id": f"batch_req_{place}", "custom_id": id, "response": response, "error": error}])


def _reply(row: Row, answer: Answer, mark: str) -> Json:
    completion = answer.completion(row.id)
    fields: Json = {"reply": completion.content}
    error = None
    if answer.is_json:
        try:
            fields["parsed"] = completion.parsed
        except ReplyError as fault:
            error = f"{row.origin}: {fault}"
    calls = _numbered(completion.tool_calls, mark)
    extras = {"reasoning": completion.reasoning, "tool_calls": calls, "logprobs": completion.logprobs}
    fields |= {name: value for name, value in extras.items() if value}
    return fields | {
        "finish_reason": completion.finish_reason,
        "prompt_tokens": completion.prompt_tokens,
        "completion_tokens": len(completion.token_ids),
        "error": error,
    }


def _choice(answer: Answer, mark: str) -> Json:
    with_logprobs = answer.task.num_logprobs is not None
    choice = ChatChoice(with_logprobs) if isinstance(answer.task.prompts, Chat) else TextChoice("", with_logprobs)
    if progress := answer.progress():
        choice.add(progress)
    whole = choice.whole()
    if calls := whole.get("message", {}).get("tool_calls"):
        whole["message"]["tool_calls"] = _numbered(calls, mark)
    return whole


def _numbered(calls: Sequence[Json], mark: str) -> list[Json]:
    """Their own ids are random."""
    return [call | {"id": f"call_{mark}_{index}"} for index, call in enumerate(calls)]


def _json_lines(records: Iterable[Json]) -> bytes:
    """Half a surrogate pair becomes JSON's own escape for it."""
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records).encode(errors="backslashreplace")


def _inert(cell: str) -> str:
    """A spreadsheet takes what follows an apostrophe for text."""
    is_formula = _FORMULA.match(unicodedata.normalize("NFKC", cell)) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
