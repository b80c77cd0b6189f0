"""The `Ops` of the native kernels."""

import itertools
import os
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from foredraft.core.batch import Visibility
from foredraft.core.cores import FreeCores
from foredraft.core.errors import OptionError
from foredraft.ops import _native
from foredraft.ops.cpu.experts import PackedExperts
from foredraft.ops.cpu.linear import PackedLinear, SeparatelyGated
from foredraft.ops.cpu.mixers import NativeCacheLayer, NativeConvolution, NativeDeltaRule
from foredraft.ops.cpu.panels import BF16_FORMATS, FORMATS, Arena, Bytes, Packer, Panels, checked_count, share_panels
from foredraft.ops.cpu.replay import Recordings
from foredraft.ops.cpu.rowwise import NativeRowwise
from foredraft.ops.device import HOST
from foredraft.ops.protocol import (
    SILU,
    ConvolutionWeights,
    DeltaWeights,
    Expert,
    Floats,
    Gate,
    Ids,
    Keys,
    Norm,
    Result,
    Routing,
    Scan,
)
from foredraft.ops.weight import Weight

INSTRUCTION_SETS = (
    "avx512-bf16",
    "avx512-vnni",
    "avx512",
    "avx-vnni",
    "avx2",
    "neon-i8mm",
    "neon-dotprod",
    "neon",
    "portable",
)


def supported_instruction_sets() -> list[str]:
    """The preferred one first. Intel's bf16 dot product is no faster than its fp32 products, and it rounds more."""
    supported = [isa for isa in INSTRUCTION_SETS if _native.supports(isa)]
    return sorted(supported, key=lambda isa: isa == "avx512-bf16" and _native.made_by_intel())


def _as_it_lies(matrix: Tensor) -> tuple[Floats, bool]:
    """A contiguous array, and whether that is the transpose, which spares a copy."""
    transposed = matrix.stride(1) != 1
    return (matrix.T if transposed else matrix).detach().contiguous().numpy(), transposed


class CpuOps(NativeRowwise):
    device = HOST
    formats = FORMATS
    device_race = None
    has_int8_cache = True
    num_first_runs = 0

    def __init__(self, threads: int, isa: str | None = None, free_cores: FreeCores | None = None) -> None:
        supported = supported_instruction_sets()
        isa = isa or os.environ.get("FOREDRAFT_ISA") or supported[0]
        if isa not in supported:
            raise OptionError(f"FOREDRAFT_ISA is {isa!r}, but this processor runs only {', '.join(supported)}")
        self.description = f"cpu ({isa})"
        self.draft_precision = "auto" if isa == "portable" else "int8"  # which it has no dot product for
        super().__init__(_native.Kernels(isa, threads))
        self._packer = Packer(self.kernels, BF16_FORMATS.get(isa, _native.Format.BF16), Arena())
        self.layout = self._packer.layout
        self._free_cores = free_cores

    def pack(
        self,
        weights: Sequence[Weight],
        *,
        biases: Sequence[Tensor] | None = None,
        norm: Norm | None = None,
        gate: Gate | None = None,
        filled: Sequence[Bytes] | None = None,
    ) -> PackedLinear | SeparatelyGated:
        """`filled` is what `panel_bytes` gave for the same weights and `layout`. It spares reading and packing them."""
        starts = [0, *(end for end in range(1, len(weights)) if not share_panels(weights[end - 1], weights[end]))]
        spans = itertools.starmap(slice, itertools.pairwise([*starts, len(weights)]))
        runs = []
        for own, memory in zip(spans, checked_count(filled, len(starts)), strict=True):
            runs.append(Panels(self._packer, weights[own], gate if len(starts) == 1 else None, filled=memory))
            runs[-1].fill(weights[own], biases and biases[own])
        packed = PackedLinear(self.kernels, runs, norm)
        return SeparatelyGated(self, packed, gate) if gate and len(runs) > 1 else packed

    def pack_experts(
        self,
        source: Callable[[int], Expert],
        routing: Routing,
        gate: Gate = SILU,
        *,
        filled: Sequence[Bytes] | None = None,
    ) -> PackedExperts:
        return PackedExperts(self, self._packer, source, routing, gate, filled)

    def delta_rule(self, weights: DeltaWeights) -> NativeDeltaRule:
        return NativeDeltaRule(self.kernels, weights)

    def short_convolution(self, weights: ConvolutionWeights) -> NativeConvolution:
        return NativeConvolution(self.kernels, weights)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        columns = 2 * self.kernels.lanes
        width = right.shape[1]
        padded = functional.pad(right, (0, -width % columns)) if width % columns else right
        panels = padded.unflatten(1, (-1, columns)).transpose(0, 1).contiguous().flatten(1).view(torch.uint8)
        out = torch.empty(len(left), width)
        matrix = _native.Matrix(panels.numpy(), _native.Format.FP32, self.kernels.lanes, len(right), width)
        self.kernels.linear(left.detach().contiguous().numpy(), matrix, out.numpy(), False)
        return out

    def rounded_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if not self.kernels.has_rounded_product:  # PyTorch's product is MKL's, which beats ours on Intel alone
            return left.detach() @ right.detach() if _native.made_by_intel() else self.matmul(left, right)
        out = torch.empty(len(left), right.shape[1], dtype=torch.float32)
        self.kernels.rounded_product(*_as_it_lies(left), *_as_it_lies(right.T), out.numpy())
        return out

    def cache_layer(self, keys: Tensor, values: Tensor) -> NativeCacheLayer:
        return NativeCacheLayer(self.kernels, keys, values)

    def plan_slots(self, slots: Sequence[int]) -> _native.Slots:
        return _native.Slots(slots)

    def plan_views(self, visibility: Visibility) -> _native.Views:
        return _native.Views(
            visibility.row_starts, visibility.pages, visibility.begins, visibility.ends, visibility.branches
        )

    def plan_scan(self, scan: Scan) -> _native.Scan:
        return _native.Scan(scan.seats, scan.row_starts, scan.num_certain, scan.parents, scan.trials())

    def replay(self) -> Recordings:
        return Recordings(self.kernels, self._count_first_run)

    def in_team(self, function: Callable[[], Result]) -> Result:
        if not self._free_cores:
            return self.kernels.in_team(function)
        with self._free_cores.step() as most_threads:
            return self.kernels.in_team(function, most_threads)

    def seconds_in_kernels(self) -> float:
        return _native.seconds_in_kernels()

    def race(self, scores: Floats, token_ids: Ids, keys: Keys) -> list[int]:
        return _native.race(scores, token_ids, keys)

    def best(self, logits: Floats, count: int) -> tuple[Ids, Floats]:
        columns = np.empty((len(logits), count), np.int64)
        chances = np.empty((len(logits), count), np.float32)
        self.kernels.best(logits, columns, chances)
        return columns, chances

    def _count_first_run(self) -> None:
        self.num_first_runs += 1
