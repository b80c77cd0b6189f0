"""The native CPU backend: packs weights into panels and hands arrays to the C++ kernels."""

import os
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch  # before the extension, which then shares PyTorch's OpenMP threads
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from foredraft.batch import Visibility
from foredraft.errors import OptionError
from foredraft.memory import Region
from foredraft.ops import _native
from foredraft.ops.protocol import Floats, HeadNorms, Ids, Keys, Norm

INSTRUCTION_SETS = ("avx512", "avx2", "portable")

_ARENA_BYTES = 256 << 20
_CACHE_LINE_BYTES = 64


def supported_instruction_sets() -> list[str]:
    return [isa for isa in INSTRUCTION_SETS if _native.supports(isa)]


def _array(tensor: Tensor) -> NDArray[Any]:
    """A NumPy view, kept on the tensor: every layer reuses a pass's buffers, and a new view costs microseconds."""
    array: NDArray[Any] | None = tensor.__dict__.get("_array")
    if array is None:
        array = tensor.__dict__["_array"] = (
            tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
        ).numpy()
    return array


class _Arena:
    """Lays matrices end to end in huge pages, which separate allocations would be too small to fill."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = -(-count * dtype.itemsize // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        if size > len(self._free):
            self._free = Region(max(size, _ARENA_BYTES), huge_pages=True).bytes
        taken, self._free = self._free[:size], self._free[size:]
        return taken.view(dtype)[:count]


def _in_panels(parts: Sequence[Tensor], lanes: int, gated: bool) -> Tensor:
    """Group the rows of [out, in] matrices as [panels, 2, lanes, in]. A gated panel pairs gate and up rows."""

    def padded(matrix: Tensor, multiple: int) -> Tensor:
        missing = -len(matrix) % multiple
        return functional.pad(matrix, (0, 0, 0, missing)) if missing else matrix

    if gated:
        return torch.stack([padded(part, lanes).unflatten(0, (-1, lanes)) for part in parts], dim=1)
    whole = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return padded(whole, 2 * lanes).reshape(-1, 2, lanes, whole.shape[1])


class PackedLinear:
    def __init__(self, kernels: _native.Kernels, matrix: _native.Matrix, by_row: Tensor, width: int) -> None:
        self._multiply = kernels.linear
        self._lanes = kernels.lanes
        self._matrix = matrix
        self._by_row = by_row  # the packed memory, viewed as [panels, 2, lanes, in]
        self._width = width

    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = torch.empty(inputs.shape[0], self._width, dtype=torch.float32)
        self._multiply(_array(inputs), self._matrix, _array(out), False)
        return out

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        self._multiply(_array(inputs), self._matrix, _array(residual), True)
        return residual

    def rows(self, ids: Sequence[int]) -> Tensor:
        vectors, lanes = np.divmod(np.asarray(ids), self._lanes)
        found = _array(self._by_row)[vectors // 2, vectors % 2, lanes]
        return torch.from_numpy(np.ascontiguousarray(found)).view(self._by_row.dtype).float()


class NativeCacheLayer:
    def __init__(self, kernels: _native.Kernels, keys: Tensor, values: Tensor) -> None:
        self._kernels = kernels
        self._cache = _native.Cache(_array(keys), _array(values))
        self._kv_width = 2 * keys.shape[1] * keys.shape[2]

    def store(self, qkv: Tensor, rotation: Tensor, norms: HeadNorms | None, slots: Any) -> None:
        query, key, epsilon = (_array(norms.query), _array(norms.key), norms.epsilon) if norms else (None, None, 0.0)
        self._kernels.rotate_and_store(_array(qkv), _array(rotation), query, key, epsilon, self._cache, slots)

    def attend(self, qkv: Tensor, views: Any, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = torch.empty(qkv.shape[0], qkv.shape[1] - self._kv_width, dtype=torch.float32)
        self._kernels.attend(_array(qkv), self._cache, views, _array(out))
        return out


class CpuOps:
    def __init__(self, threads: int, isa: str | None = None) -> None:
        supported = supported_instruction_sets()
        isa = isa or os.environ.get("FOREDRAFT_ISA") or supported[0]
        if isa not in supported:
            raise OptionError(f"FOREDRAFT_ISA is {isa!r}, but this processor runs only {', '.join(supported)}")
        self.description = f"cpu ({isa})"
        self._kernels = _native.Kernels(isa, threads)
        self._arena = _Arena()

    def linear(
        self,
        weights: Sequence[Tensor],
        dtype: torch.dtype,
        *,
        biases: Sequence[Tensor] | None = None,
        norm: Norm | None = None,
        gated: bool = False,
    ) -> PackedLinear:
        lanes = self._kernels.lanes
        source = _in_panels(weights, lanes, gated)
        num_panels, depth = len(source), source.shape[-1]
        panels = self._arena.take(source.numel(), dtype).view(num_panels, depth, 2 * lanes)
        if dtype == torch.bfloat16:  # a panel's two halves share 32-bit lanes; see load_pair in csrc/vector.h
            by_row = panels.view(num_panels, depth, lanes, 2).permute(0, 3, 2, 1)
        else:
            by_row = panels.view(num_panels, depth, 2, lanes).permute(0, 2, 3, 1)
        by_row.copy_(source)
        bias = None if biases is None else _array(_in_panels([b[:, None] for b in biases], lanes, gated).flatten())
        width = len(weights[0]) if gated else sum(len(weight) for weight in weights)
        norm_weight, epsilon = (_array(norm.weight), norm.epsilon) if norm else (None, 0.0)
        matrix = _native.Matrix(_array(panels), width, gated, bias, norm_weight, epsilon)
        return PackedLinear(self._kernels, matrix, by_row, width)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        columns, width = 2 * self._kernels.lanes, right.shape[1]
        padded = functional.pad(right, (0, -width % columns)) if width % columns else right
        panels = padded.unflatten(1, (-1, columns)).transpose(0, 1).contiguous()
        out = torch.empty(len(left), width)
        matrix = _native.Matrix(panels.detach().numpy(), width, False, None, None, 0.0)
        self._kernels.linear(left.detach().contiguous().numpy(), matrix, out.numpy(), False)
        return out

    def norm(self, inputs: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(inputs)
        self._kernels.norm(_array(inputs), _array(norm.weight), norm.epsilon, _array(out))
        return out

    def cache_layer(self, keys: Tensor, values: Tensor) -> NativeCacheLayer:
        return NativeCacheLayer(self._kernels, keys, values)

    def plan_slots(self, slots: Sequence[int]) -> _native.Slots:
        return _native.Slots(slots)

    def plan_views(self, visibility: Visibility) -> _native.Views:
        return _native.Views(
            visibility.row_starts, visibility.pages, visibility.begins, visibility.ends, visibility.branches
        )

    def race(self, scores: Floats, token_ids: Ids, keys: Keys) -> list[int]:
        return _native.race(scores, token_ids, keys)

    def argmax(self, logits: Tensor) -> list[int]:
        # NumPy's is vectorised, and many times faster than PyTorch's on the CPU.
        return cast(list[int], _array(logits).argmax(axis=1).tolist())
