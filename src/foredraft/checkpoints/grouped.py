"""How AWQ, GPTQ and compressed-tensors spell a matrix: integers, with a scale and a zero point for each group.

Only headers are read here. An entry unpacks its matrix when it is asked for it, one byte to a weight.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.checkpoints.entries import PLAIN_FORMATS, Entry, Fp8Entry
from foredraft.checkpoints.quantisation import AWQ, COMPRESSED, USABLE_WEIGHTS, Quantisation
from foredraft.core.errors import TensorError
from foredraft.ops.formats import GROUPED_FORMATS, Format
from foredraft.ops.weight import Weight

_WORD_BITS = 32
_WORD, _BYTE, _FP8 = "I32", "I8", "F8_E4M3"
_INDEX_KINDS = ("I32", "I64")
_AWQ_ROWS = (0, 2, 4, 6, 1, 3, 5, 7)  # that a word's fields belong to, from the lowest
_FOR_ACTIVATIONS = re.compile(r"\.((input|output)_(scale|zero_point)|[qkv]_(scale|zero_point))$")


@dataclass(frozen=True)
class _Grouped(Entry, ABC):
    bits: int
    group_size: int
    scales: Entry
    zeros: Entry | None
    groups: Entry | None  # each column's, under activation order
    zero_offset: int

    def _as_stored(self) -> Weight:
        codes, scales, zeros = self._unpacked()
        shape = self.shape[0], -(-self.shape[1] // self.group_size)
        return Weight.of_groups(codes, scales.expand(shape), zeros.expand(shape), self.bits, self._groups(shape[1]))

    @abstractmethod
    def _unpacked(self) -> tuple[Tensor, Tensor, Tensor]:
        """Unsigned codes [rows, depth], and scales and zero points [rows or 1, groups]."""

    def _groups(self, count: int) -> int | Tensor:
        if self.groups is None:
            return self.group_size
        groups = self.groups.read()
        if (groups == 0).all() or (groups == -1).all():  # as it was made, by a quantiser that had no use for it
            return self.group_size
        if groups.min() < 0 or groups.max() >= count:
            raise TensorError(
                f"{self.file.path} has groups without a scale in {self.groups.stored_name}; download it again"
            )
        return groups


class _Awq(_Grouped):
    def _unpacked(self) -> tuple[Tensor, Tensor, Tensor]:
        assert self.zeros
        codes, zeros = (_rows(each.read().T, self.bits, _AWQ_ROWS) for each in (self, self.zeros))
        return codes, self.scales.read().T, zeros


class _Gptq(_Grouped):
    def _unpacked(self) -> tuple[Tensor, Tensor, Tensor]:
        assert self.zeros
        zeros = (_rows(self.zeros.read().T, self.bits) + self.zero_offset) & ((1 << self.bits) - 1)
        return _columns(self.read().T, self.bits), self.scales.read().T, zeros


class _Compressed(_Grouped):
    """Its integers are signed, and are packed with half of their range added."""

    def _unpacked(self) -> tuple[Tensor, Tensor, Tensor]:
        rows, depth = self.shape
        middle = 1 << (self.bits - 1)
        stored = self.read()
        codes = _columns(stored, self.bits)[:, :depth] if self.kind == _WORD else stored.view(torch.uint8) + middle
        if self.zeros is None:
            zeros = torch.tensor(middle)
        elif self.zeros.kind == _WORD:
            zeros = _rows(self.zeros.read(), self.bits)[:rows]
        else:
            zeros = self.zeros.read().view(torch.uint8) + middle
        return codes, self.scales.read(), zeros


def _columns(words: Tensor, bits: int) -> Tensor:
    """From words that each hold some neighbours in a row, the first in the lowest bits."""
    octets = words.contiguous().view(torch.uint8)
    if bits == 8:
        return octets
    pairs = octets.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def _rows(words: Tensor, bits: int, order: Sequence[int] = ()) -> Tensor:
    """From words that each hold some neighbours in a column."""
    words = words.contiguous()
    codes = torch.empty(len(words), _WORD_BITS // bits, words.shape[1], dtype=torch.uint8)
    for field, row in enumerate(order or range(codes.shape[1])):
        codes[:, row] = words >> bits * field
    return codes.bitwise_and_((1 << bits) - 1).flatten(0, 1)


def join_groups(model: str, entries: dict[str, Entry], quantisation: Quantisation) -> None:
    """Makes one entry, named as a plain weight, of each quantised module's tensors."""
    for name, entry in list(entries.items()):
        module, _, part = name.rpartition(".")
        parts = _Parts(model, module, entries, quantisation)
        if quantisation.method != COMPRESSED:
            if part == "qweight":
                entries[f"{module}.weight"] = parts.awq() if quantisation.method == AWQ else parts.gptq()
        elif part == "weight_packed" or (part == "weight" and entry.kind in (_BYTE, _FP8)):
            entries[f"{module}.weight"] = parts.fp8() if entry.kind == _FP8 else parts.compressed(part)
        elif _FOR_ACTIVATIONS.search(name):
            del entries[name]


@dataclass(frozen=True)
class _Parts:
    """One module's tensors, which are checked against each other as they are taken."""

    model: str
    module: str
    entries: dict[str, Entry]
    quantisation: Quantisation

    def awq(self) -> Entry:
        codes, scales = self._matrix("qweight", [_WORD]), self._matrix("scales", PLAIN_FORMATS)
        count, rows = scales.shape
        if codes.shape[1] * len(_AWQ_ROWS) != rows:
            raise self._misshapen("qweight", "4 bits for each output that has a scale")
        zeros = self._take("qzeros", [_WORD], (count, codes.shape[1]))
        return self._entry(_Awq, codes, (rows, codes.shape[0]), 4, count, scales, zeros, None)

    def gptq(self) -> Entry:
        codes, zeros = self._matrix("qweight", [_WORD]), self._matrix("qzeros", [_WORD])
        (num_words, rows), count = codes.shape, zeros.shape[0]
        bits = self._bits(zeros.shape[1], rows, exactly=True)
        depth = num_words * _WORD_BITS // bits
        scales = self._take("scales", PLAIN_FORMATS, (count, rows))
        groups = self._optional("g_idx", _INDEX_KINDS, (depth,))
        return self._entry(_Gptq, codes, (rows, depth), bits, count, scales, zeros, groups)

    def compressed(self, part: str) -> Entry:
        codes = self._matrix(part, [_BYTE if part == "weight" else _WORD])
        (rows, depth), bits = codes.shape, 8
        if codes.kind == _WORD:
            depth = int(self._take("weight_shape", _INDEX_KINDS, (2,)).read()[1])
            bits = self._bits(codes.shape[1], depth)
        scales = self._scales(rows)
        count = scales.shape[1] if len(scales.shape) == 2 else 1
        found = self.entries.get(f"{self.module}.weight_zero_point")
        if found and found.kind == _WORD:
            zeros = self._optional("weight_zero_point", [_WORD], (-(-rows * bits // _WORD_BITS), count))
        elif found or self.quantisation.needs_zeros:
            zeros = self._take("weight_zero_point", [_BYTE], scales.shape)
        else:
            zeros = None
        groups = self._optional("weight_g_idx", _INDEX_KINDS, (depth,))
        return self._entry(_Compressed, codes, (rows, depth), bits, count, scales, zeros, groups)

    def fp8(self) -> Entry:
        values = self._matrix("weight", [_FP8])
        rows, depth = values.shape
        block, found = self.quantisation.block, self.entries.get(f"{self.module}.weight_scale")
        if block and found and found.shape == (-(-rows // block[0]), -(-depth // block[1])):
            scales = self._matrix("weight_scale", PLAIN_FORMATS)
        else:
            scales = self._scales(rows)
            is_whole = math.prod(scales.shape) == 1
            block = (rows, depth) if is_whole else (1, self._group_size(depth, scales.shape[1]))
        return Fp8Entry(values.file, values.stored_name, values.kind, values.shape, Format.FP8, scales, block)

    def _entry(
        self,
        kind: type[_Grouped],
        codes: Entry,
        shape: tuple[int, int],
        bits: int,
        num_groups: int,
        scales: Entry,
        zeros: Entry | None,
        groups: Entry | None,
    ) -> Entry:
        size = self._group_size(shape[1], num_groups)
        fitting = [each for _, each in GROUPED_FORMATS if num_groups == 1 or not size % each]
        format = GROUPED_FORMATS[bits, max(fitting, default=32)]
        offset = self.quantisation.zero_offset
        return kind(codes.file, codes.stored_name, codes.kind, shape, format, bits, size, scales, zeros, groups, offset)

    def _group_size(self, depth: int, count: int) -> int:
        sizes = *self.quantisation.group_sizes, *([] if depth % count else [depth // count])
        size = next((size for size in sizes if -(-depth // size) == count), None)
        if size is None:
            raise self._misshapen("scales", f"one for each group of its {depth} inputs")
        return size

    def _bits(self, num_words: int, length: int, *, exactly: bool = False) -> int:
        for bits in (4, 8):
            spare = num_words * _WORD_BITS - length * bits
            if 0 <= spare < (1 if exactly else _WORD_BITS):
                return bits
        raise TensorError(
            f"{self.model} stores {self.module} in {num_words * _WORD_BITS / max(1, length):.2g} bits, "
            f"an unsupported quantisation; {USABLE_WEIGHTS}"
        )

    def _scales(self, rows: int) -> Entry:
        scales = self._take("weight_scale", PLAIN_FORMATS)
        if scales.shape not in ((), (1,), (1, 1)) and (len(scales.shape) != 2 or scales.shape[0] != rows):
            raise self._misshapen("weight_scale", f"{rows} rows, or one number")
        return scales

    def _matrix(self, part: str, kinds: Collection[str]) -> Entry:
        entry = self._take(part, kinds)
        if len(entry.shape) != 2:
            raise self._misshapen(part, "two axes")
        return entry

    def _optional(self, part: str, kinds: Collection[str], shape: tuple[int, ...]) -> Entry | None:
        return self._take(part, kinds, shape) if f"{self.module}.{part}" in self.entries else None

    def _take(self, part: str, kinds: Collection[str], shape: tuple[int, ...] | None = None) -> Entry:
        entry = self.entries.pop(f"{self.module}.{part}", None)
        if entry is None or entry.kind not in kinds or shape not in (None, entry.shape) or 0 in entry.shape:
            raise self._misshapen(part, " or ".join(kinds) + (f" of shape {list(shape)}" if shape else ""))
        return entry

    def _misshapen(self, part: str, demand: str) -> TensorError:
        return TensorError(
            f"{self.model} is quantised as {self.quantisation.method!r}, so it needs {self.module}.{part} with "
            f"{demand}; use a complete checkpoint, with the config that belongs to it"
        )
