from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeAlias, TypeVar

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Result = TypeVar("_Result")

def supports(isa: str, /) -> bool: ...
def made_by_intel() -> bool: ...
def column_bytes(format: Format, depth: int, /) -> int: ...
def race(scores: _Array, token_ids: _Array, keys: _Array, /) -> list[int]: ...
def best_grids(groups: _Array, bits: int, has_minimum: bool, grids: _Array) -> None: ...
def begin_recording(plans: tuple[Slots | Views | Scan, ...], /) -> None: ...
def end_recording() -> Program: ...
def seconds_in_kernels() -> float: ...

class Program:
    def __len__(self) -> int: ...

class Format(Enum):
    FP32 = 0
    BF16 = 1
    BF16_PAIRS = 2
    FP16 = 3
    SHORTS = 4
    INT8 = 5
    MXFP4 = 6
    Q8_0 = 7
    Q4_0 = 8
    Q4_1 = 9
    Q5_0 = 10
    Q5_1 = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ4_NL = 15
    IQ4_XS = 16
    U4_G32 = 17
    U4_G64 = 18
    U4_G128 = 19
    U8_G32 = 20
    U8_G64 = 21
    U8_G128 = 22
    WIDE = 23
    WIDE_MIN = 24

class Activation(Enum):
    SILU = 0
    SIGMOID = 1
    GELU = 2
    CLAMPED = 3

class Operation(Enum):
    FILL = 0
    SCALE = 1
    SOFTCAP = 2
    ADD = 3
    MULTIPLY = 4
    GATE = 5

class Gate:
    def __init__(self, activation: Activation, slope: float, limit: float, /) -> None: ...

class Router:
    def __init__(
        self, choice_bias: _Array | None, scales: _Array | None, sigmoid: bool, renormalised: bool, epsilon: float
    ) -> None: ...

class Matrix:
    def __init__(
        self,
        panels: _Array,
        format: Format,
        lanes: int,
        depth: int,
        width: int,
        gate: Gate | None = None,
        bias: _Array | None = None,
        norm: _Array | None = None,
        epsilon: float = 0.0,
        count: int = 1,
        orders: _Array | None = None,
        rest: Matrix | None = None,
    ) -> None: ...

class Cache:
    def __init__(self, keys: _Array, values: _Array) -> None: ...

class Slots:
    def __init__(self, slots: Sequence[int], /) -> None: ...

class Views:
    def __init__(
        self,
        row_starts: Sequence[int],
        pages: Sequence[Sequence[int]],
        begins: Sequence[int],
        ends: Sequence[int],
        branches: Sequence[Sequence[int]],
        /,
    ) -> None: ...

class DeltaWeights:
    def __init__(
        self,
        key_heads: int,
        key_size: int,
        convolution: _Array,
        decay_rates: _Array,
        decay_bias: _Array,
        norm: _Array,
        epsilon: float,
    ) -> None: ...

class Scan:
    def __init__(
        self,
        seats: Sequence[int],
        row_starts: Sequence[int],
        num_certain: Sequence[int],
        parents: Sequence[int],
        steps: Sequence[Sequence[int]],
        /,
    ) -> None: ...

class Kernels:
    def __init__(self, isa: str, threads: int, in_streams: bool | None = None) -> None: ...
    @property
    def lanes(self) -> int: ...
    def norm(self, input: _Array, weight: _Array, epsilon: float, output: _Array) -> None: ...
    def linear(self, input: _Array, matrix: Matrix, output: _Array, add: bool) -> None: ...
    @property
    def has_rounded_product(self) -> bool: ...
    def rounded_product(
        self, left: _Array, left_transposed: bool, right: _Array, right_transposed: bool, output: _Array
    ) -> None: ...
    def best(self, logits: _Array, columns: _Array, chances: _Array) -> None: ...
    def in_team(self, function: Callable[[], _Result], most_threads: int = ...) -> _Result: ...
    def run(self, program: Program, plans: tuple[Slots | Views | Scan, ...], /) -> None: ...
    def combine(
        self, operation: Operation, values: _Array, others: _Array, number: float, gate: Gate, output: _Array
    ) -> None: ...
    def pack(
        self,
        format: Format,
        depth: int,
        values: _Array,
        scales: _Array | None,
        panels: _Array,
        first_column: int,
        gated: bool,
    ) -> None: ...
    def matrix_rows(self, matrix: Matrix, ids: Sequence[int], output: _Array) -> None: ...
    def take_rows(self, values: _Array, rows: _Array, output: _Array) -> None: ...
    def add_rows(self, addends: _Array, rows: _Array, output: _Array) -> None: ...
    def route(
        self, scores: _Array, router: Router, weights: _Array, places: _Array, sources: _Array, row_starts: _Array
    ) -> None: ...
    def add_weighted(self, sources: _Array, places: _Array, weights: _Array, output: _Array) -> None: ...
    def grouped_linear(self, input: _Array, matrix: Matrix, row_starts: _Array, output: _Array) -> None: ...
    def short_convolution(
        self, projected: _Array, taps: _Array, bias: _Array | None, history: _Array, scan: Scan, output: _Array
    ) -> None: ...
    def delta_rule(
        self, projected: _Array, weights: DeltaWeights, states: _Array, history: _Array, scan: Scan, output: _Array
    ) -> None: ...
    def rotate_and_store(
        self,
        qkv: _Array,
        rotation: _Array | None,
        query_norm: _Array | None,
        key_norm: _Array | None,
        norms_values: bool,
        epsilon: float,
        cache: Cache,
        slots: Slots,
    ) -> None: ...
    def rotate(
        self, queries: _Array, rotation: _Array | None, norm: _Array | None, epsilon: float, head_size: int
    ) -> None: ...
    def attend(
        self,
        qkv: _Array,
        queries_only: bool,
        cache: Cache,
        views: Views,
        scale: float | None,
        sinks: _Array | None,
        output: _Array,
    ) -> None: ...
