"""What one layer's attention takes on the native kernels, deep in a context of random keys and values.

    python benchmarks/attention.py [--heads 16 4 128] [--contexts 8000 16000 32000] [--rows 1 8 16 512]

Up to 64 rows are a tree, and more are a chunk of a prompt. Bandwidth counts each key and value once. Its peak is the
fastest way to read memory, and that of arithmetic is our product with a bf16 matrix in the processor's cache.
"""

import argparse
import itertools
import time
import timeit

import torch

from foredraft.bench.bandwidth import measure_bandwidth
from foredraft.cache.kv import KVCache
from foredraft.cache.shapes import CacheShape, Pages
from foredraft.cache.window import USUAL_STEP_ROWS
from foredraft.core.batch import Batch, Span, chain_parents, pages_for
from foredraft.core.processor import processor_name
from foredraft.ops.cpu import CpuOps
from foredraft.ops.weight import Weight

DTYPES = {"bf16": torch.bfloat16, "int8": torch.int8}
CACHE_BYTES = 1 << 28  # of all layers, so that none is still in the processor's caches when its turn comes again
LEAST_SECONDS = 0.15


def peak_flops(ops: CpuOps) -> float:
    rows, depth, width = 192, 512, 1024
    product, inputs = ops.pack([Weight.of(torch.randn(width, depth).bfloat16())]), torch.randn(rows, depth)
    return 2 * rows * depth * width / min(timeit.repeat(lambda: product(inputs), number=1, repeat=50))


def random_cache(ops: CpuOps, pages: Pages, dtype: torch.dtype, length: int) -> KVCache:
    num_pages = pages_for(length)
    num_layers = max(2, CACHE_BYTES // (num_pages * CacheShape((pages,), dtype).page_bytes))
    cache = KVCache(ops, CacheShape((pages,) * num_layers, dtype), num_pages)
    entries = torch.randn(length, 2 * pages.kv_heads * pages.head_size)
    cache.layers[0].store(entries, None, None, ops.plan_slots(range(length)))
    for layers in (cache.banks[0].keys, cache.banks[0].values):
        layers[1:] = layers[0]
    return cache


def seconds_of(ops: CpuOps, cache: KVCache, queries: torch.Tensor, context: int) -> float:
    rows = len(queries)
    parents = chain_parents(rows) if rows > USUAL_STEP_ROWS else [(row - 1) // 2 for row in range(rows)]
    span = Span(0, [0] * rows, parents, context, range(pages_for(context + rows)))
    views = ops.plan_views(Batch.of([span]).visibility())
    layers = itertools.cycle(cache.layers.values())
    times: list[float] = []
    while len(times) < 3 or sum(times) < LEAST_SECONDS:
        start = time.perf_counter()
        next(layers).attend(queries, views, queries_only=True)
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--heads", type=int, nargs=3, default=[16, 4, 128], metavar=("QUERY", "KV", "SIZE"))
    parser.add_argument("--contexts", type=int, nargs="+", default=[8000, 16000, 32000])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 16, 512])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    heads, kv_heads, size = arguments.heads
    torch.set_num_threads(arguments.threads)
    ops = CpuOps(arguments.threads)
    bandwidth, peak = measure_bandwidth(ops), peak_flops(ops)
    print(f"{processor_name()}, {ops.description}, {arguments.threads} threads")
    print(f"Peaks: {bandwidth / 1e9:.1f} GB/s, {peak / 1e9:.0f} GFLOP/s\n")
    print("| Cache | Context | Rows | ms | GB/s | Of the peak | GFLOP/s | Of the peak |\n" + "| --- " * 8 + "|")
    for name, context in itertools.product(arguments.dtypes, arguments.contexts):
        cache = random_cache(ops, Pages(kv_heads, size), DTYPES[name], context + max(arguments.rows))
        for rows in arguments.rows:
            seconds = ops.in_team(lambda: seconds_of(ops, cache, torch.randn(rows, heads * size), context))  # noqa: B023
            read = cache.shape.context_bytes(context + rows) / len(cache.layers) / seconds
            flops = 4 * rows * heads * size * (context + rows / 2) / seconds
            print(
                f"| {name} | {context:,} | {rows} | {seconds * 1e3:.2f} | {read / 1e9:.1f} | {read / bandwidth:.0%} "
                f"| {flops / 1e9:.0f} | {flops / peak:.0%} |"
            )


if __name__ == "__main__":
    main()
