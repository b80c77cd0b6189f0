"""A GGUF file, or the parts of a split one: its keys, and its tensors under the file's own names."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foredraft.checkpoints.gguf.filenames import part_names
from foredraft.checkpoints.gguf.metadata import Metadata
from foredraft.checkpoints.tensor_files import Header, TensorFile, damaged
from foredraft.core.errors import CheckpointError

MAGIC = b"GGUF"

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


class GgufFile(TensorFile):
    """A quantised tensor is read as the bytes of its rows. Each is mapped by itself, to be resident only while held."""

    keys: Metadata

    def release(self) -> None:
        pass

    def _read_headers(self) -> dict[str, Header]:
        from foredraft.checkpoints.gguf.header import HeaderReader, UnsupportedError  # other models never import gguf

        if not is_gguf(self.path):
            self.path.open("rb").close()  # one that may not be read says so
            raise CheckpointError(f"{self.path} is no GGUF file, as it does not begin with GGUF; download it again")
        try:
            reader = HeaderReader(self.path)
        except UnsupportedError as error:
            raise CheckpointError(f"{self.path} {error}") from None
        except (ValueError, OverflowError) as error:
            raise damaged(self.path, error) from error
        self.keys = Metadata(str(self.path), reader.decoders())
        self._placements = reader.placements
        return {name: Header(place.shape, place.kind) for name, place in self._placements.items()}

    def _read(self, name: str) -> Tensor:
        shape, kind, offset, row_bytes = self._placements[name]
        mapped = np.memmap(self.path, np.uint8, "c", offset, (*shape[:-1], row_bytes))
        return torch.from_numpy(mapped).view(_DTYPES.get(kind, torch.uint8))


class Container:
    def __init__(self, path: Path) -> None:
        """Any part of a split file stands for all."""
        first = GgufFile(path)
        self.parts = [first] if (first.keys.optional("split.count", int) or 1) == 1 else _all_parts(first)
        self.path = self.parts[0].path
        self.metadata = self.parts[0].keys
        self.tensors: dict[str, GgufFile] = {}  # each with the part that holds it
        for part in self.parts:
            if twice := self.tensors.keys() & part.headers:
                raise CheckpointError(
                    f"{part.path} repeats the tensor {min(twice)!r} of another part; download it again"
                )
            self.tensors |= dict.fromkeys(part.headers, part)
        promised = self.metadata.optional("split.tensors.count", int)
        if len(self.parts) > 1 and promised not in (None, len(self.tensors)):
            raise CheckpointError(
                f"the parts of {self.path} hold {len(self.tensors)} of its {promised} tensors; download them again"
            )

    @property
    def architecture(self) -> str:
        return self.metadata.needed("general.architecture", str)

    def header(self, name: str) -> Header:
        if name not in self.tensors:
            raise CheckpointError(f"{self.path} lacks the tensor {name}; convert the model again")
        return self.tensors[name].headers[name]

    def read(self, name: str) -> Tensor:
        return self.tensors[name].read(name)


def is_gguf(path: Path) -> bool:
    """By its content, as Ollama's files have no extension."""
    with suppress(OSError):
        if path.is_file():  # opening a pipe would wait for ever
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def _all_parts(given: GgufFile) -> list[GgufFile]:
    count = given.keys.needed("split.count", int)
    paths = [given.path.with_name(name) for name in part_names(given.path.name)]
    if len(paths) != count:
        raise CheckpointError(
            f"{given.path} is one of {count} parts, but its name does not say so; "
            f"give the parts back their names, which end like -00001-of-{count:05}.gguf"
        )
    parts = []
    for number, path in enumerate(paths):
        if not path.exists():
            raise CheckpointError(f"{path} is missing, which is part {number + 1} of {count}; download it too")
        part = given if path == given.path else GgufFile(path)
        if (part.keys.optional("split.no", int), part.keys.optional("split.count", int)) != (number, count):
            raise CheckpointError(f"{path} is not part {number + 1} of {count}, despite its name; download it again")
        parts.append(part)
    return parts
