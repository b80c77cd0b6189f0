"""The tokenizer and the chat template that an adapter was trained with."""

from typing import Any

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.tokenizer_files import load_tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def adapted_tokenizer(folder: Checkpoint, bases: Any) -> Any:
    """The base's serve where the adapter's folder has none."""
    if any(map(folder.find, _VOCABULARY_FILES)):
        own = load_tokenizer(folder)
        own.chat_template = own.chat_template or _template(folder) or bases.chat_template
        return own
    bases.chat_template = _template(folder) or bases.chat_template
    return bases


def _template(folder: Checkpoint) -> Any:
    if path := folder.find("chat_template.jinja"):
        return folder.read_text(path)
    settings = (folder.read_json(name) or {} for name in ("chat_template.json", "tokenizer_config.json"))
    template = next(filter(None, (each.get("chat_template") for each in settings)), None)
    return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
