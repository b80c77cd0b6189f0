"""A GGUF's tensors as entries, and the undoing of what a converter did to them. Nothing is read until it is used."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from foredraft.checkpoints.entries import PLAIN_FORMATS, Entry
from foredraft.checkpoints.gguf.container import Container
from foredraft.core.errors import TensorError
from foredraft.ops.formats import GGUF_FORMATS, Format
from foredraft.ops.weight import Weight


@dataclass(frozen=True)
class GgufEntry(Entry):
    changes: tuple[Callable[[Tensor], Tensor], ...] = ()  # to what the file holds: numbers, or quantised rows' bytes
    columns: Tensor | None = field(default=None, compare=False)  # the stored column that each of its own is

    @classmethod
    def of(cls, container: Container, name: str) -> Self:
        shape, kind = container.header(name)
        return cls(container.tensors[name], name, kind, shape, PLAIN_FORMATS.get(kind) or GGUF_FORMATS.get(kind))

    @property
    def is_plain(self) -> bool:
        return self.kind in PLAIN_FORMATS

    def read(self) -> Tensor:
        tensor = super().read()
        for change in self.changes:
            tensor = change(tensor)
        return tensor

    def numbers(self) -> Tensor:
        if self.is_plain and self.columns is None:
            return self.read().float()
        return self._as_stored().floats().view(self.shape)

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

    def computed(self, function: Callable[[Tensor], Tensor]) -> Self:
        """With a function of each number, in float32."""
        self._require_plain()
        return replace(self.changed(lambda numbers: function(numbers.float())), kind="F32", format=Format.FP32)

    def item(self, number: int) -> Self:
        """One of a stack."""
        return self.changed(lambda stack: stack[number], self.shape[1:])

    def rows(self, which: slice | Tensor) -> Self:
        if len(self.shape) == 1:
            self._require_plain()
        count = len(range(self.shape[0])[which] if isinstance(which, slice) else which)
        return self.changed(lambda rows: rows[which], (count, *self.shape[1:]))

    def parts(self, *sizes: int) -> list[Self]:
        """Of a fused tensor, whose rows are those of several, one after the other."""
        if min(sizes) < 1 or sum(sizes) != self.shape[0]:
            raise self.misshapen(f"{len(sizes)} tensors in one, of the sizes that the file's keys give")
        return [self.rows(slice(*edges)) for edges in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def with_columns(self, sources: Tensor) -> Self:
        return replace(self, columns=sources)

    def with_one_input_channel(self) -> Self:
        """Of a depthwise convolution's kernels, from which the converter drops that axis."""
        self._require_plain()
        return (
            self
            if len(self.shape) != 2
            else self.changed(lambda rows: rows[:, None], (self.shape[0], 1, self.shape[1]))
        )

    def in_split_halves(self, head_size: int) -> Self:
        """Of queries or keys whose rows the converter has put in pairs, which is how llama.cpp rotates Llama's."""
        if self.shape[0] % head_size or head_size % 2:
            raise self.misshapen(f"whole heads of {head_size} rows, in pairs")
        if len(self.shape) == 1:
            self._require_plain()
        return self.changed(lambda rows: rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2))

    def _require_plain(self) -> None:
        if not self.is_plain:
            raise self.misshapen("in plain numbers")

    def _as_stored(self) -> Weight:
        stored = self.read()
        weight = (
            Weight.of(stored)
            if self.is_plain
            else Weight.of_gguf(self.kind, stored if stored.ndim > 1 else stored[None])
        )
        return weight if self.columns is None else weight.permuted(self.columns)
