"""From a checkpoint's files to transformers' tokenizer."""

import tempfile
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer
from transformers import TokenizersBackend

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.gguf import ollama_template
from foredraft.checkpoints.gguf.model import GgufModel
from foredraft.checkpoints.gguf.vocabulary import token_id
from foredraft.checkpoints.gguf.vocabulary_cache import cached_tokenizer
from foredraft.checkpoints.gguf.vocabulary_settings import chat_templates
from foredraft.core.errors import CheckpointError

_SETTINGS_FILES = ("config.json", "chat_template.jinja", "special_tokens_map.json", "tokenizer_config.json")
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_MORE_TEMPLATES = "additional_chat_templates"
_TEMPLATE_VARIABLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class _Built(TokenizersBackend):
    """Given as `tokenizer_object`, a backend would be copied, which takes longer than loading it."""

    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        self._tokenizer = backend
        super().__init__(**settings)  # type: ignore[no-untyped-call]


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    if checkpoint.gguf:
        return _from_gguf(checkpoint.name, checkpoint.gguf)
    if not _has_its_template(checkpoint):
        for filename in _SETTINGS_FILES:
            checkpoint.find(filename)
    if not checkpoint.find("tokenizer.json") and not [name for name in _VOCABULARY_FILES if checkpoint.find(name)]:
        raise checkpoint.lacking(
            "tokenizer.json", f"{checkpoint.name} has no tokenizer.json; copy the model's tokenizer files beside it"
        )
    names = *_SETTINGS_FILES, "tokenizer.json", *_VOCABULARY_FILES
    paths = [path for name in names if (path := checkpoint.folder / name).is_file()]
    paths += checkpoint.folder.glob(f"{_MORE_TEMPLATES}/*.jinja")
    # transformers reads only files of plain UTF-8, and would put a template's byte order mark into every prompt.
    try:
        clean = {path: checkpoint.read_text(path).encode() for path in paths if path.suffix != ".model"}
        if all(content == path.read_bytes() for path, content in clean.items()):  # there may be nowhere to write
            return _load(checkpoint, checkpoint.folder)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, _MORE_TEMPLATES).mkdir()
            for path in paths:
                content = clean[path] if path in clean else path.read_bytes()
                Path(folder, path.relative_to(checkpoint.folder)).write_bytes(content)
            return _load(checkpoint, Path(folder))
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception, and names no file
        for path in paths:
            if path.suffix == ".json":
                checkpoint.read_json(path.name)
        advice = (
            "set TMPDIR to a folder with room" if isinstance(error, OSError) and error.errno else "download it again"
        )
        raise CheckpointError(f"the tokenizer of {checkpoint.name} does not load ({error}); {advice}") from error


def _from_gguf(name: str, model: GgufModel) -> TokenizersBackend:
    container = model.container
    backend = cached_tokenizer(name, container)
    added = backend.get_added_tokens_decoder()
    ids = {variable: token_id(container.metadata, role) for variable, role in _TEMPLATE_VARIABLES.items()}
    named = {variable: added[id] for variable, id in ids.items() if id in added and added[id].special}
    template = chat_templates(container.metadata)
    if not template and model.source.template:
        template = ollama_template.chat_template(model.source.template, start="".join(backend.encode("").tokens))
    return _Built(backend, **{"bos_token": None, "eos_token": None, **named}, chat_template=template)


def _has_its_template(checkpoint: Checkpoint) -> bool:
    """This file is fetched last, so the hub need not be asked for the others at every start."""
    name = _SETTINGS_FILES[-1]
    return (checkpoint.folder / name).is_file() and "chat_template" in (checkpoint.read_json(name) or {})


def _load(checkpoint: Checkpoint, folder: Path) -> Any:
    """AutoTokenizer imports configs to choose a class, which takes longer than loading a small Llama."""
    if (folder / "tokenizer.json").is_file():
        kind = (checkpoint.read_json("tokenizer_config.json") or {}).get("tokenizer_class")
        is_llama = checkpoint.config.get("model_type") == "llama"
        # GPT2Tokenizer would split text its own way, and not as the file says and the model has learned.
        if kind == "GPT2Tokenizer" or (is_llama and kind in ("TokenizersBackend", "PreTrainedTokenizerFast")):
            return TokenizersBackend.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
