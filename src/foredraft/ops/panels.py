"""How weights are laid out for the native kernels, and how tensors reach them."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from foredraft.memory import Region

_ARENA_BYTES = 256 << 20
_CACHE_LINE_BYTES = 64


def as_array(tensor: Tensor) -> NDArray[Any]:
    """A NumPy view, kept on the tensor: every layer reuses a pass's buffers, and a new view costs microseconds."""
    array: NDArray[Any] | None = tensor.__dict__.get("_array")
    if array is None:
        array = tensor.__dict__["_array"] = (
            tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
        ).numpy()
    return array


class Arena:
    """Lays matrices end to end in huge pages, which separate allocations would be too small to fill."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = -(-count * dtype.itemsize // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        if size > len(self._free):
            self._free = Region(max(size, _ARENA_BYTES), huge_pages=True).bytes
        taken, self._free = self._free[:size], self._free[size:]
        return taken.view(dtype)[:count]

    def panels_for(self, source: Tensor, dtype: torch.dtype, count: int = 1) -> Tensor:
        """Room for `count` matrices like `source`, a result of `in_panels`, as [count, panels, in, columns]."""
        num_panels, _, lanes, depth = source.shape
        return self.take(count * source.numel(), dtype).view(count, num_panels, depth, 2 * lanes)


def in_panels(parts: Sequence[Tensor], lanes: int, gated: bool) -> Tensor:
    """Group the rows of [out, in] matrices as [panels, 2, lanes, in]. A gated panel pairs gate and up rows."""

    def padded(matrix: Tensor, multiple: int) -> Tensor:
        missing = -len(matrix) % multiple
        return functional.pad(matrix, (0, 0, 0, missing)) if missing else matrix

    if gated:
        return torch.stack([padded(part, lanes).unflatten(0, (-1, lanes)) for part in parts], dim=1)
    whole = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return padded(whole, 2 * lanes).reshape(-1, 2, lanes, whole.shape[1])


def by_row(panels: Tensor) -> Tensor:
    """Packed memory [panels, in, columns], viewed in the order of `in_panels`."""
    if panels.dtype == torch.bfloat16:  # a panel's two halves share 32-bit lanes; see load_pair in csrc/vector.h
        return torch.unflatten(panels, 2, (-1, 2)).permute(0, 3, 2, 1)
    return torch.unflatten(panels, 2, (2, -1)).permute(0, 2, 3, 1)
