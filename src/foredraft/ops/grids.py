"""The search for the evenly spaced numbers that a group of weights is rounded to.

A few grids near the group's range are tried. Each gives codes, to which a scale and a minimum are then fitted by least
squares. An error counts for more in a large weight, since clipping those is what adds most to the divergence.
"""

import torch
from torch import Tensor

_OUTSIDE = ((0.0, 0.0), (0.5, 0.0), (0.0, 0.5), (-0.4, 0.0), (0.0, -0.4), (0.5, 0.5))
"""By how many steps a group's least and greatest weights lie outside each grid that is tried."""

_CENTRED_SHARES = (1.0, 31 / 32, 30 / 32, 29 / 32)
"""Of a centred grid's negative side, which has one step more: how far along it the largest weight falls."""


def best_grids(groups: Tensor, bits: int, *, has_minimum: bool) -> Tensor:
    """For float32 [groups, size]: the scales, the minima, and the mean codes by importance, as [3, groups]."""
    try:
        from foredraft.ops import _native
    except ImportError:
        return torch_grids(groups, bits, has_minimum=has_minimum)
    grids = groups.new_empty((3, len(groups)))
    _native.best_grids(groups.contiguous().numpy(), bits, has_minimum, grids.numpy())
    return grids


def torch_grids(groups: Tensor, bits: int, *, has_minimum: bool) -> Tensor:
    """The twin of the native search, and several times slower."""
    importances = groups.abs() + groups.square().mean(1, keepdim=True).sqrt()
    importance, total = importances.sum(1), (importances * groups).sum(1)
    low, high = groups.amin(1).clamp(max=0), groups.amax(1)
    least = 0 if has_minimum else -(2 ** (bits - 1))
    most = least + 2**bits - 1

    def fitted(step: Tensor, start: Tensor) -> Tensor:
        codes = ratio(groups - start[:, None], step[:, None]).round().clamp(least, most)
        of_codes, squares, products = ((importances * codes * factor).sum(1) for factor in (1, codes, groups))
        scale, minimum = ratio(products, squares), torch.zeros_like(step)
        if has_minimum:
            spread = importance * squares - of_codes**2
            free = ratio(importance * products - total * of_codes, spread)
            scale = torch.where((spread > 0.01 * importance**2) & (free * of_codes > total), free, scale)
            minimum = ratio(scale * of_codes - total, importance).clamp(min=0)
        error = scale * (scale * squares - 2 * (products + minimum * of_codes))  # but for a constant of the group
        error += minimum * (minimum * importance + 2 * total)
        return torch.stack([error, scale, minimum, ratio(of_codes, importance)])

    if has_minimum:
        steps = [((high - low) / (most + below + above), below) for below, above in _OUTSIDE]
        tried = torch.stack([fitted(step, low + below * step) for step, below in steps])
    else:
        extreme = torch.where(high > -low, high, low)
        tried = torch.stack([fitted(extreme / (least * share), torch.zeros_like(low)) for share in _CENTRED_SHARES])
    return tried[tried[:, 0].argmin(0), 1:, torch.arange(len(groups))].T


def ratio(numerators: Tensor, denominators: Tensor) -> Tensor:
    """Zero where a denominator is."""
    return numerators / torch.where(denominators == 0, torch.inf, denominators)
