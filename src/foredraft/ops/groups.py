"""Integers with a scale and a zero point for each group of columns, as AWQ, GPTQ and compressed-tensors have them."""

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.ops.blocks import Unpacked, packed
from foredraft.ops.formats import GROUPED_FORMATS, Format

NO_INPUT = -1
"""In an order of columns: this one is padding, and reads zero."""


def in_stored_order(inputs: Tensor, order: Tensor | None) -> Tensor:
    """`NO_INPUT` counts from the end, where a zero is put."""
    return inputs if order is None else functional.pad(inputs, (0, 1))[:, order]


def in_input_order(stored: Tensor, order: Tensor, depth: int) -> Tensor:
    """Rows of weights without their padding, which goes to one more column."""
    places = order.long() % (depth + 1)
    return stored.new_empty((*stored.shape[:-1], depth + 1)).index_copy_(-1, places, stored)[..., :depth]


def grouped(parts: Unpacked, bits: int, groups: Tensor, inputs: Tensor) -> tuple[Format, Tensor, Tensor]:
    """The format, blocks and order of the smallest form in which each block lies within one group.

    `groups` has each column's group, and `inputs` the input that it reads. Columns that read none are dropped.
    """
    columns = torch.where(inputs != NO_INPUT)[0]
    columns = columns[groups[columns].argsort(stable=True)]
    present, counts = groups[columns].unique_consecutive(return_counts=True)

    def cost(format: Format) -> tuple[bool, int]:
        """Padding within a row takes an order, which a row that is in order is better without."""
        padded_within = bool((counts[:-1] % format.group_size).any()) and bool((inputs[columns].diff() == 1).all())
        return padded_within, int((-(-counts // format.group_size)).sum()) * format.group_bytes

    format = min((format for format in GROUPED_FORMATS.values() if format.bits == bits), key=cost)
    num_blocks = -(-counts // format.group_size)
    padding = num_blocks * format.group_size - counts
    places = torch.arange(len(columns)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
    order = torch.full((int(num_blocks.sum()) * format.group_size,), NO_INPUT, dtype=torch.int32)
    order[places] = inputs[columns].int()
    sources = torch.zeros(len(order), dtype=torch.int64)
    sources[places] = columns
    codes = parts.codes
    if not torch.equal(sources, torch.arange(codes.shape[-1])):
        codes = codes.gather(-1, sources.expand(*codes.shape[:-1], -1))
    of_blocks = present.repeat_interleave(num_blocks)
    zeros = parts.zeros if isinstance(parts.zeros, int) else parts.zeros[..., of_blocks]
    return format, packed(format, Unpacked(codes, parts.scales[..., of_blocks], zeros=zeros)), order
