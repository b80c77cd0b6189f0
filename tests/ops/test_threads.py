"""A kernel's bits depend neither on its number of threads nor on what other Python threads run meanwhile."""

import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest

from foredraft.ops.cpu import CpuOps, supported_instruction_sets
from tests.ops.calls import CALLS, Case

every_isa = pytest.mark.parametrize("isa", supported_instruction_sets())
NUM_CALLERS = 4


@every_isa
@pytest.mark.parametrize("threads", [2, 3, 32, *(pytest.param(n, marks=pytest.mark.thorough) for n in (7, 61, 1024))])
def test_every_thread_count_gives_the_same_bits(isa, threads):
    def differs(make, rows):
        return make(Case(rows, isa=isa, threads=threads)).outcome() != make(Case(rows, isa=isa, threads=1)).outcome()

    # Below 48 rows some kernels use one thread, and two rows leave most threads of the others idle.
    assert [(name, rows) for name, make in CALLS.items() for rows in (2, 67) if differs(make, rows)] == []


@every_isa
@pytest.mark.parametrize("name", ["linear int8", "linear fp16"])
@pytest.mark.parametrize("rows", [1, 3])
def test_threads_that_take_over_each_others_panels_add_each_once(isa, name, rows):
    """The shares are long enough to be helped with, and leave panels over beside a lone row's streams."""
    sizes = {"rows": rows, "width": 2950, "depth": 64, "isa": isa}
    expected = CALLS[name](Case(**sizes)).outcome()
    for threads in (2, 5):
        call = CALLS[name](Case(**sizes, threads=threads))
        for in_streams in (False, True):
            assert all(call.replace({"kernels.in_streams": in_streams}).outcome() == expected for _ in range(3))


@every_isa
def test_an_experts_lone_row_has_the_same_bits_in_streams(isa):
    for call in (make(Case(3, 150, 300, isa=isa)) for name, make in CALLS.items() if name.startswith("grouped")):
        assert (
            call.replace({"kernels.in_streams": True}).outcome()
            == call.replace({"kernels.in_streams": False}).outcome()
        )


def sharing_operands(call):
    """Its kernels, weights and plans are made once, for all callers. A cache that it writes is not."""
    written = {path.partition(".")[0] for path in call.written()}
    return call.replace({key: part() for key, part in call.parts().items() if key not in written})


@every_isa
@pytest.mark.parametrize("threads", [1, 3])
def test_callers_at_the_same_time_get_the_bits_of_one_alone(isa, threads, thorough):
    # Sizes differ, so that one caller's scratch memory grows while another's is in use.
    cases = Case(5, isa=isa, threads=threads), Case(70, 66, 130, isa=isa, threads=threads)
    calls = [(name, sharing_operands(make(case))) for name, make in CALLS.items() for case in cases]
    jobs = [(name, call, call.outcome()) for name, call in calls] * (50 if thorough else 2)
    start = threading.Barrier(NUM_CALLERS)

    def mismatches(seed):
        shuffled = random.Random(seed).sample(jobs, len(jobs))
        start.wait()
        return [name for name, call, expected in shuffled if call.outcome() != expected]

    with ThreadPoolExecutor(NUM_CALLERS) as pool:
        assert list(pool.map(mismatches, range(NUM_CALLERS))) == [[]] * NUM_CALLERS


@pytest.mark.parametrize("team", [2, 3, 5])
def test_kernels_give_the_same_bits_in_a_team_of_any_size(team):
    """One that is larger than a kernel expects would overrun its scratch memory."""
    calls = [make(Case(67, threads=3)) for make in CALLS.values()]
    assert CpuOps(team).in_team(lambda: [call.outcome() for call in calls]) == [call.outcome() for call in calls]


def test_a_team_runs_python_on_the_callers_thread_and_survives_its_errors():
    ops, call = CpuOps(3), CALLS["linear int8"](Case(threads=3))

    def interrupted():
        call()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ops.in_team(lambda: ops.in_team(interrupted))
    assert ops.in_team(lambda: (threading.get_ident(), call.outcome())) == (threading.get_ident(), call.outcome())


@pytest.mark.parametrize("free", [1, 2, 9])
def test_a_step_starts_only_threads_for_free_cores_and_keeps_its_bits(free):
    calls = [make(Case(67, threads=3)) for make in CALLS.values()]
    expected = [call.outcome() for call in calls]
    ops = CpuOps(3, free_cores=SimpleNamespace(step=lambda: nullcontext(free)))

    def started_by(work):
        before = {thread.id for thread in psutil.Process().threads()}
        work()
        return len({thread.id for thread in psutil.Process().threads()} - before)

    def step():
        assert ops.kernels.in_team(lambda: [call.outcome() for call in calls]) == expected

    with ThreadPoolExecutor(1) as pool:  # OpenMP keeps threads for each caller, and a new one has none
        started = pool.submit(started_by, lambda: ops.in_team(step)).result()
        started_later = pool.submit(started_by, step).result()
    assert (started, started + started_later) == (min(free, 3) - 1, 2)


ON_ONE_CORE = """
import os, resource, statistics, torch
from foredraft.ops.cpu import CpuOps
from foredraft.ops.weight import Weight
ops = CpuOps(2)
linear, rows = ops.pack([Weight.of(torch.ones(64, 64))]), torch.ones(2, 64)
linear(rows)
for thread in os.listdir("/proc/self/task"):
    os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
def switches():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_nvcsw + usage.ru_nivcsw
counts = []
for _ in range(9):
    before = switches()
    ops.in_team(lambda: [linear(rows) for _ in range(1000)])
    counts.append(switches() - before)
print(statistics.median(counts))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it pins threads as Linux does")
def test_no_kernel_waits_for_a_thread_that_has_no_core():
    """A barrier would need the core to change hands for each of the 1,000 calls, in every round.

    A round that meets a long garbage collection has dozens more, from the other thread's naps, so the median counts.
    """
    assert int(subprocess.check_output([sys.executable, "-c", ON_ONE_CORE])) < 500
