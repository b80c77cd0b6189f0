"""A GGUF's tensors as entries, and the undoing of what a converter did to them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from foredraft.checkpoints.entries import PLAIN_FORMATS, Entry
from foredraft.checkpoints.gguf.container import Container
from foredraft.core.errors import TensorError
from foredraft.ops.formats import Format
from foredraft.ops.weight import Weight


@dataclass(frozen=True)
class GgufEntry(Entry):
    changes: tuple[Callable[[Tensor], Tensor], ...] = ()  # to what the file holds: numbers, or quantised rows' bytes

    @classmethod
    def of(cls, container: Container, name: str) -> Self:
        shape, kind = container.header(name)
        return cls(container.tensors[name], name, kind, shape, PLAIN_FORMATS.get(kind) or _quantised_format(kind))

    @property
    def is_plain(self) -> bool:
        return self.kind in PLAIN_FORMATS

    def read(self) -> Tensor:
        tensor = super().read()
        for change in self.changes:
            tensor = change(tensor)
        return tensor

    def numbers(self) -> Tensor:
        return self.read().float() if self.is_plain else self._as_stored().floats()

    def vector(self, longest: int) -> list[float]:
        if not self.is_plain or len(self.shape) != 1 or self.shape[0] > longest:
            raise self.misshapen("a short vector of plain numbers")
        return self.numbers().tolist()

    def misshapen(self, demand: str) -> TensorError:
        return TensorError(
            f"{self.file.path} has {self.stored_name} in {self.kind} of shape {list(self.shape)}, but it must be "
            f"{demand}; convert the model again"
        )

    def changed(self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...] | None = None) -> Self:
        """Unless the tensor is plain, `change` must leave its last axis as it is."""
        return replace(self, changes=(*self.changes, change), shape=shape or self.shape)

    def in_split_halves(self, head_size: int) -> Self:
        """Of queries or keys whose rows the converter has put in pairs, which is how llama.cpp rotates Llama's."""
        if self.shape[0] % head_size or head_size % 2:
            return self  # its shape will be refused
        return self.changed(lambda rows: rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2))

    def _as_stored(self) -> Weight:
        if self.is_plain:
            return Weight.of(self.read())
        import gguf

        return Weight.of(torch.from_numpy(gguf.dequantize(self.read().numpy(), gguf.GGMLQuantizationType[self.kind])))


def _quantised_format(kind: str) -> Format | None:
    return Format.FP32 if "Q" in kind or kind == "MXFP4" else None
