"""A valid call of every native kernel, held as data, so that a test can change any argument at any depth."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import numpy as np

from foredraft.core.batch import CONTEXT, PAGE_SIZE, Batch, Span, pages_for
from foredraft.ops import _native, formats
from foredraft.ops.cpu import supported_instruction_sets
from foredraft.ops.cpu.panels import BF16_FORMATS
from foredraft.ops.int8_cache import SCALE_ROWS
from foredraft.ops.protocol import DeltaShape, Scan

Activation, Format, Operation = _native.Activation, _native.Format, _native.Operation
BF16_BITS = np.int16
ROUNDING_SETS = [
    isa for isa in supported_instruction_sets() if isa in ("avx2", "avx-vnni", "avx512-vnni", "avx512-bf16")
]


class Call:
    """An argument may itself be a `Call`, of the constructor that makes it. A path names one, as in `cache.keys`."""

    def __init__(self, name, /, **arguments):
        self.name, self.arguments = name, arguments

    def __call__(self):
        values = [value() if isinstance(value, Call) else value for value in self.arguments.values()]
        return attrgetter(self.name)(_native)(*values)

    def parts(self):
        return {key: value for key, value in self.arguments.items() if isinstance(value, Call)}

    def leaves(self):
        own = {key: value for key, value in self.arguments.items() if not isinstance(value, Call)}
        return own | {f"{key}.{path}": v for key, part in self.parts().items() for path, v in part.leaves().items()}

    def arrays(self):
        return {path: value for path, value in self.leaves().items() if isinstance(value, np.ndarray)}

    def replace(self, changes):
        arguments = dict(self.arguments)
        for path, value in changes.items():
            key, _, rest = path.partition(".")
            arguments[key] = arguments[key].replace({rest: value}) if rest else value
        return Call(self.name, **arguments)

    def outcome(self):
        """The result, and the bytes of each array afterwards. It runs on copies."""
        copies = {path: array.copy() for path, array in self.arrays().items()}
        return self.replace(copies)(), {path: array.tobytes() for path, array in copies.items()}

    def written(self):
        after = self.outcome()[1]
        return [path for path, array in self.arrays().items() if array.tobytes() != after[path]]


@dataclass(frozen=True)
class Case:
    """Sizes, which each kernel reads in its own way. No array is larger than its call needs."""

    rows: int = 9
    width: int = 37
    depth: int = 41
    heads: int = 2
    isa: str = supported_instruction_sets()[0]
    threads: int = 1

    def floats(self, *shape):
        return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)

    def kernel(self, name, **arguments):
        return Call(f"Kernels.{name}", kernels=Call("Kernels", isa=self.isa, threads=self.threads), **arguments)

    @property
    def row_starts(self):
        """Of two requests."""
        return [0, self.rows // 3, self.rows]


def norm(case):
    rows, weight = case.floats(case.rows, case.width), case.floats(case.width)
    return case.kernel("norm", input=rows, weight=weight, epsilon=1e-6, output=np.zeros_like(rows))


def gate(activation):
    return Call("Gate", activation=activation, slope=1.7, limit=1.0)


def combine(case, *, operation, by_row=False, activation=Activation.SIGMOID):
    return case.kernel(
        "combine",
        operation=operation,
        values=case.floats(case.rows, case.width),
        others=case.floats(case.rows, 1 if by_row else case.width),
        number=1.5,
        gate=gate(activation),
        output=np.zeros((case.rows, case.width), np.float32),
    )


def from_the_end(count, limit):
    return ~np.arange(count) % limit


def take_rows(case):
    rows, output = from_the_end(case.rows, case.depth), np.zeros((case.rows, case.width), np.float32)
    return case.kernel("take_rows", values=case.floats(case.depth, case.width), rows=rows, output=output)


def add_rows(case):
    rows, output = from_the_end(case.rows, case.depth), case.floats(case.depth, case.width)
    return case.kernel("add_rows", addends=case.floats(case.rows, case.width), rows=rows, output=output)


def route(case, *, sigmoid):
    per_token = min(case.heads, case.width)
    vectors = {"choice_bias": case.floats(case.width), "scales": case.floats(case.width)}
    return case.kernel(
        "route",
        scores=case.floats(case.rows, case.width),
        router=Call("Router", **vectors, sigmoid=sigmoid, renormalised=True, epsilon=1e-6),
        weights=np.zeros((case.rows, per_token), np.float32),
        places=np.full(case.rows * per_token, -1),
        sources=np.full(case.rows * per_token, -1),
        row_starts=np.full(case.width + 1, -1),
    )


def best(case):
    shape = case.rows, min(case.width, case.heads + 1)
    outputs = {"columns": np.full(shape, -1), "chances": np.zeros(shape, np.float32)}
    return case.kernel("best", logits=case.floats(case.rows, case.width), **outputs)


def best_grids(case, *, has_minimum):
    groups = case.floats(case.rows, 32 if case.width else 0)
    grids = np.zeros((3, case.rows), np.float32)
    return Call("best_grids", groups=groups, bits=4, has_minimum=has_minimum, grids=grids)


def race(case, *, shared):
    ids = np.tile(np.arange(case.width), (1 if shared else case.rows, 1))
    return Call("race", scores=case.floats(case.rows, case.width), ids=ids, keys=np.arange(case.rows, dtype=np.uint64))


def add_weighted(case):
    return case.kernel(
        "add_weighted",
        sources=case.floats(case.depth, case.width),
        places=from_the_end(case.rows * case.heads, case.depth),
        weights=case.floats(case.rows, case.heads),
        output=case.floats(case.rows, case.width),
    )


def finite_bytes(*shape):
    """In every format, and small enough that a gate's product stays finite."""
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8) & 0x3B


def matrix(case, format, *, gated=False, count=1, ordered=False, rest=None):
    lanes, depth = _native.Kernels(case.isa, 1).lanes, case.depth
    if format in (Format.BF16, Format.SHORTS):
        format = BF16_FORMATS.get(case.isa, Format.BF16)
    stored_depth = 32 * -(-depth // 32) if ordered else depth
    num_panels = -(-case.width // (lanes if gated else 2 * lanes))
    orders = from_the_end(count * stored_depth, depth + 1).astype(np.int32).reshape(count, -1) - 1
    return Call(
        "Matrix",
        panels=finite_bytes(count * num_panels, 2 * lanes * _native.column_bytes(format, stored_depth)),
        format=format,
        lanes=lanes,
        depth=depth,
        width=case.width,
        gate=gate(Activation.SILU) if gated else None,
        bias=case.floats(count * num_panels * 2 * lanes),
        norm=case.floats(depth),
        epsilon=1e-6,
        count=count,
        orders=orders if ordered else None,
        rest=rest and matrix(case, rest),
    )


def linear(case, *, format, gated=False, ordered=False, rest=None):
    inputs, output = case.floats(case.rows, case.depth), case.floats(case.rows, case.width * (2 if rest else 1))
    weights = matrix(case, format, gated=gated, ordered=ordered, rest=rest)
    return case.kernel("linear", input=inputs, matrix=weights, output=output, add=not gated)


def matrix_rows(case, *, format, ordered=False):
    ids, output = from_the_end(case.rows, case.width).tolist(), case.floats(case.rows, case.depth)
    return case.kernel("matrix_rows", matrix=matrix(case, format, ordered=ordered), ids=ids, output=output)


def grouped_linear(case, *, format, ordered=False):
    return case.kernel(
        "grouped_linear",
        input=case.floats(case.rows, case.depth),
        matrix=matrix(case, format, count=3, ordered=ordered),
        row_starts=np.array([0, case.rows // 3, case.rows // 3, case.rows]),
        output=case.floats(case.rows, case.width),
    )


def pack(case, *, format, gated=False):
    """The last row goes to the last column."""
    source = formats.Format.BF16 if format in BF16_FORMATS.values() else formats.Format[format.name]
    lanes = _native.Kernels(case.isa, 1).lanes
    groups = -(-case.depth // source.group_size)
    num_panels = -(-case.width // (lanes if gated else 2 * lanes))
    rows = num_panels * lanes if gated else case.width
    return case.kernel(
        "pack",
        format=format,
        depth=case.depth,
        values=finite_bytes(rows, groups * source.value_bytes),
        scales=finite_bytes(rows, 2 * groups) if source.scale_dtype else None,
        panels=np.zeros((num_panels, 2 * lanes * _native.column_bytes(format, case.depth)), np.uint8),
        first_column=lanes if gated else -rows % (2 * lanes),
        gated=gated,
    )


def rounded_product(case, *, transposed):
    """AVX2 stands in for an instruction set that lacks it."""
    left, right = (case.floats(*(lines, case.depth)[:: -1 if transposed else 1]) for lines in (case.rows, case.width))
    return replace(case, isa=case.isa if case.isa in ROUNDING_SETS else "avx2").kernel(
        "rounded_product",
        left=left,
        left_transposed=transposed,
        right=right,
        right_transposed=transposed,
        output=case.floats(case.rows, case.width),
    )


def tree(size):
    """The parents of a binary tree's rows."""
    return [(row - 1) // 2 for row in range(size)]


def paged(case, *, dtype):
    """Rows, their cache and their batch. The second request ends on the cache's last slot."""
    size, spans, num_pages = case.width + case.width % 2, [], 0
    for start, end in itertools.pairwise(case.row_starts):
        pages = range(num_pages, num_pages := num_pages + pages_for(case.depth + end - start))
        spans.append(Span(0, [0] * (end - start), tree(end - start), len(pages) * PAGE_SIZE - end + start, list(pages)))
    halves = {
        "keys": case.floats(num_pages, case.heads, size, PAGE_SIZE),
        "values": case.floats(num_pages, case.heads, PAGE_SIZE, pages_for(size) * PAGE_SIZE),
    }
    if dtype is np.float16:
        halves = {name: half.astype(dtype) for name, half in halves.items()}
    if dtype is BF16_BITS:
        halves = {name: (half.view(np.int32) >> 16).astype(np.int16) for name, half in halves.items()}
    if dtype is np.int8:  # with four rows of scales, whose bytes make them about 1 / 87
        halves = {name: (16 * half).astype(dtype) for name, half in halves.items()}
        halves["keys"] = np.pad(halves["keys"], [(0, 0), (0, 0), (0, SCALE_ROWS), (0, 0)], constant_values=0x3C)
    return case.floats(case.rows, 5 * case.heads * size), Call("Cache", **halves), Batch.of(spans), size


def rotate_and_store(case, *, dtype):
    qkv, cache, batch, size = paged(case, dtype=dtype)
    return case.kernel(
        "rotate_and_store",
        qkv=qkv,
        rotation=case.floats(case.rows, size),
        query_norm=case.floats(size),
        key_norm=case.floats(size),
        norms_values=dtype is BF16_BITS,
        epsilon=1e-6,
        cache=cache,
        slots=Call("Slots", slots=batch.slots),
    )


def rotate(case):
    size = case.width + case.width % 2
    queries, rotation = case.floats(case.rows, case.heads * size), case.floats(case.rows, size)
    return case.kernel("rotate", queries=queries, rotation=rotation, norm=case.floats(size), epsilon=1e-6, size=size)


def attend(case, *, dtype, queries_only=False):
    qkv, cache, batch, size = paged(case, dtype=dtype)
    seen = batch.visibility(window=case.depth if dtype is BF16_BITS else None)
    views = Call(
        "Views",
        row_starts=seen.row_starts,
        pages=seen.pages,
        begins=seen.begins,
        ends=seen.ends,
        branches=[list(branch) for branch in seen.branches],
    )
    output = case.floats(case.rows, 3 * case.heads * size)
    return case.kernel(
        "attend",
        qkv=output.copy() if queries_only else qkv,
        queries_only=queries_only,
        cache=cache,
        views=views,
        scale=0.1 if dtype is BF16_BITS else None,
        sinks=case.floats(3 * case.heads),
        output=output,
    )


def scan(case):
    """The first request is a chain. The second is one certain row, and a tree."""
    _, split, rows = case.row_starts
    parents = [*range(CONTEXT, split - 1), *(CONTEXT if p == CONTEXT else split + p for p in tree(rows - split))]
    plan = Scan([1, 0], case.row_starts, [split, min(1, rows - split)], parents)
    return Call(
        "Scan",
        seats=plan.seats,
        row_starts=plan.row_starts,
        num_certain=plan.num_certain,
        parents=parents,
        steps=plan.trials(),
    )


def short_convolution(case):
    return case.kernel(
        "short_convolution",
        projected=case.floats(case.rows, 3 * case.width),
        taps=case.floats(case.heads + 1, case.width),
        bias=case.floats(case.width),
        history=case.floats(2, case.heads, case.width),
        scan=scan(case),
        output=case.floats(case.rows, case.width),
    )


def delta_rule(case):
    heads, rows = 2 * case.heads, case.rows
    shape = DeltaShape(
        key_heads=case.heads, value_heads=heads, key_size=case.depth, value_size=case.width, kernel_size=case.heads + 1
    )
    return case.kernel(
        "delta_rule",
        projected=case.floats(rows, shape.channels + shape.output_size + 2 * heads),
        weights=Call(
            "DeltaWeights",
            key_heads=shape.key_heads,
            key_size=shape.key_size,
            convolution=case.floats(shape.kernel_size, shape.channels),
            decay_rates=abs(case.floats(heads)),
            decay_bias=case.floats(heads),
            norm=case.floats(shape.value_size),
            epsilon=1e-6,
        ),
        states=case.floats(2, *shape.state),
        history=case.floats(2, *shape.history),
        scan=scan(case),
        output=case.floats(rows, shape.output_size),
    )


CALLS = {
    "norm": norm,
    "fill": partial(combine, operation=Operation.FILL),
    "scale": partial(combine, operation=Operation.SCALE),
    "softcap": partial(combine, operation=Operation.SOFTCAP),
    "add": partial(combine, operation=Operation.ADD),
    "multiply": partial(combine, operation=Operation.MULTIPLY),
    "gate": partial(combine, operation=Operation.GATE, activation=Activation.CLAMPED),
    "gate by row": partial(combine, operation=Operation.GATE, by_row=True),
    "take_rows": take_rows,
    "add_rows": add_rows,
    "route": partial(route, sigmoid=False),
    "route by sigmoid": partial(route, sigmoid=True),
    "best": best,
    "best_grids": partial(best_grids, has_minimum=True),
    "best_grids centred": partial(best_grids, has_minimum=False),
    "race": partial(race, shared=False),
    "race with shared ids": partial(race, shared=True),
    "add_weighted": add_weighted,
    "linear fp32": partial(linear, format=Format.FP32),
    "linear bf16 gated": partial(linear, format=Format.BF16, gated=True),
    "linear int8": partial(linear, format=Format.INT8),
    "linear q4_0": partial(linear, format=Format.Q4_0),
    "linear mxfp4": partial(linear, format=Format.MXFP4),
    "linear fp16": partial(linear, format=Format.FP16),
    "linear Q4_K and Q6_K": partial(linear, format=Format.Q4_K, rest=Format.Q6_K),
    "linear ordered": partial(linear, format=Format.U4_G64, ordered=True),
    "pack bf16 gated": partial(pack, format=Format.BF16_PAIRS, gated=True),
    "pack mxfp4": partial(pack, format=Format.MXFP4),
    "matrix_rows ordered": partial(matrix_rows, format=Format.Q5_1, ordered=True),
    "grouped_linear ordered": partial(grouped_linear, format=Format.U8_G32, ordered=True),
    "matrix_rows bf16": partial(matrix_rows, format=Format.BF16),
    "matrix_rows q4_0": partial(matrix_rows, format=Format.Q4_0),
    "grouped_linear bf16": partial(grouped_linear, format=Format.BF16),
    "grouped_linear int8": partial(grouped_linear, format=Format.INT8),
    "rotate_and_store fp32": partial(rotate_and_store, dtype=np.float32),
    "rotate_and_store bf16": partial(rotate_and_store, dtype=BF16_BITS),
    "attend fp32": partial(attend, dtype=np.float32),
    "attend bf16": partial(attend, dtype=BF16_BITS),
    "attend queries only": partial(attend, dtype=np.float32, queries_only=True),
    "rotate_and_store fp16": partial(rotate_and_store, dtype=np.float16),
    "attend fp16": partial(attend, dtype=np.float16),
    "rotate_and_store int8": partial(rotate_and_store, dtype=np.int8),
    "attend int8": partial(attend, dtype=np.int8),
    "rotate": rotate,
    "delta_rule": delta_rule,
    "short_convolution": short_convolution,
}
BY_FORMAT = (linear, matrix_rows, pack)
"""Kernels with code of their own for each format. Their checks are the same for all."""
if ROUNDING_SETS:
    CALLS["rounded_product"] = partial(rounded_product, transposed=False)
    CALLS["rounded_product transposed"] = partial(rounded_product, transposed=True)
