"""No argument makes a kernel touch memory that is not its own. `tools/sanitize` also sees reads that leave no mark."""

import ctypes
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.ops import _native
from foredraft.ops.cpu import CpuOps, supported_instruction_sets
from foredraft.ops.weight import Weight
from tests.ops.calls import BY_FORMAT, CALLS, Case

every_call = pytest.mark.parametrize("name", CALLS)

# AddressSanitizer has guards of its own, which see every read too.
GUARD_BYTES = 0 if hasattr(ctypes.CDLL(None), "__asan_init") else 1024
GUARD = b"\xff" * GUARD_BYTES  # NaN in fp32 and in bf16, so that a read shows in the output

OPTIONAL = [
    "query_norm",
    "key_norm",
    "norm",
    "bias",
    "sinks",
    "matrix.bias",
    "matrix.norm",
    "router.choice_bias",
    "router.scales",
]
CACHE = ["cache.keys", "cache.values"]
STILL_VALID = {
    ("best_grids", "groups"): {"read-only"},
    ("best_grids centred", "groups"): {"read-only"},
    ("best", "logits"): {"axis 1 shorter", "axis 1 longer"},
    ("add_weighted", "sources"): {"axis 0 longer"},
    ("gate by row", "others"): {"strided"},  # one column of two
    ("short_convolution", "history"): {"axis 0 longer"},
    ("take_rows", "values"): {"axis 0 longer"},
    ("add_rows", "output"): {"axis 0 longer"},
    **{(name, "rotation"): {"axis 1 empty", "none"} for name in CALLS},
    **{(name, "matrix.panels"): {"read-only"} for name in CALLS},
    ("pack bf16 gated", "values"): {"misaligned", "read-only", "axis 0 shorter", "axis 0 empty"},
    ("pack mxfp4", "values"): {"misaligned", "read-only"},
    ("pack mxfp4", "scales"): {"misaligned", "read-only"},
    **{(f"{name} int8", path): {"misaligned", "narrower"} for name in ("rotate_and_store", "attend") for path in CACHE},
    **{(name, "panels"): {"axis 0 longer"} for name in CALLS},
    **{(name, "matrix.orders"): {"none", "axis 1 shorter"} for name in CALLS},
    **{(name, path): {"none"} for name in CALLS for path in OPTIONAL},
}
CONVERTED_BY_RACE = {"wider", "narrower", "swapped bytes", "strided", "reversed", "broadcast", "read-only"}


def guarded(array, offset=0):
    """A copy between two guards. Its `base` is the whole."""
    whole = np.full(offset + array.nbytes + 2 * GUARD_BYTES, 0xFF, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, whole, offset + GUARD_BYTES)
    copy[...] = array
    return copy


def is_refused(call, changes=(), *, finite=True):
    """A refused call must change nothing. Any other must neither write to a guard nor let one into its results."""
    before = call.arrays()
    arrays = {path: guarded(array) for path, array in before.items()}
    try:
        call.replace(arrays | dict(changes))()
    except (TypeError, ValueError):
        assert [path for path in arrays if arrays[path].tobytes() != before[path].tobytes()] == []
        return True
    for path, array in arrays.items():
        whole = array.base.data
        assert whole[:GUARD_BYTES] == whole[len(whole) - GUARD_BYTES :] == GUARD, path
        assert not (finite and array.dtype == np.float32 and np.isnan(array).any()), path
    return False


def spoiled_arrays(array):
    for axis, size in enumerate(array.shape):
        for label, new_size in {"shorter": size - 1, "longer": size + 1, "empty": 0}.items():
            yield f"axis {axis} {label}", guarded(array.take(range(new_size), axis, mode="wrap"))
    yield "one more axis", array[None]
    yield "one axis fewer", array[0, ...]
    yield "wider", array.astype(np.float64)
    yield "narrower", array.astype(np.int8)
    yield "strided", np.stack([array, array], axis=-1)[..., 0]
    yield "reversed", np.flip(array)
    yield "broadcast", np.lib.stride_tricks.as_strided(array.copy(), strides=[0] * array.ndim)
    yield "read-only", np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)
    yield "misaligned", guarded(array, offset=1)
    yield "none", None
    if array.itemsize > 1:
        yield "swapped bytes", array.astype(array.dtype.newbyteorder())


def spoiled_numbers(value):
    """Pairs of a spoiled number or list, and whether it is surely invalid."""
    if isinstance(value, int):
        # Adding a high power of two leaves the low bits of a product as they were.
        far = [-2, -(2**63), 2**31, 2**63 - 1, 2**64, *(value + 2**power for power in (32, 56, 62)), 0.5, None]
        yield from ((number, True) for number in far)
        yield from ((number, False) for number in {-1, 0, value - 1, value + 1, value + 32} - {value})
        return
    yield from ((other, False) for other in ([], value[1:], value[:-1], value + value[-1:], value[::-1]))
    for place in sorted({0, len(value) // 2, len(value) - 1}) if value else ():
        for item, invalid in spoiled_numbers(value[place]):
            yield [*value[:place], item, *value[place + 1 :]], invalid


def test_every_entry_point_is_in_the_table():
    def public(holder):
        return {name for name in vars(holder) if not name.startswith("_")}

    enums = {"Activation", "Format", "Operation"}
    classes = {name for name in public(_native) - enums if isinstance(getattr(_native, name), type)}
    offered = public(_native) | {f"{name}.{member}" for name in classes for member in public(getattr(_native, name))}
    calls = [make(Case()) for make in CALLS.values()]
    tried = {each.name for call in calls for each in (call, *call.parts().values())}
    without_memory = {"Kernels.lanes", "Kernels.has_rounded_product", "made_by_intel", "supports", "seconds_in_kernels"}
    without_memory |= {"Kernels.in_team", "column_bytes"}
    recording = {"begin_recording", "end_recording", "Program", "Kernels.run"}  # test_replay.py gives them every call
    assert offered - tried == enums | without_memory | recording | (
        {"Kernels.rounded_product"} if "rounded_product" not in CALLS else set()
    )


@every_call
def test_a_spoiled_array_is_refused(name):
    call = CALLS[name](Case())
    assert not is_refused(call)
    for path, array in call.arrays().items():
        accepted = {label for label, spoiled in spoiled_arrays(array) if not is_refused(call, {path: spoiled})}
        if call.name == "race":
            assert accepted <= CONVERTED_BY_RACE, path
        else:
            assert accepted == STILL_VALID.get((name, path.replace("rest.", "")), set()), path


@every_call
def test_a_spoiled_size_or_index_is_refused_or_harmless(name):
    call = CALLS[name](Case(width=5, depth=33))
    for path, value in call.leaves().items():
        if type(value) in (int, list):
            for spoiled, invalid in spoiled_numbers(value):
                assert is_refused(call, {path: spoiled}) or not invalid, (path, spoiled)


@pytest.mark.parametrize(
    ("name", "path"),
    [("take_rows", "rows"), ("add_rows", "rows"), ("add_weighted", "places"), ("grouped_linear int8", "row_starts")],
)
def test_a_table_that_points_outside_its_rows_is_refused(name, path):
    call = CALLS[name](Case())
    for place, number in itertools.product((0, 1, -1), (-1, -(2**63), Case.depth, 2**32, 2**63 - 1)):
        table = call.arrays()[path].copy()
        table[place] = number
        assert is_refused(call, {path: table})


@pytest.mark.parametrize(
    ("name", "path"),
    [("norm", "input"), ("add", "values"), ("add", "others"), ("take_rows", "values"), ("add_rows", "addends")],
)
def test_a_range_of_columns_is_read_without_its_neighbours(name, path):
    call = CALLS[name](Case(depth=9))
    wide = np.pad(call.arrays()[path], [(0, 0), (3, 2)], constant_values=np.nan)
    output = call.arrays()["output"].copy()
    call.replace({path: wide[:, 3:-2], "output": output})()
    assert output.tobytes() == call.outcome()[1]["output"]
    last_rows = wide.ravel()[-output.size :].reshape(output.shape)
    assert is_refused(call, {path: wide[:, 3:-2], "output": last_rows})


@every_call
def test_an_output_may_border_on_another_array_but_not_overlap_it(name):
    call = CALLS[name](Case())
    arrays, written = call.arrays(), call.written()
    for paths in itertools.permutations(arrays, 2):
        if set(paths) & set(written) and "matrix.orders" not in paths:  # which are copied
            first, second = (arrays[path] for path in paths)
            start, whole = -first.nbytes % 8, np.zeros(8 + first.nbytes + second.nbytes, np.uint8)
            for shared_bytes in (0, 8):
                pair = [
                    np.ndarray(first.shape, first.dtype, whole, start),
                    np.ndarray(second.shape, second.dtype, whole, start + first.nbytes - shared_bytes),
                ]
                for copy, array in zip(pair, (first, second), strict=True):
                    if array.dtype == np.int64:  # a table must stay valid
                        copy[...] = array
                assert is_refused(call, zip(paths, pair, strict=True)) == bool(shared_bytes), paths


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("norm", {"kernels.isa": "sve9"}, "lacks that instruction set"),
        ("norm", {"kernels.threads": 0}, "thread count"),
        ("norm", {"kernels.threads": 1025}, "thread count"),
        ("linear fp32", {"matrix.format": _native.Format.Q4_0}, "do not fit their format"),
        ("linear ordered", {"matrix.orders": np.full((1, 64), 41, np.int32)}, "input that is not there"),
        ("linear ordered", {"matrix.orders": np.full((1, 64), -2, np.int32)}, "input that is not there"),
        ("pack bf16 gated", {"first_column": 64}, "do not fit in the panels"),
        ("linear bf16 gated", {"add": True}, "cannot add"),
        ("grouped_linear bf16", {"row_starts": np.array([0, 4, 3, 9])}, "among the matrices"),
        ("rotate_and_store fp32", {"slots.slots": [4 * 32] * 9}, "slot in the cache"),
        ("attend fp32", {"views.pages": [[0, 1], [2, 4]]}, "view of the cache"),
        ("delta_rule", {"scan.seats": [2, 0]}, "seat in the states"),
        ("delta_rule", {"scan.seats": [1, 1]}, "share a seat"),
        ("delta_rule", {"scan.steps": [[], [6, 4, 7, 5, 8]]}, "follow its parent"),
        ("delta_rule", {"scan.steps": [[], [4, 6, 5, 8]]}, "needs a step"),
    ],
)
def test_a_refusal_names_its_cause(name, changes, message):
    with pytest.raises(ValueError, match=message):
        CALLS[name](Case()).replace(changes)()


@pytest.mark.skipif("rounded_product" not in CALLS, reason="it needs AVX2")
def test_a_kernel_that_an_instruction_set_lacks_is_refused():
    with pytest.raises(ValueError, match="has no rounded product"):
        CALLS["rounded_product"](Case()).replace({"kernels.isa": "portable"})()


@pytest.mark.parametrize("format", [-1, len(_native.Format), 2**31])
def test_an_unknown_format_is_refused(format):
    assert is_refused(CALLS["linear fp32"](Case()), {"matrix.format": format})


@pytest.mark.parametrize(
    "name", [name for name in CALLS if not name.startswith(("linear", "grouped_linear", "matrix_rows", "pack"))]
)
def test_rows_without_columns_are_refused(name):
    """Any number of them fit in no memory, and a race among none has no winner."""
    assert is_refused(CALLS[name](Case(width=0)))


@pytest.mark.parametrize("isa", supported_instruction_sets())
def test_a_valid_call_of_any_size_stays_in_its_arrays(isa, thorough):
    @settings(max_examples=300 if thorough else 12)
    @given(st.builds(Case, st.integers(0, 70), st.integers(1, 70), st.integers(1, 70), st.integers(1, 3)))
    def check(case):
        assert [name for name, make in CALLS.items() if is_refused(make(replace(case, isa=isa, threads=3)))] == []

    check()


@pytest.mark.parametrize("isa", supported_instruction_sets())
def test_a_call_in_any_format_stays_in_its_arrays(isa):
    formats = [format for format in _native.Format if format is not _native.Format.BF16_PAIRS]
    for format, make, (rows, depth) in itertools.product(formats, BY_FORMAT, [(1, 257), (7, 48)]):
        assert not is_refused(make(Case(rows, 70, depth, isa=isa), format=format)), (format, make)


@pytest.mark.parametrize("isa", supported_instruction_sets())
@every_call
def test_no_number_leads_a_kernel_out_of_its_arrays(name, isa):
    call = CALLS[name](Case(isa=isa))
    floats = {path: array for path, array in call.arrays().items() if array.dtype == np.float32}
    # Both infinities, the largest and the smallest number, and NaNs whose low byte is 0, -128 and -1.
    for bits in (0x7F800000, 0xFF800000, 0x7F7FFFFF, 1, 0x7FC00000, 0x7FC00080, 0xFFFFFFFF):
        for path, array in floats.items():
            filled = np.full(array.shape, bits, np.uint32).view(np.float32)
            assert not is_refused(call.replace({path: filled}), finite=False)


@pytest.mark.parametrize("isa", supported_instruction_sets())
def test_scores_that_are_not_finite_still_give_distinct_columns_of_their_row(isa):
    scores = np.array(list(itertools.product([np.nan, -np.inf, np.inf, 1], repeat=4)), np.float32)
    ops = CpuOps(1, isa)
    assert (np.sort(ops.best(scores, 4)[0]) == np.arange(4)).all()
    assert set(ops.race(scores, np.arange(4)[None], np.arange(len(scores), dtype=np.uint64))) == {0, 1, 2, 3}


@pytest.mark.parametrize("id", [-1, 5, 1000])
def test_an_embedding_has_no_row_outside_its_table(id):
    with pytest.raises(IndexError, match=f"no row {id}"):
        CpuOps(1).pack([Weight.of(torch.ones(5, 3))]).rows([0, id])
