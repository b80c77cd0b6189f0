"""From the name that a user gives to a GGUF: on disk, in Ollama's store, or on the hub, in that order."""

import os
import re
from contextlib import suppress
from pathlib import Path

from foredraft.checkpoints.gguf import filenames
from foredraft.checkpoints.gguf.container import is_gguf
from foredraft.checkpoints.gguf.hub import Repository
from foredraft.checkpoints.gguf.ollama import find_in_ollama, not_in_ollama
from foredraft.checkpoints.gguf.source import Source
from foredraft.core.config import Name
from foredraft.core.errors import CheckpointError

_ON_HUB = re.compile(
    r"(?P<host>(https?://)?(hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(:(?P<tag>.+)|/(blob|resolve)/main/(?P<file>[^?]+)(\?.*)?|/tree/main|/)?",
    re.ASCII,
)
_HUB_IN_OLLAMA = ("hf.co", "huggingface.co")


def find_gguf(name: Name) -> Source | None:
    """None for what may be a model in the Hugging Face format."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        names = _files_in(path)
        return None if filenames.has_other_weights(names) else _in_folder(path, names)
    if os.path.exists(path):
        return _with_projector(path) if is_gguf(path) or (_is_named_gguf(path) and path.is_file()) else None
    source = _by_name(name) if isinstance(name, str) else None
    if source is None and _is_named_gguf(path):
        raise CheckpointError(f"the file {os.fspath(name)} does not exist; check its path")
    return source


def _by_name(name: str) -> Source | None:
    before, colon, tag = name.rpartition(":")
    folder = Path(os.path.expanduser(before))
    if before and (source := _in_folder(folder, _files_in(folder), tag)):
        return source
    if on_hub := _ON_HUB.fullmatch(name):
        return _on_hub(on_hub["repository"], on_hub["tag"] or on_hub["file"], has_host=bool(on_hub["host"]))
    source = find_in_ollama(name)
    if source is None and colon and "/" not in name:
        raise not_in_ollama(name)
    return source


def _on_hub(name: str, tag: str | None, *, has_host: bool) -> Source | None:
    """Without a host or a tag, the name is first of all that of a model in the Hugging Face format."""
    if not (tag or has_host):
        if _is_named_gguf(Path(name)):
            return None
        repository = Repository(name)
        cached = repository.cached_files
        is_likely = repository.is_named_gguf or filenames.models_among(cached)
        return repository.usual() if is_likely and not filenames.has_other_weights(cached) else None
    pulled = [*([] if has_host else [name]), *(f"{host}/{name}" for host in _HUB_IN_OLLAMA)]
    if source := next(filter(None, (find_in_ollama(f"{each}:{tag or 'latest'}") for each in pulled)), None):
        return source
    if tag and tag != "latest":
        return Repository(name).with_tag(tag)
    if source := Repository(name).usual():
        return source
    raise CheckpointError(f"{name} is no repository of GGUF files; name it as just {name}")


def _in_folder(folder: Path, names: list[str], tag: str | None = None) -> Source | None:
    if not (models := filenames.models_among(names)):
        return None
    if tag is None and len(models) > 1:
        raise CheckpointError(
            f"{folder} holds several models; name one of its files, or add a colon and one of "
            f"{filenames.described(models)}"
        )
    if not (model := models[0] if tag is None else filenames.tagged(models, tag)):
        raise CheckpointError(f"{folder} has no GGUF with the tag {tag}; use one of {filenames.described(models)}")
    present = next(filter(names.__contains__, filenames.part_names(model)), model)  # which can say what is missing
    return _with_projector(folder / present)


def _with_projector(path: Path) -> Source:
    projector = filenames.projector_of(path.name, _files_in(path.parent))
    return Source(path, path.with_name(projector) if projector else None)


def _files_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return [path.name for path in folder.iterdir() if path.is_file()]
    return []


def _is_named_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"
