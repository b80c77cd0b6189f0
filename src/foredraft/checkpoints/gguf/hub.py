"""One GGUF model of a repository on the Hugging Face hub. What is in the hub's cache is used without the network."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from foredraft.checkpoints.gguf import filenames
from foredraft.checkpoints.gguf.source import Source
from foredraft.checkpoints.remembered import remembered
from foredraft.core.errors import CheckpointError

_log = logging.getLogger(__name__)


class Repository:
    def __init__(self, name: str) -> None:
        self._name = name
        self.is_named_gguf = "gguf" in name.lower()
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        newest_first = sorted(snapshots.glob("*"), key=lambda folder: -folder.stat().st_mtime)
        self._cached = {folder: _files_in(folder) for folder in newest_first}
        self._listed: list[str] | None = None

    @property
    def cached_files(self) -> list[str]:
        return [name for names in self._cached.values() for name in names]

    def with_tag(self, tag: str) -> Source:
        if source := self._in_cache(tag):
            return source
        if not (models := filenames.models_among(self._listing())):
            raise CheckpointError(f"{self._name} has no GGUF files; name it without :{tag}")
        if not (model := filenames.tagged(models, tag)):
            raise CheckpointError(
                f"{self._name} has no GGUF with the tag {tag}; use one of {filenames.described(models)}"
            )
        return self._downloaded(model)

    def usual(self) -> Source | None:
        """None if it is no repository of GGUF files. Another file in the cache does not stand in for the usual one."""
        if self.is_named_gguf and (source := self._in_cache(filenames.USUAL_TAGS[0])):
            return source
        cached = filenames.models_among(self.cached_files)
        try:
            model = remembered(["usual GGUF", self._name], self._usual_name, model=self._name)
        except CheckpointError:
            if not (cached and (source := self._in_cache(cached[0]))):
                raise
            _log.warning(
                "huggingface.co cannot be asked for the usual file of %s, so %s is used", self._name, cached[0]
            )
            return source
        if source := model and self._in_cache(model):
            return source
        return self._downloaded(model) if (model := self._usual_name()) else None

    def _usual_name(self) -> str | None:
        models = filenames.models_among(self._listing())
        if not models or filenames.has_other_weights(self._listing()):
            return None
        return next(filter(None, (filenames.tagged(models, tag) for tag in filenames.USUAL_TAGS)), min(models))

    def _in_cache(self, tag: str) -> Source | None:
        for folder, names in self._cached.items():
            model = filenames.tagged(filenames.models_among(names), tag)
            if model and set(filenames.part_names(model)) <= set(names):
                projector = filenames.projector_of(model, names, one_model=True)
                return Source(folder / model, folder / projector if projector else None)
        return None

    def _listing(self) -> list[str]:
        if self._listed is None:
            with self._explaining("list of files"):
                self._listed = list(huggingface_hub.list_repo_files(self._name))
        return self._listed

    def _downloaded(self, model: str) -> Source:
        """All from one revision, and the projector first: a model that is in the cache is then whole."""
        projector = filenames.projector_of(model, self._listing(), one_model=True)
        wanted = [*([projector] if projector else []), *filenames.part_names(model)]
        if missing := [name for name in wanted if name not in self._listing()]:
            raise CheckpointError(f"{self._name} lacks the part {missing[0]}; use another tag")
        folder = None
        for name in wanted:
            with self._explaining(name):
                path = huggingface_hub.hf_hub_download(self._name, name, revision=folder.name if folder else None)
            folder = Path(path).parents[len(PurePosixPath(name).parts) - 1]
        assert folder, "a model has a part"
        return Source(folder / model, folder / projector if projector else None)

    @contextmanager
    def _explaining(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except hub_errors.GatedRepoError as error:
            raise CheckpointError(f"{self._name} is gated; accept its terms on huggingface.co and log in") from error
        except hub_errors.RepositoryNotFoundError as error:
            raise CheckpointError(
                f"{self._name} was not found, neither on this machine nor on huggingface.co; "
                "check the name, and log in if the model is private"
            ) from error
        except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
            reason = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise CheckpointError(
                f"{self._name} is not downloaded, and its {wanted} could not be fetched from huggingface.co "
                f"({reason}); check the name, your access and the network"
            ) from error


def _files_in(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
