"""The format that each matrix of a model is kept in, from how it is stored and what `--weights` asks for."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from foredraft.core.memory import format_bytes
from foredraft.layers.outline import Shapes
from foredraft.ops.formats import Format

_log = logging.getLogger(__name__)

PRECISIONS = {"fp32": Format.FP32, "bf16": Format.BF16, "int8": Format.INT8, "int4": Format.Q4_K}

_MORE_BITS = {
    "v_proj": Format.Q6_K,
    **dict.fromkeys(("down_proj", "w2"), Format.Q5_K),
    **dict.fromkeys(("qkv_proj", "in_proj_qkv"), Format.Q5_K),
}
"""Under int4, by a matrix's role. For their size, values add the most divergence, and then an MLP's outputs."""

_FOR_OTHER_DEPTHS = {Format.Q4_K: Format.Q5_0, Format.Q5_K: Format.Q5_0, Format.Q6_K: Format.INT8}
"""For rows that are no whole blocks of 256. Mostly small models have such rows, and they suffer most from rounding."""


@dataclass(frozen=True)
class Precision:
    format: Format  # of most matrices
    kept: Mapping[Format, Format] = field(default_factory=dict)  # stored formats, and those with the same numbers
    lookups: Collection[str] = ()  # the tables that are no output head

    @classmethod
    def chosen(cls, option: str, stored: Mapping[Format, int], supported: Collection[Format]) -> Self:
        """`stored` counts a checkpoint's weights by their format, and `supported` has those of the backend."""
        exact = {format: format.among(supported) for format in stored}
        most = max(stored, key=stored.__getitem__, default=Format.BF16)
        if option == "auto":
            return cls._as_stored(stored, exact)
        format = PRECISIONS[option]
        if not format.is_quantised:
            return cls(format)
        kept = {each: held for each, held in exact.items() if each.in_blocks or each is Format.MXFP4}
        if not most.in_blocks:
            return cls(format, kept)
        if most.bits == 8 > format.bits:  # the only case in which rounding again gains much and loses little
            return cls(format, {each: held for each, held in kept.items() if each.bits < 8})
        return cls._as_stored(stored, exact)

    @classmethod
    def _as_stored(cls, stored: Mapping[Format, int], exact: Mapping[Format, Format]) -> Self:
        if Format.INT8 in stored:  # our own drafters, whose narrow matrices are saved unrounded
            return cls(Format.INT8)
        if Format.FP8 in stored:
            return cls(exact[Format.FP8], {each: held for each, held in exact.items() if held.is_quantised})
        dense = [format for format in stored if format is not Format.MXFP4]
        most = max(dense, key=stored.__getitem__, default=Format.BF16)
        return cls(most if most.in_blocks else exact.get(most, most), exact)

    def of_matrix(self, name: str, shape: tuple[int, ...], stored: Format) -> Format:
        if stored in self.kept:
            return self.kept[stored]
        role = name.removesuffix(".weight").rpartition(".")[2]
        return self._changed(stored, shape[-1], _MORE_BITS.get(role, Format.Q4_K))

    def of_table(self, name: str, shape: tuple[int, ...], stored: Format) -> Format:
        """Of an embedding or an output head."""
        if stored in self.kept and stored is not Format.FP8:
            return self.kept[stored]
        return self._changed(stored, shape[-1], Format.Q4_K if name in self.lookups else Format.Q6_K)

    def of_exact(self, stored: Format) -> Format:
        """Of a matrix that is spared quantisation."""
        return self.kept[stored] if stored in self.kept and stored is not Format.FP8 else self.format.unquantised

    def _changed(self, stored: Format, depth: int, under_int4: Format) -> Format:
        if self.format is not Format.Q4_K:
            return self.format if self.format is Format.INT8 else self.format.unquantised
        format = _FOR_OTHER_DEPTHS[under_int4] if depth % under_int4.group_size else under_int4
        return stored if stored.in_blocks and stored.bits <= format.bits else format


def report_conversions(model: str, shapes: Shapes, stored: Callable[[str], Format], held: Mapping[str, Format]) -> None:
    """Warns where a quantised file's weights take more memory than they do in the file, or are rounded again."""

    def names_of(names: Collection[str]) -> str:
        return ", ".join(sorted({str(stored(name)) for name in names}))

    def size_of(names: Collection[str], format_of: Callable[[str], Format]) -> str:
        return format_bytes(round(sum(math.prod(shapes[name]) * format_of(name).bytes_per_weight for name in names)))

    changed = [name for name in shapes if stored(name).in_blocks and held[name] is not stored(name)]
    if widened := [name for name in changed if held[name] is stored(name).widened is not Format.MXFP4]:
        _log.warning(
            "%s has %s of weights in %s, which run in a wider form with the same numbers and take %s of memory",
            model,
            size_of(widened, stored),
            names_of(widened),
            size_of(widened, held.__getitem__),
        )
    if rounded := [name for name in changed if held[name].is_quantised and held[name] is not stored(name).widened]:
        _log.warning(
            "%s is quantised already, and its %s weights are rounded a second time; --weights auto keeps them",
            model,
            names_of(rounded),
        )
