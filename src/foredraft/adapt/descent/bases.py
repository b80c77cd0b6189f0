"""An existing drafter's tensors, as learning goes on from them."""

import torch
from torch import Tensor

from foredraft.adapt.descent.parameters import MASK, OWN_TABLES
from foredraft.adapt.pieces import Pieces
from foredraft.checkpoints.weights import Weights
from foredraft.drafters.dflash.drafter import read_mask
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.vocabulary import draft_token_ids

_ROWS_AT_ONCE = 4096


def read_bases(
    weights: Weights, spec: DFlashSpec, table_dtype: torch.dtype = torch.float32
) -> Pieces[tuple[dict[str, Tensor], Tensor]]:
    """In split halves, with the tokens of its head's rows. Its own embedding and head come as `table_dtype`."""
    tensors = {}
    for name in filter(weights.__contains__, (*spec.tensor_shapes(), *OWN_TABLES)):
        numbers = yield from _numbers(weights, name, table_dtype if name in OWN_TABLES else torch.float32)
        is_rotated = ".self_attn.q_" in name or ".self_attn.k_" in name
        tensors[name] = spec.stack.layout.in_split_halves(numbers) if is_rotated else numbers
    if (mask := read_mask(weights.checkpoint, spec.stack.hidden_size)) is not None:
        tensors[MASK] = mask
    ids = draft_token_ids(weights.checkpoint.name, spec, weights)
    return tensors, torch.arange(spec.vocab_size) if ids is None else torch.from_numpy(ids)


def _numbers(weights: Weights, name: str, dtype: torch.dtype) -> Pieces[Tensor]:
    if len(weights.entry(name).shape) != 2:
        return weights.numbers(name)
    weight = weights.weight(name)
    numbers = torch.empty(weight.shape, dtype=dtype)
    for start in range(0, len(numbers), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        numbers[rows] = weight.rows(rows).floats()
        yield
    return numbers
