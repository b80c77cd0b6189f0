"""From a checkpoint's files to transformers' tokenizer."""

import importlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from foredraft.errors import CheckpointError
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.remembered import remembered

_SETTINGS_FILES = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_MORE_TEMPLATES = "additional_chat_templates"


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    for filename in _SETTINGS_FILES:
        checkpoint.find(filename)
    if not checkpoint.find("tokenizer.json") and not [name for name in _VOCABULARY_FILES if checkpoint.find(name)]:
        raise checkpoint.lacking(
            "tokenizer.json", f"{checkpoint.name} has no tokenizer.json; copy the model's tokenizer files beside it"
        )
    names = *_SETTINGS_FILES, "tokenizer.json", *_VOCABULARY_FILES
    paths = [path for name in names if (path := checkpoint.folder / name).is_file()]
    try:
        with _in_utf8(checkpoint, paths) as folder:
            return _load(folder, paths)
    except Exception as error:  # the tokenizers library raises plain Exception, and names no file
        for path in paths:
            if path.suffix == ".json":
                checkpoint.read_json(path.name)
            elif path.suffix != ".model":
                checkpoint.read_text(path)
        raise CheckpointError(
            f"the tokenizer of {checkpoint.name} does not load ({error}); download it again"
        ) from error


@contextmanager
def _in_utf8(checkpoint: Checkpoint, paths: Sequence[Path]) -> Iterator[Path]:
    """transformers takes only plain UTF-8, and would put a template's byte order mark into every prompt."""
    if not (others := [path for path in paths if path.suffix != ".model" and _encoding(path) != "utf-8"]):
        yield checkpoint.folder
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in (*paths, *checkpoint.folder.glob(_MORE_TEMPLATES)):
            if path in others:
                Path(folder, path.name).write_bytes(checkpoint.read_text(path).encode())
            else:
                Path(folder, path.name).symlink_to(path.absolute())
        yield Path(folder)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def _load(folder: Path, paths: Sequence[Path]) -> Any:
    """AutoTokenizer imports every kind of config to choose a class, so its choice is remembered."""
    loaded = None

    def choose() -> list[str]:
        nonlocal loaded
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return [type(loaded).__module__.removeprefix("transformers."), type(loaded).__name__]

    stamps = [(str(path.absolute()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    module, name = remembered(["tokenizer", stamps], choose)
    if loaded is None:
        loaded = getattr(importlib.import_module(f"transformers.{module}"), name).from_pretrained(folder)
    return loaded
