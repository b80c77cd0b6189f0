"""A model in GGUF files, in the terms of one that transformers saved."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from foredraft.checkpoints.entries import Entry
from foredraft.checkpoints.gguf.container import Container, GgufFile
from foredraft.checkpoints.gguf.dialects import dialect_of
from foredraft.checkpoints.gguf.source import Source
from foredraft.checkpoints.gguf.vision.kinds import read_projector
from foredraft.checkpoints.gguf.vision.projector import Projector
from foredraft.core.config import Name
from foredraft.core.errors import CheckpointError

_log = logging.getLogger(__name__)


class GgufModel:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.container = Container(source.path)
        self.metadata = self.container.metadata
        self.dialect = dialect_of(self.container)
        self.config = self.dialect.config
        self.projector: Projector | None = None
        self.image_refusal = (
            "has its vision part in Ollama's own form, which is not supported; name the model's mmproj file as --mmproj"
            if any(name.startswith("v.") for name in self.container.tensors)
            else "reads only text, as it has no mmproj file; if the model takes images, name that file as --mmproj"
        )

    def open_projector(self, choice: Name) -> None:
        """`choice` is auto, none or a file. One that was only found may be another model's, and so stops no start."""
        if choice == "none":
            self.image_refusal = "reads only text under --mmproj none; leave that out"
        elif choice != "auto":
            self.projector = read_projector(Path(os.path.expanduser(choice)), self.dialect)
        elif self.source.projector:
            try:
                self.projector = read_projector(self.source.projector, self.dialect)
            except CheckpointError as error:
                self.image_refusal = f"reads only text, as {error}"
                _log.warning("%s %s", self.container.path.name, self.image_refusal)
        if self.projector:
            self.config = self.projector.config

    @property
    def files(self) -> list[GgufFile]:
        """Those of the decoder, which alone decide what is cached of it."""
        return self.container.parts

    def entries(self) -> Iterator[tuple[str, Entry]]:
        """Under the names that transformers saves."""
        return self.dialect.entries()
