import os

import pytest

from foredraft.core import cores
from foredraft.core.cores import FreeCores, Reading, read_load, usable_cores

CPU = "sys/devices/system/cpu/cpu"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(allowed, files):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return make


def paired(num_cores):
    """Core n has the CPUs 2n and 2n + 1."""
    return {f"{CPU}{cpu}/topology/thread_siblings_list": f"{cpu & ~1}-{cpu | 1}" for cpu in range(2 * num_cores)}


def capacities(*values):
    return {f"{CPU}{cpu}/cpu_capacity": value for cpu, value in enumerate(values)}


@pytest.mark.parametrize(
    ("allowed", "files", "expected"),
    [
        pytest.param(range(6), {}, 6, id="nothing is described"),
        pytest.param(range(8), paired(4), 4, id="siblings"),
        pytest.param([0, 1, 2], paired(4), 2, id="a mask with siblings"),
        pytest.param([0, 2, 4], paired(4), 3, id="a mask without"),
        pytest.param(range(20), paired(6) | {"sys/devices/cpu_atom/cpus": "12-19"}, 6, id="6 fast and 8 slow"),
        pytest.param(range(12), paired(2) | {"sys/devices/cpu_atom/cpus": "4-10,11"}, 10, id="2 fast and 8 slow"),
        pytest.param([12, 13], paired(6) | {"sys/devices/cpu_atom/cpus": "12-19"}, 2, id="only slow ones"),
        pytest.param(range(8), capacities(*[414] * 4, 850, 850, 850, 1024), 4, id="little, middle and big"),
    ],
)
def test_physical_cores_count(machine, allowed, files, expected):
    assert usable_cores(machine(allowed, files)) == expected


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("quotas", "expected"),
    [
        ({"pod/one": None}, 8),
        ({"pod/one": 3}, 3),
        ({"pod/one": 0.1}, 1),
        ({"pod/one": 1.5}, 2),
        ({"pod/one": 2.2}, 2),
        ({"pod/one": 64}, 8),
        ({"pod/one": None, "pod": 2, "": 4}, 2),
        ({"pod/one": 6, "pod/other": 1}, 6),
        pytest.param({"": 3}, 3, id="a container's own group is mounted at the top"),
    ],
)
def test_the_tightest_quota_counts(machine, version, quotas, expected):
    files = {"proc/self/cgroup": "0::/pod/one" if version == 2 else "5:cpuset:/pod/other\n3:cpu,cpuacct:/pod/one\n0::/"}
    for group, quota in quotas.items():
        microseconds = quota and round(quota * 50_000)
        if version == 2:
            files[f"sys/fs/cgroup/{group}/cpu.max"] = f"{microseconds or 'max'} 50000"
        else:
            files[f"sys/fs/cgroup/cpu/{group}/cpu.cfs_quota_us"] = microseconds or -1
            files[f"sys/fs/cgroup/cpu/{group}/cpu.cfs_period_us"] = 50_000
    assert usable_cores(machine(range(8), files)) == expected


def test_a_thread_that_openmp_has_bound_does_not_speak_for_the_process(machine, monkeypatch):
    root = machine([0], {"proc/stat": "cpu0 1 2 3 4"})
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical: 12)
    monkeypatch.setenv("OMP_PROC_BIND", "FALSE")
    assert usable_cores(root) == 1
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    assert (usable_cores(root), read_load(root)) == (12, None)


def test_every_cpu_counts_on_a_system_that_tells_neither_mask_nor_physical_cores(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical: None)
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    assert (usable_cores(tmp_path), read_load(tmp_path)) == (6, None)


@pytest.mark.parametrize(("niceness", "ticks"), [(0, 404), (5, 444)])
def test_the_load_is_what_others_ran_on_our_cpus(machine, monkeypatch, niceness, ticks):
    lines = ["cpu  900 90 9 9000 0", "cpu0 500 50 5 7 0", "cpu1 100 10 1 7 0", "cpu3 300 30 3 7 0", "ctxt 5"]
    monkeypatch.setattr(os, "nice", lambda _: niceness)
    monkeypatch.setattr(cores.time, "process_time", lambda: 1.5)
    reading = read_load(machine([1, 3], {"proc/stat": "\n".join(lines)}))
    assert reading[1:] == (pytest.approx(ticks / os.sysconf("SC_CLK_TCK") - 1.5), 2)


class Shared:
    """A machine on which time passes only when it is told to."""

    def __init__(self, threads, num_cpus):
        self.now = self.others_seconds = self.num_readings = 0
        self.num_cpus = num_cpus
        self.free = FreeCores(threads, self.read, lambda: self.now)

    def read(self):
        self.num_readings += 1
        return Reading(self.now, self.others_seconds, self.num_cpus)

    def wait(self, seconds, load):
        self.now += seconds
        self.others_seconds += seconds * load

    def work(self, load, steps=50):
        """Returns the threads of the last step."""
        for _ in range(steps):
            with self.free.step() as threads:
                self.wait(0.01, load)
        return threads


@pytest.mark.parametrize(
    ("threads", "num_cpus", "load", "expected"),
    [(2, 2, 0.3, 2), (2, 2, 0.5, 1), (2, 2, 2, 1), (16, 16, 3, 13), (16, 16, 15, 8), (8, 16, 8, 8), (8, 2, 0, 2)],
)
def test_a_step_uses_the_cores_that_others_leave_and_at_least_half(threads, num_cpus, load, expected):
    shared = Shared(threads, num_cpus)
    assert shared.work(load) == expected
    assert shared.num_readings <= 5
    assert shared.work(load=0) == min(threads, num_cpus)


def test_what_runs_in_a_pause_can_give_threads_back_but_takes_none():
    shared = Shared(4, 4)
    shared.work(load=0)
    shared.wait(5, load=4)
    assert [shared.work(load=0, steps=1) for _ in range(50)] == [4] * 50
    assert shared.work(load=1) == 3
    shared.wait(5, load=1)
    assert shared.work(load=1, steps=1) == 3
    shared.wait(5, load=0)
    assert shared.work(load=0, steps=1) == 4


def test_all_threads_are_used_where_the_load_is_unknown(tmp_path):
    with FreeCores(5, lambda: read_load(tmp_path)).step() as threads:
        assert threads == 5
