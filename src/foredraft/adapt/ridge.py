"""Ridge regression in pieces of about a tenth of a second, however wide its inputs are."""

import torch
from torch import Tensor

from foredraft.adapt.pieces import Pieces
from foredraft.ops.protocol import Ops

_ROWS_AT_ONCE = 2048
_BLOCK = 256  # columns


def ridge(ops: Ops, inputs: Tensor, outputs: Tensor, penalty: float, prior: Tensor | None = None) -> Pieces[Tensor]:
    """The weights [inputs, outputs]. The `penalty` is in rows whose inputs have a mean square of 1.

    It pulls them to zero, or to the multiple of the `prior` that fits best.
    """
    width = inputs.shape[1]
    gram = torch.eye(width).mul_(penalty)  # only its lower half is kept up
    moments = torch.zeros(width, outputs.shape[1])
    if prior is not None:
        guesses = ops.matmul(inputs[:_ROWS_AT_ONCE].float(), prior)
        multiple = (guesses * outputs[:_ROWS_AT_ONCE]).sum() / guesses.square().sum().clamp(min=1e-12)
        moments += penalty * multiple * prior
    for rows, wanted in zip(inputs.split(_ROWS_AT_ONCE), outputs.split(_ROWS_AT_ONCE), strict=True):
        channels = rows.T.float().contiguous()
        for start in range(0, width, _BLOCK):
            block = slice(start, start + _BLOCK)
            gram[start:, block] += ops.matmul(channels[start:], channels[block].T)
            moments[block] += ops.matmul(channels[block], wanted.float())
            yield
    yield from _factorise(ops, gram)
    return (yield from _solve(ops, gram, moments))


def _factorise(ops: Ops, gram: Tensor) -> Pieces[None]:
    """Cholesky's factor takes the place of the lower half."""
    for start in range(0, len(gram), _BLOCK):
        end = start + _BLOCK
        columns = gram[start:, start:end]
        if start:
            columns -= ops.matmul(gram[start:, :start], gram[start:end, :start].T)
        corner = torch.linalg.cholesky(columns[:_BLOCK].double()).float()
        columns[_BLOCK:] = torch.linalg.solve_triangular(corner.T, columns[_BLOCK:], upper=True, left=False)
        columns[:_BLOCK] = corner
        yield


def _solve(ops: Ops, factor: Tensor, values: Tensor) -> Pieces[Tensor]:
    """Forward and back through the factor, in place."""
    starts = range(0, len(factor), _BLOCK)
    for start in starts:
        block, later = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        values[block] = torch.linalg.solve_triangular(factor[block, block], values[block], upper=False)
        if start != starts[-1]:
            values[later] -= ops.matmul(factor[later, block], values[block])
        yield
    for start in reversed(starts):
        block = slice(start, start + _BLOCK)
        values[block] = torch.linalg.solve_triangular(factor[block, block].T, values[block], upper=True)
        if start:
            values[:start] -= ops.matmul(factor[block, :start].T, values[block])
        yield
    return values
