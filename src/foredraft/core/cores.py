"""How many threads the process has cores for, and how many of those cores other programs leave to it just now."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from foredraft.core.control_groups import control_groups

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
# An efficiency core has about half the speed, and sets the pace of a product that threads share evenly.
_MOST_SPURNED_PER_FAST_CORE = 2
_WINDOW_SECONDS = 0.15  # Linux counts in hundredths
_PAUSE_SECONDS = 0.05  # between steps, beyond which the engine was not at work
_TOLERATED_LOAD = 0.45  # of a core. A busy process gets half of one that it shares with a thread of ours.


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that the process may run on, within its control groups' quotas of CPU time."""
    cpus = _allowed_cpus()
    cores = _worthwhile_cores(cpus, root) if cpus else psutil.cpu_count(logical=False) or os.cpu_count() or 1
    # A thread for a small remainder would only have all of them stopped for part of each period.
    return max(1, min([cores, *(math.floor(quota + 0.5) for quota in _quotas(root))]))


def _allowed_cpus() -> set[int]:
    """None are known outside Linux, or where OpenMP has narrowed this thread's mask to its own place."""
    is_bound = any(os.environ.get(name, "").lower() not in ("", "false") for name in _BINDING_VARIABLES)
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") and not is_bound else set()


def _worthwhile_cores(cpus: set[int], root: Path) -> int:
    def described(cpu: int, name: str) -> str:
        return _text(root / f"sys/devices/system/cpu/cpu{cpu}" / name)

    def num_cores(among: set[int]) -> int:
        return len({described(cpu, "topology/thread_siblings_list") or cpu for cpu in among})

    # Intel's efficiency cores are listed, and Arm's have a lower capacity.
    capacities = {cpu: int(described(cpu, "cpu_capacity") or 0) for cpu in cpus}
    slow = cpus.intersection(_listed(_text(root / "sys/devices/cpu_atom/cpus")))
    slow |= {cpu for cpu in cpus if 2 * capacities[cpu] < max(capacities.values())}
    num_fast, num_slow = num_cores(cpus - slow), num_cores(slow)
    return num_fast if num_slow <= _MOST_SPURNED_PER_FAST_CORE * num_fast else num_fast + num_slow


def _quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for version, folder in control_groups("cpu", root):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(ValueError):  # not mounted here, or a limit of "max"
            quota, period = (int(word) for name in names for word in _text(folder / name).split())
            if quota > 0:
                yield quota / period


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _listed(ranges: str) -> Iterator[int]:
    """Such as "0-3,8"."""
    for part in filter(None, ranges.split(",")):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


class Reading(NamedTuple):
    at: float
    others_seconds: float  # that other processes have run on our CPUs, from any start
    num_cpus: int


def read_load(root: Path = Path("/")) -> Reading | None:
    """Programs that are niced give way by themselves, and so count only if this one is niced too."""
    cpus = _allowed_cpus()
    names = {f"cpu{cpu}" for cpu in cpus}
    counts_niced = bool(cpus) and os.nice(0) > 0
    lines = (line.split(maxsplit=4) for line in _text(root / "proc/stat").splitlines())
    ticks = [int(line[1]) + counts_niced * int(line[2]) + int(line[3]) for line in lines if line[0] in names]
    if not ticks:
        return None
    return Reading(time.monotonic(), sum(ticks) / os.sysconf("SC_CLK_TCK") - time.process_time(), len(cpus))


class FreeCores:
    """Tells each step how many threads to use. One that loses its core in mid-task would hold up all the others."""

    def __init__(
        self, threads: int, read: Callable[[], Reading | None] = read_load, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._threads = self._count = threads
        self._read = read
        self._clock = clock
        self._last = read() if threads > 1 else None
        self._worked_at = -math.inf

    @contextmanager
    def step(self) -> Iterator[int]:
        now = self._clock()
        has_paused = now - self._worked_at > _PAUSE_SECONDS
        if (last := self._last) and (has_paused or now - last.at >= _WINDOW_SECONDS):
            self._judge(last, has_paused)
        yield self._count
        self._worked_at = self._clock()

    def _judge(self, last: Reading, has_paused: bool) -> None:
        self._last = reading = self._read()
        if not reading:
            self._count = self._threads
            return
        load = max(0, reading.others_seconds - last.others_seconds) / max(reading.at - last.at, _PAUSE_SECONDS)
        own_half = math.ceil(min(self._threads, reading.num_cpus) / 2)  # others could crowd us out entirely
        count = max(own_half, min(self._threads, math.floor(reading.num_cpus - load + _TOLERATED_LOAD)))
        # What ran in a pause may have been waiting for our answer, as an agent's tools do, and be waiting again.
        self._count = max(self._count, count) if has_paused else count
