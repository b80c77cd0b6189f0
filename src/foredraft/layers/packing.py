"""The way from a source's matrices to a backend's operands, which a cache can cut short."""

from collections.abc import Callable
from typing import TypeVar

from foredraft.ops.protocol import Linear, Ops
from foredraft.ops.weight import Weight

Packed = TypeVar("Packed")

WeightAt = Callable[[int], Weight]
"""Gives the matrices of one operand by their number, from 0 on: cut, rounded, and so at a cost."""


class Packing:
    def packed(self, ops: Ops, key: object, weight: WeightAt, pack: Callable[..., Packed]) -> Packed:
        """`key` is JSON that tells this operand from the others of its load.

        `pack` takes a `WeightAt`, and hands any keywords on to the backend.
        """
        return pack(weight)

    def matrix(self, ops: Ops, key: object, weight: Callable[[], Weight]) -> Linear:
        """For one that stands alone, such as a table."""
        return self.packed(ops, key, lambda _: weight(), lambda at, **options: ops.pack([at(0)], **options))


UNCACHED = Packing()
