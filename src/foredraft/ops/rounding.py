"""Rounding weights to block formats: each group's best grid, as nearly as the format can store it."""

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.ops.blocks import LAYOUTS, Unpacked, packed
from foredraft.ops.formats import Format
from foredraft.ops.grids import best_grids, ratio

_MOST_STEP = 63  # of Q4_K and Q5_K
_LEAST_SIGNED_STEP = -128  # of Q6_K


def rounded(format: Format, rows: Tensor) -> Tensor:
    """The blocks, in Q4_K, Q5_K, Q6_K or Q5_0, of float32 rows [rows, depth]."""
    missing = -rows.shape[-1] % format.group_size
    padded = functional.pad(rows, (0, missing)) if missing else rows
    groups = padded.reshape(-1, 16 if format is Format.Q6_K else 32)
    parts = _centred(format, groups) if LAYOUTS[format].minimum_at is None else _with_minima(format, groups)
    return packed(format, parts).view(len(rows), -1)


def _with_minima(format: Format, groups: Tensor) -> Unpacked:
    """A minimum makes up for the rounding of its scale, so that the middle of the grid stays where it was."""
    scales, minima, mean_codes = best_grids(groups, format.bits, has_minimum=True).view(3, -1, 8)
    unit, steps = _in_steps(scales, scales.amax(1) / _MOST_STEP, 0, _MOST_STEP)
    minima = (minima + (unit * steps - scales) * mean_codes).clamp_(min=0)
    minimum_unit, minimum_steps = _in_steps(minima, minima.amax(1) / _MOST_STEP, 0, _MOST_STEP)
    codes = _codes(format, groups + (minimum_unit * minimum_steps).view(-1, 1), unit * steps)
    return Unpacked(
        codes, unit[:, 0], steps.to(torch.int8).flatten(), minimum_unit[:, 0], minimum_steps.byte().flatten()
    )


def _centred(format: Format, groups: Tensor) -> Unpacked:
    scales = best_grids(groups, format.bits, has_minimum=False)[0]
    if LAYOUTS[format].steps is None:
        return Unpacked(_codes(format, groups, scales.half().float()), scales)
    scales = scales.view(-1, 16)
    low, high = scales.amin(1), scales.amax(1)
    unit, steps = _in_steps(scales, torch.where(high > -low, high, low) / _LEAST_SIGNED_STEP, _LEAST_SIGNED_STEP, 127)
    return Unpacked(_codes(format, groups, unit * steps), unit[:, 0], steps.to(torch.int8).flatten())


def _in_steps(numbers: Tensor, units: Tensor, least: int, most: int) -> tuple[Tensor, Tensor]:
    """Each block's unit as fp16 holds it, and the whole multiples of it that are nearest to [blocks, groups]."""
    stored = units.half().float()[:, None]
    return stored, ratio(numbers, stored).round_().clamp_(least, most)


def _codes(format: Format, groups: Tensor, scales: Tensor) -> Tensor:
    codes = ratio(groups, scales.view(-1, 1)).round_().add_(LAYOUTS[format].zero).clamp_(0, 2**format.bits - 1)
    return codes.byte().flatten()
