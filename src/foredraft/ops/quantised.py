"""int8 and int4 weights: whole numbers in groups of 32 along a row, each group with a bf16 scale.

A quantised matrix is a tensor of bytes with a row for each of its rows: all values, then all scales. So it can be
split, joined and reordered by row like any other. Its dtype tells the precision: int8, or uint8 for int4, where byte j
of a group has value j in its high half and value j + 16 in its low half.
"""

import torch
from torch import Tensor
from torch.nn import functional

GROUP_SIZE = 32
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
BITS = {torch.int8: 8, INT4: 4}
STORAGE = {torch.int8: torch.int8, INT4: torch.uint8}

_CHUNK_ELEMENTS = 1 << 17  # few enough to stay in the processor's cache
_INT4_PEAKS = (7.0, 7.5, 8.0, 8.5, 9.0)  # where a group's largest weight may fall; beyond 8 it is clipped


def precision_of(matrix: Tensor) -> torch.dtype:
    return INT4 if matrix.dtype == torch.uint8 else matrix.dtype


def unquantised(dtype: torch.dtype) -> torch.dtype:
    """The precision of what stays in floating point beside such weights: keys, values and routers."""
    return torch.bfloat16 if dtype in BITS else dtype


def for_tables(dtype: torch.dtype) -> torch.dtype:
    """The precision of an embedding or an output head, which int4 would harm the most."""
    return torch.int8 if dtype in BITS else dtype


def bytes_per_weight(dtype: torch.dtype) -> float:
    return BITS[dtype] / 8 + 2 / GROUP_SIZE if dtype in BITS else dtype.itemsize


def group_bytes(dtype: torch.dtype) -> int:
    return round(GROUP_SIZE * bytes_per_weight(dtype))


def depth_of(matrix: Tensor) -> int:
    """A quantised row is padded with zeros to whole groups, and they count."""
    dtype = precision_of(matrix)
    return matrix.shape[-1] // group_bytes(dtype) * GROUP_SIZE if dtype in BITS else matrix.shape[-1]


def converted(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """From any precision to any other. The matrix itself, if it has that one."""
    if precision_of(matrix) == dtype:
        return matrix
    if dtype not in BITS:
        return (_restored(matrix) if precision_of(matrix) in BITS else matrix).to(dtype)
    chunks = matrix.flatten(0, -2).split(max(1, _CHUNK_ELEMENTS // matrix.shape[-1]))
    return torch.cat([_quantised(converted(chunk, torch.float32), dtype) for chunk in chunks]).view(
        *matrix.shape[:-1], -1
    )


def values_and_scales(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes [..., groups, bytes] and bf16 [..., groups]."""
    groups = depth_of(matrix) // GROUP_SIZE
    values, scales = matrix.tensor_split([matrix.shape[-1] - 2 * groups], dim=-1)
    return values.unflatten(-1, (groups, -1)), scales.contiguous().view(torch.bfloat16)


def restored_groups(values: Tensor, scales: Tensor) -> Tensor:
    if values.dtype == torch.uint8:
        values = torch.cat([values, values << 4], dim=-1).view(torch.int8) >> 4
    return (values * scales.float()[..., None]).flatten(-2)


def rounded_inputs(inputs: Tensor) -> Tensor:
    """What a product with quantised weights reads: each group as 255 even steps, padded with zeros to whole groups."""
    groups = _in_groups(inputs)
    largest = groups.abs().amax(-1, keepdim=True)
    inverse = torch.where(largest > 1e-30, torch.full_like(largest, 127) / largest, 0)
    return ((groups * inverse).round() * (largest / 127)).flatten(-2)


def _in_groups(rows: Tensor) -> Tensor:
    missing = -rows.shape[-1] % GROUP_SIZE
    return torch.unflatten(functional.pad(rows, (0, missing)) if missing else rows, -1, (-1, GROUP_SIZE))


def _restored(matrix: Tensor) -> Tensor:
    return restored_groups(*values_and_scales(matrix))


def _quantised(rows: Tensor, dtype: torch.dtype) -> Tensor:
    groups = _in_groups(rows)
    if dtype == torch.int8:
        scales = (groups.abs().amax(-1, keepdim=True) / 127).bfloat16()
        values = _steps(groups, scales, 127).to(torch.int8)
    else:
        scales = _int4_scales(groups)
        early, late = _steps(groups, scales, 7).to(torch.int8).view(torch.uint8).chunk(2, dim=-1)
        values = early << 4 | late & 15
    return torch.cat([values.flatten(1), scales.flatten(1).view(values.dtype)], dim=1)


def _steps(groups: Tensor, scales: Tensor, most: int) -> Tensor:
    return (groups / torch.where(scales == 0, 1, scales.float())).round_().clamp_(-most - 1, most)


def _int4_scales(groups: Tensor) -> Tensor:
    """The best of a few grids, each fitted by least squares. The largest weight takes the longer, negative side."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    best_scales, best_gains = extreme / -8, torch.zeros_like(extreme)
    for peak in _INT4_PEAKS:
        steps = _steps(groups, extreme / -peak, 7)
        overlap = (steps * groups).sum(-1, keepdim=True)
        scales = overlap / steps.square_().sum(-1, keepdim=True).clamp(min=1)
        best_scales = torch.where(scales * overlap > best_gains, scales, best_scales)
        best_gains = torch.maximum(best_gains, scales * overlap)
    return best_scales.bfloat16()
