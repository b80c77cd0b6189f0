"""A model in GGUF files, in the terms of one that transformers saved."""

from collections.abc import Iterator
from functools import cached_property

from foredraft.checkpoints.entries import Entry
from foredraft.checkpoints.gguf.container import Container, GgufFile
from foredraft.checkpoints.gguf.dialects import dialect_of
from foredraft.checkpoints.gguf.source import Source


class GgufModel:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.container = Container(source.path)
        self.metadata = self.container.metadata
        self.dialect = dialect_of(self.container)
        self.config = self.dialect.config

    @cached_property
    def projector(self) -> Container | None:
        path = self.source.projector
        return Container(path) if path else None

    @property
    def files(self) -> list[GgufFile]:
        """Those of the decoder, which alone decide what is cached of it."""
        return self.container.parts

    def entries(self) -> Iterator[tuple[str, Entry]]:
        """Under the names that transformers saves."""
        return self.dialect.entries()
