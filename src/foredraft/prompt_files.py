"""Files of prompts: JSON Lines, or plain text with a prompt on each line."""

import codecs
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from foredraft.conversation import Conversation, Dialogue, refuse_stray_images
from foredraft.errors import PromptError, blaming

_BYTE_ORDER_MARKS = (  # UTF-32's begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class Prompt:
    id: str | int
    messages: Conversation
    origin: str = ""  # file and line

    @classmethod
    def of_text(cls, id: str | int, text: str, origin: str = "") -> "Prompt":
        return cls(id, [{"role": "user", "content": text}], origin)

    @property
    def raw_text(self) -> str:
        if len(self.messages) > 1:
            raise PromptError(f"--raw takes one message, and there are {len(self.messages)}; leave --raw out")
        if (dialogue := Dialogue.of(self.messages)).images:
            raise PromptError("an image needs the chat template, which gives it its place; leave --raw out")
        return str(dialogue.as_strings()[0]["content"])


def read_prompt_files(paths: Iterable[Path], limit: int | None = None) -> list[Prompt]:
    prompts: list[Prompt] = []
    for path in paths:
        prompts += read_prompts(path, limit, first_index=len(prompts))
    return prompts


def read_prompts(path: Path, limit: int | None = None, first_index: int = 0) -> list[Prompt]:
    """A file is JSON Lines if its name or its first characters say so. Blank lines are skipped."""
    try:
        text = decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise PromptError(f"the prompts file {path} cannot be read: {error.strerror}") from error
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _JSON_START.match(text) is not None
    prompts: list[Prompt] = []
    # str.splitlines would also split at separators such as U+2028, which JSON strings may hold.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = line.removeprefix("\ufeff")  # files joined with cat keep their byte order marks
        if len(prompts) == limit:
            break
        if line.strip():
            origin = f"{path}, line {number}"
            with blaming(origin):
                prompts.append((_parse_json if is_json else Prompt.of_text)(first_index + len(prompts), line, origin))
    if not prompts:
        raise PromptError(f"{path} holds no prompts; put one on each line")
    return prompts


def decode_text(content: bytes, source: str) -> str:
    """UTF-8, unless a byte order mark says otherwise."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if content.startswith(mark)), "utf-8")
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise PromptError(f"{source}, line {line}: this is not {encoding.upper()} text; save it as UTF-8") from error
    if "\0" in text:
        raise PromptError(f"{source} holds zero bytes, so it is not UTF-8 text; save it as UTF-8")
    return text


def _parse_json(index: int, line: str, origin: str) -> Prompt:
    try:
        record = json.loads(line.strip())
    except (ValueError, RecursionError) as error:
        reason = (
            f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large or deep"
        )
        raise PromptError(f"this is not valid JSON ({reason}); put one whole object on each line") from error
    if not isinstance(record, Mapping) or ("messages" in record) == ("prompt" in record):
        raise PromptError('each line must be an object with either "messages" or "prompt"')
    refuse_stray_images(record, "this line")
    id = index if record.get("id") is None else record["id"]
    if type(id) not in (str, int):
        raise PromptError('"id" must be a string or a whole number')
    if "messages" in record:
        Dialogue.of(record["messages"])
        return Prompt(id, record["messages"], origin)
    if not isinstance(record["prompt"], str):
        raise PromptError('"prompt" must be a string')
    return Prompt.of_text(id, record["prompt"], origin)
