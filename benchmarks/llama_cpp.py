"""Foredraft against llama.cpp, interleaved. docs/performance.md has the figures.

    python benchmarks/llama_cpp.py MEASURE path/to/llama.cpp/build/bin model.gguf [flags of bench]

single   `bench --peer` against a llama-server in each of its modes
batch    the same with 4 to 32 requests at once, against its plain mode
plain    decoding with no drafts, against llama-bench, which neither samples nor makes text
prefill  one prompt, against llama-bench
context  one long prompt and undrafted decoding after it, against llama-bench, which takes any other flags (-fa off)
"""

import argparse
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from foredraft import Completion, SamplingParams
from foredraft.bench import BUILT_IN
from foredraft.bench.bandwidth import measure_bandwidth, step_bytes
from foredraft.bench.peer import Endpoint, PeerError
from foredraft.bench.prompt_sets import prompt_sets
from foredraft.cli import run
from foredraft.core.config import EngineConfig, flag
from foredraft.core.processor import processor_name
from foredraft.engine.core import Engine
from foredraft.engine.loading import load

MODES = {
    "plain": "",
    "ngram-simple": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
    "ngram-mod": "--spec-type ngram-mod --spec-ngram-mod-n-match 6 --spec-ngram-mod-n-min 0 --spec-ngram-mod-n-max 15",
}
READ_BEFOREHAND = "--load-mode none"  # as we do. Pages of a mapped file may be missing when the clock runs
CACHE_FLAGS = {"auto": "", "int8": " -ctk q8_0 -ctv q8_0"}


def built_in_text() -> str:
    """Prose, arithmetic and code that never repeat."""
    return "\n\n".join(prompt.raw_text for _, prompts in prompt_sets(BUILT_IN[::-1], None) for prompt in prompts)


@contextmanager
def llama_server(arguments: argparse.Namespace, flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags += f" --port {port} --threads {arguments.threads} --no-cache-prompt --cache-ram 0 {READ_BEFOREHAND}"
    flags += CACHE_FLAGS[arguments.kv_cache_dtype]
    command = [arguments.programs / "llama-server", "--model", arguments.gguf, *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                try:
                    url = Endpoint(f"http://127.0.0.1:{port}/v1").url
                except PeerError:
                    time.sleep(0.5)
                else:
                    yield url
                    return
            sys.exit(f"llama-server did not start with {flags}")
        finally:
            process.terminate()


def engine_flags(arguments: argparse.Namespace) -> list[str]:
    return [f"{flag(name)}={getattr(arguments, name)}" for name in ("model", "weights", "threads", "kv_cache_dtype")]


def bench(*flags: str) -> None:
    if status := run(["bench", *flags]):
        sys.exit(status)


def single(arguments: argparse.Namespace, extra: list[str]) -> None:
    with ExitStack() as stack:
        urls = {
            mode: stack.enter_context(llama_server(arguments, f"-np 1 -c 2048 {MODES[mode]}"))
            for mode in arguments.modes
        }
        print(urls, file=sys.stderr)
        bench(*engine_flags(arguments), "--max-tokens=128", *(f"--peer={url}" for url in urls.values()), *extra)


def batch(arguments: argparse.Namespace, extra: list[str]) -> None:
    with llama_server(arguments, "-np 32 -c 16384") as url:
        for level in (4, 8, 16, 32):
            sizes = ["--prompts=gsm8k", f"--limit={level}", f"--concurrency={level}", "--max-tokens=128"]
            bench(*engine_flags(arguments), *sizes, f"--peer={url}", *extra)


def llama_bench_command(arguments: argparse.Namespace, flags: str) -> list[str]:
    flags += CACHE_FLAGS[arguments.kv_cache_dtype]
    options = f"-t {arguments.threads} {flags} {READ_BEFOREHAND} -o json".split()
    return [str(arguments.programs / "llama-bench"), "-m", arguments.gguf, *options]


def llama_bench(arguments: argparse.Namespace, sizes: str) -> float:
    output = subprocess.check_output(llama_bench_command(arguments, f"{sizes} -r 1"), stderr=subprocess.DEVNULL)
    return float(json.loads(output)[0]["avg_ts"])


def llama_bench_in_depth(arguments: argparse.Namespace, depth: int, flags: str) -> tuple[float, list[float]]:
    """The rates of its prefill and of each round of decoding.

    It does not time the prefill, so that is taken from its notes of progress, and includes one copy of its cache.
    """
    command = llama_bench_command(arguments, f"-p 0 -d {depth} -r {arguments.rounds} --progress {flags}")
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True) as process:
            notes = [(line, time.perf_counter()) for line in process.stderr or ()]
        if process.returncode:
            sys.exit("".join(line for line, _ in notes))
        start, end = (next(at for line, at in notes if f"{run} run 1/" in line) for run in ("depth", "generation"))
        output.seek(0)
        return depth / (end - start), json.load(output)[0]["samples_ts"]


def undrafted_engine(arguments: argparse.Namespace, extra: list[str]) -> Engine:
    if extra:
        sys.exit(f"{arguments.measure} does not take {extra[0]}")
    options = {name: getattr(arguments, name) for name in ("weights", "threads", "kv_cache_dtype")}
    return load(EngineConfig(arguments.model, "none", **options)).uncached().engine()


def completed(engine: Engine, prompt: list[int], max_tokens: int) -> Completion:
    reply = engine.submit(prompt, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True))
    while engine.num_requests:
        engine.step()
    return reply.completion(0)


def compared(rates: list[tuple[float, float]]) -> str:
    own, peer = map(median, zip(*rates, strict=True))
    ratios = sorted(ours / theirs for ours, theirs in rates)
    return (
        f"Foredraft {own:.1f}, llama.cpp {peer:.1f} tokens/s: {median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
    )


def plain(arguments: argparse.Namespace, extra: list[str]) -> None:
    engine = undrafted_engine(arguments, extra)
    count = arguments.tokens or 64
    completed(engine, [0], 2)  # llama-bench warms up too
    rates = []
    shares = []
    for _ in range(arguments.rounds):
        own = count / completed(engine, [0], count + 1).decode_seconds
        shares.append(own * step_bytes(engine.target, count / 2) / measure_bandwidth(engine.target.ops))
        rates.append((own, llama_bench(arguments, f"-p 0 -n {count}")))
    print(f"{compared(rates)}; {median(shares):.0%} of the bandwidth")


def prefill(arguments: argparse.Namespace, extra: list[str]) -> None:
    """Neither side warms up, as that would double a long run."""
    engine = undrafted_engine(arguments, extra)
    count = arguments.tokens or 512
    prompt = random.Random(0).choices(range(engine.target.spec.vocab_size), k=count)
    sizes = f"-p {count} -n 0 --no-warmup"
    rates = [
        (count / completed(engine, prompt, 1).first_token_seconds, llama_bench(arguments, sizes))
        for _ in range(arguments.rounds)
    ]
    print(compared(rates))


def context(arguments: argparse.Namespace, extra: list[str]) -> None:
    """Each side reads the prompt once, which is nearly all of the time, and then decodes for some rounds."""
    engine = undrafted_engine(arguments, [])
    depth, count = arguments.tokens or 16_000, 16
    prompt = random.Random(0).choices(range(engine.target.spec.vocab_size), k=depth)
    own = completed(engine, prompt, arguments.rounds * count + 1)
    del engine
    prefill_rate, decoding_rates = llama_bench_in_depth(arguments, depth, " ".join([f"-n {count}", *extra]))
    print("Prefill:", compared([(depth / own.first_token_seconds, prefill_rate)]))
    print("Decoding:", compared([(arguments.rounds * count / own.decode_seconds, rate) for rate in decoding_rates]))


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (single, batch, plain, prefill, context)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("measure", choices=measures)
    parser.add_argument("programs", type=Path, help="llama.cpp's programs, compiled for this processor")
    parser.add_argument("gguf", help="the file that llama.cpp runs")
    parser.add_argument("--model", help="what Foredraft runs, if not the same file")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES), help="for single")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--kv-cache-dtype", choices=CACHE_FLAGS, default="auto", help="int8 gives llama.cpp q8_0")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, help="for plain (64), prefill (512) and context (16,000)")
    parser.add_argument("--rounds", type=int, default=5, help="for the same")
    known, others = parser.parse_known_args()
    known.model = known.model or known.gguf
    print(f"{processor_name()}, {known.threads} threads, {known.weights}", file=sys.stderr)
    measures[known.measure](known, others)
