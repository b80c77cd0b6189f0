"""What rows cost in a whole pass, for each weight format and instruction set, against the processor's limits.

    python -m benchmarks.kernels model.gguf ORG/MODEL:bf16 ORG/MODEL:int8 [--isa avx2 --isa avx-vnni]

One row is set against the memory's bandwidth. More rows are set against one, and against the peak of the instruction
that multiplies, which is measured on x86 alone and needs a C++ compiler. The passes, the reads and the peak take turns,
and each figure is the median of the turns' own ratios. A pass includes attention and the output head.
"""

import argparse
import ctypes
import gc
import math
import os
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from foredraft.bench.bandwidth import readers, step_bytes
from foredraft.core.batch import Batch, Span, chain_parents, pages_for
from foredraft.core.config import EngineConfig
from foredraft.core.processor import processor_name
from foredraft.engine.loading import load
from foredraft.ops.cpu import supported_instruction_sets
from foredraft.target.decoder import Target

CONTEXT_TOKENS = 32
ROWS = (4, 8, 12, 16, 64)
PEAK_TURNS = 5_000_000
PEAK_SUMS = 12

PEAKS = {
    "avx512-bf16": (("bf16_512", 32), ("vnni_512", 64)),
    "avx512-vnni": (("shorts_vnni_512", 32), ("vnni_512", 64)),
    "avx512": (("floats_512", 16), ("bytes_512", 64)),
    "avx-vnni": (("shorts_vnni_256", 16), ("vnni_256", 32)),
    "avx2": (("shorts_256", 16), ("bytes_256", 32)),
}
"""For bf16 and for quantised weights: the loop in peak.cpp, and the products in each of its instructions."""


def compiled_loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("peak.cpp"), Path(folder, "peak.so")
        subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def peak(isa: str, quantised: bool, threads: int, loops: ctypes.CDLL) -> float:
    """Products per second, of all threads at once."""
    name, products = PEAKS[isa][quantised]

    def alone(_: int) -> float:
        return products * PEAK_SUMS * PEAK_TURNS / seconds_of(lambda: loops[name](ctypes.c_long(PEAK_TURNS)))

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(alone, range(threads)))


def seconds_of(call: Callable[[], object]) -> float:
    return timeit.timeit(call, number=1)


def passes_of(target: Target) -> Callable[[int], object]:
    """Runs a pass of some rows, always after the same context."""
    pages = range(pages_for(CONTEXT_TOKENS + max(ROWS)))
    cache = target.new_cache(len(pages), 1)

    def run(rows: int, num_cached: int = CONTEXT_TOKENS) -> object:
        span = Span(0, list(range(rows)), chain_parents(rows), num_cached, pages, num_tentative=rows - 1)
        logits = target.head(target.forward(Batch.of([span]), cache).hidden)
        cache.commit([span], [range(rows)])
        return logits

    run(CONTEXT_TOKENS, 0)
    return run


def products_per_row(target: Target) -> float:
    spec = target.spec
    shapes = spec.tensor_shapes(own_head=True)
    multiplied = shapes.keys() - {spec.embedding_name, *spec.outline.tables}
    return sum(math.prod(shapes[name]) * spec.outline.read_shares.get(name, 1) for name in multiplied)


def measure(model: str, isa: str, arguments: argparse.Namespace, loops: ctypes.CDLL | None) -> list[str]:
    name, _, weights = model.partition(":")
    os.environ["FOREDRAFT_ISA"] = isa
    gc.collect()  # of the model before
    config = EngineConfig(model=name, weights=weights or "auto", drafter="none", threads=arguments.threads)
    target = load(config).target
    quantised = any(format.is_quantised for format in target.formats.values())
    run = passes_of(target)
    passes = {rows: partial(run, rows) for rows in (1, *ROWS)}
    read_bytes, reads = readers(target.ops)
    for call in passes.values():
        call()  # which records it
    turns = []
    for _ in range(arguments.turns):
        bandwidth = read_bytes / min(map(seconds_of, reads))
        seconds = {rows: seconds_of(call) for rows, call in passes.items()}
        limit = peak(isa, quantised, arguments.threads, loops) if loops and isa in PEAKS else math.nan
        turn = [seconds[1], step_bytes(target, CONTEXT_TOKENS) / seconds[1] / bandwidth]
        for rows in ROWS:
            turn += [seconds[rows] / seconds[1], rows * products_per_row(target) / seconds[rows] / limit]
        turns.append(turn)
    one_row, share, *others = map(statistics.median, zip(*turns, strict=True))
    cells = [f"{ratio:.2f} ({busy:.0%})" for ratio, busy in zip(others[::2], others[1::2], strict=True)]
    return [Path(model).name, isa, f"{one_row * 1e3:.1f} ms ({share:.0%})", *cells]


def main() -> None:
    supported = supported_instruction_sets()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL[:WEIGHTS]")
    parser.add_argument("--isa", action="append", choices=supported, help="by default the preferred one, and AVX2's")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    sets = arguments.isa or [isa for isa in supported if isa in (supported[0], "avx-vnni", "avx2")]
    loops = compiled_loops() if PEAKS.keys() & sets else None
    print(f"{processor_name()}, {arguments.threads} threads")
    print("1 row: its time (share of the bandwidth). More: times 1 row (share of the arithmetic peak).\n")
    heads = ["Model", "Set", "1 row", *(f"{rows} rows" for rows in ROWS)]
    print("|", " | ".join(heads), "|\n|" + " --- |" * len(heads))
    for model in arguments.models:
        for isa in sets:
            print("|", " | ".join(measure(model, isa, arguments, loops)), "|", flush=True)


if __name__ == "__main__":
    main()
