"""The arithmetic that a backend provides. Activations are float32 tensors of shape [rows, width], on its device."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.core.batch import CONTEXT, Visibility
from foredraft.ops.formats import Format
from foredraft.ops.weight import Weight

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Keys = NDArray[np.uint64]
Result = TypeVar("Result")

DeviceRace = Callable[[Tensor, Keys], Tensor]
"""`Ops.race` for scores that stay on the device, with a column for every token."""

Pass = Callable[..., list[Tensor]]
"""Work on the device alone: it reads nothing back, and changes nothing on the host but its own arguments."""

MOST_REPLAY_BYTES = 1 << 30
"""That one `Replay` keeps for its recordings' inputs and outputs."""

STATE_COLUMNS = 32
"""A recurrent state is stored in panels of this many columns."""


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm."""

    weight: Tensor  # float32 [width]
    epsilon: float


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """RMS norms applied to each query and key head before rotation."""

    query: Tensor  # float32 [head_size]
    key: Tensor | None  # float32 [head_size]; None in a layer that has no keys of its own
    epsilon: float
    values: bool = False  # whether each value head is normed too, with no weight


@dataclass(frozen=True, slots=True)
class Gate:
    """How gates scale values: `activation(gates) * values`. The GELU is the tanh form.

    The clamped one is `g * sigmoid(slope * g) * (v + 1)`, where g is at most `limit` and v is within it either way.
    """

    activation: Literal["sigmoid", "silu", "gelu", "clamped"]
    slope: float = 1.0
    limit: float = 0.0


SIGMOID = Gate("sigmoid")
SILU = Gate("silu")
GELU = Gate("gelu")


@dataclass(frozen=True, slots=True)
class Scoring:
    """How attention weighs the entries that a row sees."""

    scale: float | None = None  # of a query's product with a key; None for 1 / sqrt(head_size)
    sinks: Tensor | None = None  # float32 [query heads]: one more score in each softmax, which has no value


PLAIN_SCORING = Scoring()


@dataclass(frozen=True)
class Routing:
    num_experts: int
    per_token: int
    renormalised: bool  # whether the chosen experts' weights are divided by their sum
    sigmoid: bool = False  # whether a weight is its score's sigmoid, and not its share of the softmax
    epsilon: float = 0.0  # added to that sum
    choice_bias: Tensor | None = None  # float32 [num_experts]: added to the weights to choose by, and to nothing else
    scales: Tensor | None = None  # float32 [num_experts]: the last factor of each expert's weight

    def choose(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's weights, and the experts that they are for."""
        weights = scores.sigmoid() if self.sigmoid else scores.softmax(dim=1)
        chosen = (scores if self.choice_bias is None else weights + self.choice_bias).topk(self.per_token).indices
        weights = weights.gather(1, chosen)
        if self.renormalised:
            weights = weights / (weights.sum(dim=1, keepdim=True) + self.epsilon)
        return weights if self.scales is None else weights * self.scales[chosen], chosen


@dataclass(frozen=True, slots=True)
class Expert:
    """A gated MLP. Its three matrices may differ in format, but each has the same one in all experts of a layer."""

    gate: Weight
    up: Weight
    down: Weight
    biases: Sequence[Tensor] | None = None  # float32, in the same order


@dataclass(frozen=True, kw_only=True)
class ConvolutionShape:
    """The sizes of a gated short convolution, which remembers only its latest inputs."""

    channels: int
    kernel_size: int

    @property
    def state(self) -> tuple[int, ...]:
        return (0,)

    @property
    def history(self) -> tuple[int, ...]:
        return self.kernel_size - 1, self.channels


@dataclass(frozen=True, slots=True)
class ConvolutionWeights:
    taps: Tensor  # float32 [kernel_size, channels], the oldest input's first
    bias: Tensor | None = None  # float32 [channels]


@dataclass(frozen=True, kw_only=True)
class DeltaShape:
    """The sizes of a Gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel_size: int

    @property
    def output_size(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, all keys, then all values."""
        return 2 * self.key_heads * self.key_size + self.output_size

    @property
    def state(self) -> tuple[int, ...]:
        return self.value_heads, -(-self.value_size // STATE_COLUMNS), self.key_size, STATE_COLUMNS

    @property
    def history(self) -> tuple[int, ...]:
        """The convolution's latest inputs, oldest first."""
        return self.kernel_size - 1, self.channels


@dataclass(frozen=True, kw_only=True)
class DeltaWeights:
    shape: DeltaShape
    convolution: Tensor  # float32 [kernel_size, channels]
    decay_rates: Tensor  # float32 [value_heads]
    decay_bias: Tensor  # float32 [value_heads]
    norm: Norm


@dataclass(frozen=True, slots=True)
class Scan:
    """A pass's rows, by request: a chain that moves the request's state, then a tree that leaves it as it is."""

    seats: list[int]  # [requests]
    row_starts: list[int]  # [requests + 1]
    num_certain: list[int]  # [requests] rows in the chain
    parents: list[int]  # [rows] a row of the pass, or `CONTEXT`

    @classmethod
    def of_chains(cls, seats: list[int], lengths: list[int]) -> "Scan":
        starts = [0, *itertools.accumulate(lengths)]
        parents = [CONTEXT if row == a else row - 1 for a, b in itertools.pairwise(starts) for row in range(a, b)]
        return cls(seats, starts, lengths, parents)

    def trials(self) -> list[list[int]]:
        """Each request's tree as its paths from root to leaf, end to end, for a kernel that has one trial state."""
        found = []
        for start, count, end in zip(self.row_starts, self.num_certain, self.row_starts[1:], strict=False):
            paths: dict[int, list[int]] = {}
            for row in range(start + count, end):
                paths[row] = [*paths.get(self.parents[row], ()), row]
            found.append([row for leaf in paths.keys() - set(self.parents[start + count : end]) for row in paths[leaf]])
        return found


class Replay(Protocol):
    def __call__(self, function: Pass, /, *arguments: Any) -> list[Tensor]:
        """`function(*arguments)`, recorded once for each size and then replayed, by a GPU and by the native backend.

        Tensors and plans may lie in lists, tuples and dataclasses. The function gets copies of the tensors, which a GPU
        pads with rows that then show in the results. Any other argument is a constant of the recording.
        """


def first_rows(result: Tensor, count: int) -> Tensor:
    """A replay's result without its padding."""
    return result if result.shape[0] == count else result[:count]


def run_directly(function: Pass, /, *arguments: Any) -> list[Tensor]:
    return function(*arguments)


class Recurrence(Protocol):
    def __call__(self, projected: Tensor, states: Tensor, histories: Tensor, plan: object) -> Tensor:
        """A recurrent layer between its projections. `states` and `histories` have one entry for each seat."""


class Experts(Protocol):
    def add_to(self, residual: Tensor, inputs: Tensor, scores: Tensor) -> Tensor:
        """`residual` plus each row's best experts' outputs, chosen and weighted by its `scores`."""


class Linear(Protocol):
    """A weight matrix in the backend's own layout.

    `residual` may be overwritten, or left alone: use only what a call returns.
    """

    def __call__(self, inputs: Tensor) -> Tensor: ...

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        """`residual + self(inputs)`."""

    def rows(self, ids: Sequence[int]) -> Tensor:
        """Rows of the weight matrix in float32, as an embedding table gives them."""


class CacheLayer(Protocol):
    """One layer's paged keys and values. `qkv` rows hold the query heads (if any), the keys, then the values."""

    def store(self, qkv: Tensor, rotation: Tensor | None, norms: HeadNorms | None, slots: object) -> None:
        """Norm and rotate the queries and keys in place, and write the keys and values to their slots.

        A rotation narrower than a head turns its first channels.
        """

    def rotate(self, queries: Tensor, rotation: Tensor | None, norms: HeadNorms | None) -> None:
        """`store` for rows of queries alone, in a layer that attends over what another layer stored."""

    def attend(
        self,
        qkv: Tensor,
        views: object,
        scoring: Scoring = PLAIN_SCORING,
        *,
        queries_only: bool = False,
    ) -> Tensor:
        """Attention of the rows' queries, after `store` or `rotate`, over the entries that each row sees."""


class Rowwise(Protocol):
    """Arithmetic on single rows. Any argument may be a range of a wider tensor's columns.

    `values` and `residual` may be overwritten, or left alone: use only what a call returns.
    """

    def norm(self, inputs: Tensor, norm: Norm) -> Tensor:
        """A weight narrower than the rows norms each run of that many columns by itself."""

    def add_norm(self, residual: Tensor, inputs: Tensor, norm: Norm) -> Tensor:
        """`residual + norm(inputs)`."""

    def add(self, values: Tensor, addends: Tensor, scale: float = 1.0) -> Tensor:
        """`values + scale * addends`."""

    def multiply_by(self, values: Tensor, factors: Tensor | float) -> Tensor:
        """With a factor for each value, for each row, or for all."""

    def gate(self, values: Tensor, gates: Tensor, gate: Gate = SIGMOID) -> Tensor:
        """With a gate for each value or for each row."""

    def softcap(self, values: Tensor, cap: float) -> Tensor:
        """`cap * tanh(values / cap)`."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """A new tensor with the parts side by side. Of one part, that is a copy."""

    def zeros_like(self, values: Tensor) -> Tensor: ...

    def take_rows(self, values: Tensor, rows: Tensor) -> Tensor:
        """A copy of the rows with these int64 numbers, which leaves `values` alone."""

    def add_rows(self, values: Tensor, rows: Tensor, addends: Tensor) -> Tensor:
        """`values`, with a row of `addends` added to each of the rows with these int64 numbers.

        It has no place in a replayed pass, whose padding would be added too.
        """


class Ops(Rowwise, Protocol):
    @property
    def description(self) -> str: ...

    @property
    def draft_precision(self) -> str:
        """What `--draft-weights auto` comes to: the fastest that keeps acceptance, or auto for the checkpoint's own."""

    @property
    def device(self) -> torch.device:
        """Of activations, caches and the tensors in this module's dataclasses, but for `Expert`."""

    @property
    def formats(self) -> Collection[Format]:
        """Those in which a checkpoint's weights can stay. `pack` widens any other."""

    @property
    def has_int8_cache(self) -> bool:
        """Whether `cache_layer` takes the keys and values of `ops/int8_cache.py`."""

    @property
    def num_first_runs(self) -> int:
        """Of passes that were recorded, and on a GPU compiled, and whose time so says nothing about later ones."""

    @property
    def device_race(self) -> DeviceRace | None:
        """None where tokens are drawn on the host."""

    def pack(
        self,
        weights: Sequence[Weight],
        *,
        biases: Sequence[Tensor] | None = None,
        norm: Norm | None = None,
        gate: Gate | None = None,
    ) -> Linear:
        """Prepare matrices that read the same (normed) input, each in its own format. Their outputs are joined.

        With a `gate` there are two: the first gives the gates, and the second the values.
        """

    def pack_experts(self, source: Callable[[int], Expert], routing: Routing, gate: Gate = SILU) -> Experts:
        """`source` gives an expert by its number."""

    def delta_rule(self, weights: DeltaWeights) -> Recurrence:
        """Convolution, scan and gated norm, for rows of [channels; output gates; write strengths; step sizes]."""

    def short_convolution(self, weights: ConvolutionWeights) -> Recurrence:
        """`output gates * convolution(input gates * values)`, for rows of [input gates; output gates; values]."""

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """The product of two float32 matrices that are used only once, as a trainer's are."""

    def rounded_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """`matmul`, by the fastest way that the processor has, which may be through 16-bit integers.

        Each number may be off by 2e-5 of the length of its row on the left, or its column on the right. So neither
        should hold numbers that dwarf the ones that count. A length below 1e-15 may count as 0, and above 1e19 as NaN.
        """

    def cache_layer(self, keys: Tensor, values: Tensor) -> CacheLayer:
        """Wrap keys [pages, heads, head_size, slots] and values [pages, heads, slots, padded head_size]."""

    def plan_slots(self, slots: Sequence[int]) -> object:
        """Prepare a pass's slots once, for `store` in every layer."""

    def plan_views(self, visibility: Visibility) -> object:
        """Prepare a pass's visibility once, for `attend` in every layer."""

    def plan_scan(self, scan: Scan) -> object:
        """Prepare a pass's scan once, for every recurrent layer."""

    def replay(self) -> Replay:
        """A new one, for the passes over one cache. Its recordings go with it."""

    def in_team(self, function: Callable[[], Result]) -> Result:
        """`function()`, with the native kernels' threads standing by throughout, and PyTorch on this thread alone.

        Gathering those threads anew for each kernel would cost time slices whenever another program needs a core.
        """

    def seconds_in_kernels(self) -> float | None:
        """A clock that runs only while this thread is in native kernels. None for a backend that has no such clock."""

    def race(self, scores: Floats, token_ids: Ids, keys: Keys) -> list[int]:
        """Each row's best column, with the Gumbel noise of the row's key and the column's token id added.

        `token_ids` has one row for all, or one for each.
        """

    def best(self, logits: Floats, count: int) -> tuple[Ids, Floats]:
        """Each row's best columns, in order, and their softmax over the whole row."""
