"""How a tensor file spells each format of weights."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.checkpoints.quantisation import Quantisation
from foredraft.checkpoints.tensor_files import TensorFile
from foredraft.core.errors import TensorError
from foredraft.ops.formats import Format
from foredraft.ops.weight import Weight

QUANTISED_MARK = {"foredraft.quantised": "1"}
"""In the metadata of a file whose I8 tensors are matrices as `Weight.stored` gives them, with that layout's version."""

PLAIN_FORMATS = {"F64": Format.FP32, "F32": Format.FP32, "F16": Format.FP16, "BF16": Format.BF16}
# What some versions of a model's class save, although it follows from the config.
_BUFFERS = re.compile(r"(^|\.)((original_)?inv_freq|(cos|sin)_cached|position_ids|causal_mask|_extra_state)$")


@dataclass(frozen=True)
class Entry:
    file: TensorFile
    stored_name: str
    kind: str  # safetensors' name for its dtype
    shape: tuple[int, ...]  # that it would have in floating point
    format: Format | None  # None for what is no weight that we can read

    def read(self) -> Tensor:
        return self.file.read(self.stored_name)

    def weight(self, transposed: bool) -> Weight:
        weight = self._as_stored()
        return _turned(weight) if transposed else weight

    def numbers(self) -> Tensor:
        """In float32. It may share the file's memory."""
        return self.weight(False).floats() if self.format and self.format.is_quantised else self.read().float()

    def equals(self, other: "Entry") -> bool:
        if self.kind == other.kind and self.kind in PLAIN_FORMATS:  # a large table needs no wider copy
            return torch.equal(self.read(), other.read())
        return torch.equal(self.numbers(), other.numbers())

    def _as_stored(self) -> Weight:
        return Weight.from_stored(Format.INT8, self.read()) if self.format is Format.INT8 else Weight.of(self.read())


@dataclass(frozen=True)
class Resized(Entry):
    """A table without its last rows, or with the last one repeated."""

    whole: Entry

    @classmethod
    def of(cls, whole: Entry, num_rows: int) -> "Resized":
        return cls(whole.file, whole.stored_name, whole.kind, (num_rows, *whole.shape[1:]), whole.format, whole)

    def read(self) -> Tensor:
        return self._as_stored().floats()

    def _as_stored(self) -> Weight:
        return self.whole.weight(False).rows(torch.arange(self.shape[0]).clamp(max=self.whole.shape[0] - 1))


@dataclass(frozen=True)
class Fp8Entry(Entry):
    scales: Entry
    block: tuple[int, int]

    def _as_stored(self) -> Weight:
        return Weight.of_fp8(self.read(), torch.atleast_2d(self.scales.read()), self.block)


@dataclass(frozen=True)
class _Mxfp4(Entry):
    """Its groups lie along the last axis but one of the tensor that it stands for."""

    scales: Entry

    def weight(self, transposed: bool) -> Weight:
        weight = Weight.of_mxfp4(self.read(), self.scales.read())
        return weight if transposed else _turned(weight)


def entries_of(file: TensorFile) -> Iterator[Entry]:
    ours = QUANTISED_MARK.items() <= file.metadata.items()
    int8 = Format.INT8
    for name, (shape, kind) in file.headers.items():
        if ours and kind == "I8" and len(shape) == 2 and not shape[1] % int8.group_bytes:
            yield Entry(file, name, kind, (shape[0], shape[1] // int8.group_bytes * int8.group_size), int8)
        elif not _BUFFERS.search(name):
            yield Entry(file, name, kind, shape, PLAIN_FORMATS.get(kind))


def join_scales(model: str, entries: dict[str, Entry], quantisation: Quantisation) -> None:
    """Makes one entry of each quantised tensor and its scales."""
    for name, entry in list(entries.items()):
        if quantisation.format is Format.FP8 and entry.kind == "F8_E4M3":
            entries[name] = _fp8(model, name, entry, entries.pop(f"{name}_scale_inv", None), quantisation.block)
            entries.pop(f"{name.removesuffix('weight')}activation_scale", None)  # activations are never rounded to FP8
        elif quantisation.format is Format.MXFP4 and name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            entries[stem] = _mxfp4(model, stem, entries.pop(name), entries.pop(f"{stem}_scales", None))


def _fp8(model: str, name: str, values: Entry, scales: Entry | None, block: tuple[int, int] | None) -> Entry:
    shape = values.shape
    blocks: tuple[int, ...] = ()
    if block:
        blocks = (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=False)))
    is_matrix = len(shape) == 2 or (len(shape) > 2 and block is not None)
    if scales is None or not is_matrix or scales.shape != blocks or scales.kind not in PLAIN_FORMATS:
        raise TensorError(
            f"{model} stores {name} as FP8, so it needs {name}_scale_inv in floating point, of shape "
            f"{list(blocks)}; use a complete checkpoint, with the weight_block_size that belongs to it"
        )
    return Fp8Entry(
        values.file, values.stored_name, values.kind, shape, Format.FP8, scales, block or (shape[0], shape[1])
    )


def _mxfp4(model: str, name: str, codes: Entry, scales: Entry | None) -> Entry:
    format = Format.MXFP4
    has_groups = codes.kind == "U8" and len(codes.shape) >= 3 and codes.shape[-1] == format.value_bytes
    if not has_groups or scales is None or (scales.kind, scales.shape) != ("U8", codes.shape[:-1]):
        raise TensorError(
            f"{model} stores {name} as MXFP4, so it needs {name}_blocks with {format.value_bytes} bytes for each "
            f"group, and {name}_scales with one; use a complete checkpoint"
        )
    *stack, rows, groups = scales.shape
    return _Mxfp4(codes.file, codes.stored_name, codes.kind, (*stack, groups * format.group_size, rows), format, scales)


def _turned(weight: Weight) -> Weight:
    """Groups cannot be turned, so quantised weights become the numbers that they stand for."""
    return Weight.of((weight.floats() if weight.format.is_quantised else weight.values).mT)
