"""The arithmetic that a backend provides. Activations are float32 tensors of shape [rows, width]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.batch import Visibility

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Keys = NDArray[np.uint64]


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm."""

    weight: Tensor  # float32 [width]
    epsilon: float


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """RMS norms applied to each query and key head before rotation."""

    query: Tensor  # float32 [head_size]
    key: Tensor  # float32 [head_size]
    epsilon: float


class Linear(Protocol):
    """A weight matrix in the backend's own layout.

    `out` and `residual` may be overwritten, or left alone: use only what a call returns.
    """

    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor: ...

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        """`residual + self(inputs)`."""

    def rows(self, ids: Sequence[int]) -> Tensor:
        """Rows of the weight matrix in float32, as an embedding table gives them."""


class CacheLayer(Protocol):
    """One layer's paged keys and values. `qkv` rows hold the query heads (if any), the keys, then the values."""

    def store(self, qkv: Tensor, rotation: Tensor, norms: HeadNorms | None, slots: object) -> None:
        """Norm and rotate the queries and keys in place, and write the keys and values to their slots."""

    def attend(self, qkv: Tensor, views: object, out: Tensor | None = None) -> Tensor:
        """Attention of the stored rows' queries over the entries that each row sees."""


class Ops(Protocol):
    @property
    def description(self) -> str: ...

    def linear(
        self,
        weights: Sequence[Tensor],
        dtype: torch.dtype,
        *,
        biases: Sequence[Tensor] | None = None,
        norm: Norm | None = None,
        gated: bool = False,
    ) -> Linear:
        """Prepare matrices of shape [out, in], kept as `dtype`, that read the same (normed) input.

        Their outputs are concatenated. With `gated` there are two, and the result is silu(first) * second.
        """

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """The product of two float32 matrices that are used only once, as a trainer's are."""

    def norm(self, inputs: Tensor, norm: Norm) -> Tensor: ...

    def cache_layer(self, keys: Tensor, values: Tensor) -> CacheLayer:
        """Wrap keys [pages, heads, head_size, slots] and values [pages, heads, slots, padded head_size]."""

    def plan_slots(self, slots: Sequence[int]) -> object:
        """Prepare a pass's slots once, for `store` in every layer."""

    def plan_views(self, visibility: Visibility) -> object:
        """Prepare a pass's visibility once, for `attend` in every layer."""

    def race(self, scores: Floats, token_ids: Ids, keys: Keys) -> list[int]:
        """Each row's best column, with the Gumbel noise of the row's key and the column's token id added.

        `token_ids` has one row for all, or one for each.
        """

    def argmax(self, logits: Tensor) -> list[int]:
        """Each row's best column, the lowest on a tie."""
