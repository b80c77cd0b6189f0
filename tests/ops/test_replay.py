"""A replayed pass gives the bits of one that runs call by call, checks as much, and keeps little."""

import gc
import sys
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from foredraft.core.batch import Batch, Span
from foredraft.core.recording import at_every_replay
from foredraft.ops import _native
from foredraft.ops.cpu import CpuOps, recorder, replay
from foredraft.ops.protocol import GELU, Expert, Norm, Routing, Scan
from foredraft.ops.weight import Weight
from tests.ops.calls import CALLS, Case

PLANS = ("slots", "views", "scan")


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return CpuOps(2)


def recorded(call):
    """The kernels, the program of that one call, and its plans."""
    parts = {key: part() for key, part in call.parts().items()}
    plans = tuple(parts[key] for key in PLANS if key in parts)
    _native.begin_recording(plans)
    try:
        call.replace(parts)()
    finally:
        program = _native.end_recording()
    return parts["kernels"], program, plans


@pytest.mark.parametrize("name", [name for name in CALLS if not name.startswith(("race", "best_grids"))])
def test_every_kernel_waits_for_its_program_and_then_does_the_same(name):
    call = CALLS[name](Case())
    expected = call.outcome()[1]
    before = {path: array.copy() for path, array in call.arrays().items()}
    kernels, program, _ = recorded(call)
    np.testing.assert_equal(call.arrays(), before)
    kernels.run(program, tuple(part() for key, part in call.parts().items() if key in PLANS))
    assert {path: array.tobytes() for path, array in call.arrays().items()} == expected


@pytest.mark.parametrize(
    ("name", "key", "changes", "message"),
    [
        ("rotate_and_store fp32", "slots", {"slots": [4 * 32] * 9}, "slot in the cache"),
        ("rotate_and_store fp32", "slots", {"slots": [0] * 10}, "slot in the cache"),
        ("attend fp32", "views", {"pages": [[0, 1], [2, 4]]}, "view of the cache"),
        ("delta_rule", "scan", {"seats": [2, 0]}, "seat in the states"),
        ("short_convolution", "scan", {"seats": [2, 0]}, "seat in the states"),
    ],
)
def test_a_replay_checks_its_own_plans(name, key, changes, message):
    call = CALLS[name](Case())
    kernels, program, _ = recorded(call)
    with pytest.raises(ValueError, match=message):
        kernels.run(program, (call.parts()[key].replace(changes)(),))
    other = _native.Slots([0]) if key != "slots" else CpuOps(1).plan_scan(Scan.of_chains([0], [1]))
    for plans in ((), (other,), (None,)):
        with pytest.raises(ValueError, match="plan"):
            kernels.run(program, plans)


@pytest.mark.parametrize(
    ("name", "path"), [("take_rows", "rows"), ("add_weighted", "places"), ("grouped_linear int8", "row_starts")]
)
def test_a_replay_checks_the_tables_that_kernels_write(name, path):
    call = CALLS[name](Case())
    kernels, program, plans = recorded(call)
    call.arrays()[path][1] = 1000
    with pytest.raises(ValueError, match="row"):
        kernels.run(program, plans)


def test_a_program_keeps_its_arrays_alive():
    call = CALLS["norm"](Case())
    kernels, program, plans = recorded(call)
    output, weight = call.arguments["output"], weakref.ref(call.arguments["weight"])
    expected = call.outcome()[1]["output"]
    del call
    kernels.run(program, plans)
    assert output.tobytes() == expected
    del program
    assert weight() is None


def test_a_recording_begins_and_ends_once_and_takes_in_no_other_thread():
    with pytest.raises(ValueError, match="not recording"):
        _native.end_recording()
    _native.begin_recording(())
    try:
        with pytest.raises(ValueError, match="already"):
            _native.begin_recording(())
        with pytest.raises(ValueError, match="argument of the pass"):
            CALLS["attend fp32"](Case())()
        other = threading.Thread(target=CALLS["norm"](Case()))
        other.start()
        other.join()
    finally:
        assert len(_native.end_recording()) == 0


@dataclass(frozen=True)
class Plans:
    slots: object
    views: object


class Layers:
    """Attention and experts, with ranges of columns between them."""

    def __init__(self, ops, count):
        def weight(*shape):
            return Weight.of(0.2 * torch.randn(shape))

        self.ops, self.count, self.num_runs = ops, count, 0
        self.norm = Norm(torch.randn(32), 1e-6)
        self.qkv, self.router = ops.pack([weight(96, 32)], norm=self.norm), ops.pack([weight(6, 32)])
        self.experts = ops.pack_experts(
            lambda _: Expert(weight(9, 32), weight(9, 32), weight(32, 9)), Routing(6, 2, True), GELU
        )
        self.cache = ops.cache_layer(torch.zeros(2, 1, 32, 32), torch.zeros(2, 1, 32, 32))

    def __call__(self, hidden, plans):
        ops, tapped = self.ops, self.ops.join([hidden])
        self.num_runs += 1
        for _ in range(self.count):
            qkv = self.qkv(hidden)
            qkv = ops.join([ops.norm(qkv[:, :32], self.norm), qkv[:, 32:]])
            self.cache.store(qkv, None, None, plans.slots)
            hidden = ops.add_norm(hidden, self.cache.attend(qkv, plans.views), self.norm)
            hidden = self.experts.add_to(hidden, ops.norm(hidden, self.norm), self.router(hidden))
        return [hidden, tapped[:, 3:]]

    def arguments(self, rows, num_cached=0):
        batch = Batch.of([Span(0, [0] * rows, range(-1, rows - 1), num_cached, [1, 0])])
        return torch.randn(rows, 32), Plans(self.ops.plan_slots(batch.slots), self.ops.plan_views(batch.visibility()))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_python_runs_once_for_each_size_whatever_the_data(ops):
    twin, recordings = Layers(ops, 3), ops.replay()
    torch.manual_seed(0)
    layers, results, num_cached = Layers(ops, 3), [], 0
    for rows in (1, 5, 1, 5, 17, 1, 17, 5):
        hidden, plans = layers.arguments(rows, num_cached)
        results.append((recordings(layers, hidden, plans), twin(hidden, plans)))
        num_cached += rows
    assert_same(*zip(*results, strict=True))  # at the end, since a later pass must not overwrite them
    assert (layers.num_runs, ops.num_first_runs) == (3, 3)


def test_pytorch_and_marked_python_run_at_every_replay(ops):
    norm, recordings, offsets = Norm(torch.randn(8), 1e-6), ops.replay(), []

    @at_every_replay
    def shifted(values):
        return ops.multiply_by(values, 2.0) + offsets[-1]

    def mixed(values, rows):
        normed = ops.norm(values.T.contiguous().T.contiguous(), norm)
        normed[rows] += torch.tensor([1.0]).mul_(3)
        best, columns = shifted(normed).topk(2)
        return [ops.add(torch.zeros_like(best), best), columns, normed > 0]

    for offset in range(3):
        offsets.append(offset)
        arguments = torch.randn(5, 8), torch.tensor([offset, 4])
        assert_same(recordings(mixed, *arguments), mixed(*arguments))


def test_a_pass_that_reads_a_number_back_is_never_replayed(ops):
    def branching(values):
        return [ops.multiply_by(values, 2.0 if values.sum() > 0 else 3.0)]

    recordings = ops.replay()
    assert [recordings(branching, torch.full((1, 1), x))[0].item() for x in (1.0, -1.0, 1.0)] == [2, -3, 2]


def test_one_plan_in_two_places_is_another_size_than_two_plans(ops):
    layers, recordings = Layers(ops, 1), ops.replay()
    hidden, plans = layers.arguments(2)

    def second(hidden, _, plans):
        return layers(hidden, plans)

    recordings(second, hidden, plans, plans)
    later = layers.arguments(2, 2)[1]
    assert_same(recordings(second, hidden, plans, later), layers(hidden, later))


def test_a_failed_pass_leaves_no_recording(ops):
    layers, recordings = Layers(ops, 1), ops.replay()
    hidden, plans = layers.arguments(2)
    with pytest.raises(ValueError, match="slot in the cache"):
        recordings(layers, hidden, Plans(ops.plan_slots([0, 64]), plans.views))
    assert len(recordings) == 0
    assert_same(recordings(layers, hidden, plans), layers(hidden, plans))


def test_memory_grows_neither_with_the_layers_nor_with_the_sizes(ops):
    def pool_bytes(count, sizes):
        layers, recordings = Layers(ops, count), ops.replay()
        for rows in sizes:
            recordings(layers, *layers.arguments(rows))
        return recordings.num_bytes

    assert pool_bytes(12, [32]) == pool_bytes(3, [32])
    assert pool_bytes(3, range(1, 33)) < 3 * pool_bytes(3, [32])


@pytest.mark.parametrize(("limit", "value"), [("_MOST_SIZES", 2), ("_MOST_CALLS", 40)])
def test_the_size_that_was_not_used_for_longest_makes_room(ops, monkeypatch, limit, value):
    monkeypatch.setattr(replay, limit, value)
    layers, recordings = Layers(ops, 1), ops.replay()
    for rows in (1, 2, 1, 3, 1, 2):
        recordings(layers, *layers.arguments(rows))
    assert (len(recordings), layers.num_runs) == (2, 4)


@pytest.mark.parametrize(("limit", "value"), [("_MOST_ROWS", 8), ("_MOST_POOL_BYTES", 20_000)])
def test_a_large_pass_keeps_nothing(ops, monkeypatch, limit, value):
    monkeypatch.setattr(replay, limit, value)
    layers, recordings = Layers(ops, 1), ops.replay()
    for rows in (40, 40, 1, 1, 40):
        arguments = layers.arguments(rows)
        assert_same(recordings(layers, *arguments), layers(*arguments))
    assert (layers.num_runs, recordings.num_bytes < 20_000) == (5 + 4, True)


def test_recordings_go_with_their_owner_at_once(ops):
    layers, recordings = Layers(ops, 1), ops.replay()
    recordings(layers, *layers.arguments(3))
    blocks = [weakref.ref(block) for block in recordings._pool.blocks.values()]
    gc.disable()
    try:
        del recordings
        assert {block() is None for block in blocks} == {True}
    finally:
        gc.enable()


def test_ctrl_c_at_any_line_of_a_recording_leaves_the_thread_whole():
    ops = CpuOps(1)
    rows = torch.ones(2, 16)
    interrupted = set()

    def run(rows):
        return [ops.multiply_by(ops.multiply_by(rows, 2.0).neg(), 3.0)]

    def interrupt_a_new_line(frame, event, _):
        if event == "line" and frame.f_lineno not in interrupted:
            interrupted.add(frame.f_lineno)
            raise KeyboardInterrupt
        return interrupt_a_new_line if frame.f_code.co_filename == recorder.__file__ else None

    tracer = sys.gettrace()
    finished = False
    while not finished:
        replay = ops.replay()
        sys.settrace(interrupt_a_new_line)
        try:
            with suppress(KeyboardInterrupt):
                finished = bool(replay(run, rows))
        finally:
            sys.settrace(tracer)
        assert torch.equal(run(rows)[0], -6 * rows)
        assert torch.equal(replay(run, rows)[0], -6 * rows)
    assert len(interrupted) > 20
