"""Foredraft against llama.cpp, interleaved. docs/performance.md has the figures.

    python benchmarks/llama_cpp.py MEASURE path/to/llama.cpp/build/bin model.gguf [flags of bench]

single   `bench --peer` against a llama-server in each of its modes
batch    the same with 4 to 32 requests at once, against its plain mode
context  prefill of 512 and 4,096 tokens, and decoding after them
plain    decoding with no drafts, against llama-bench, which neither samples nor makes text
prefill  one prompt, against llama-bench
"""

import argparse
import json
import random
import socket
import subprocess
import sys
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
from foredraft.bench.results import processor_name
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.cli import run
from foredraft.core.config import EngineConfig
from foredraft.engine.core import Engine
from foredraft.engine.loading import load
from foredraft.prompts import Prompt
from foredraft.server.embedded import embedded_server

MODES = {
    "plain": "",
    "ngram-simple": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
    "ngram-mod": "--spec-type ngram-mod --spec-ngram-mod-n-match 6 --spec-ngram-mod-n-min 0 --spec-ngram-mod-n-max 15",
}


def built_in_text() -> str:
    """Prose, arithmetic and code that never repeat."""
    return "\n\n".join(prompt.raw_text for _, prompts in prompt_sets(BUILT_IN[::-1], None) for prompt in prompts)


@contextmanager
def llama_server(arguments: argparse.Namespace, flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags += f" --port {port} --threads {arguments.threads} --no-cache-prompt --cache-ram 0"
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
    return [f"--model={arguments.model}", f"--weights={arguments.weights}", f"--threads={arguments.threads}"]


def bench(*flags: str) -> None:
    if status := run(["bench", *flags]):
        sys.exit(status)


def single(arguments: argparse.Namespace, extra: list[str]) -> None:
    with ExitStack() as stack:
        urls = {mode: stack.enter_context(llama_server(arguments, f"-np 1 -c 2048 {MODES[mode]}")) for mode in MODES}
        print(urls, file=sys.stderr)
        bench(*engine_flags(arguments), "--max-tokens=128", *(f"--peer={url}" for url in urls.values()), *extra)


def batch(arguments: argparse.Namespace, extra: list[str]) -> None:
    with llama_server(arguments, "-np 32 -c 16384") as url:
        for level in (4, 8, 16, 32):
            sizes = ["--prompts=gsm8k", f"--limit={level}", f"--concurrency={level}", "--max-tokens=128"]
            bench(*engine_flags(arguments), *sizes, f"--peer={url}", *extra)


def context(arguments: argparse.Namespace, extra: list[str]) -> None:
    tokenizer = Tokenizer(Checkpoint(arguments.model))
    tokens = tokenizer.encode(built_in_text())
    with (
        llama_server(arguments, "-np 1 -c 4608") as url,
        embedded_server([*engine_flags(arguments), "--prefix-cache-bytes=0", *extra]) as server,
    ):
        sides = {"llama.cpp": Endpoint(url), "Foredraft": Endpoint(server.url, api_key=server.api_key)}
        for length in (64, 512, 512, 4096):
            prompt = Prompt.of_text(0, tokenizer.decode(tokens[:length]))
            for name, side in sides.items():
                timing = side.time(prompt, SamplingParams(temperature=0, max_tokens=48), raw=True)
                rates = length / timing.first_token_seconds, (timing.tokens - 1) / max(timing.decode_seconds, 1e-9)
                print(
                    f"{length} tokens, {name}: prefill {rates[0]:.0f} tokens/s, then {timing.tokens} at {rates[1]:.1f}"
                )


def llama_bench(arguments: argparse.Namespace, sizes: str) -> float:
    """It reads the file beforehand, as we do. Pages of a mapped one may be missing when its clock runs."""
    options = ["-m", arguments.gguf, *f"-t {arguments.threads} {sizes} --load-mode none -r 1 -o json".split()]
    output = subprocess.check_output([arguments.programs / "llama-bench", *options], stderr=subprocess.DEVNULL)
    return float(json.loads(output)[0]["avg_ts"])


def undrafted_engine(arguments: argparse.Namespace, extra: list[str]) -> Engine:
    if extra:
        sys.exit(f"{arguments.measure} does not take {extra[0]}")
    config = EngineConfig(arguments.model, "none", weights=arguments.weights, threads=arguments.threads)
    return load(config).uncached().engine()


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


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (single, batch, context, plain, prefill)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("measure", choices=measures)
    parser.add_argument("programs", type=Path, help="llama.cpp's programs, compiled for this processor")
    parser.add_argument("gguf", help="the file that llama.cpp runs")
    parser.add_argument("--model", help="what Foredraft runs, if not the same file")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, help="for plain (64) and prefill (512)")
    parser.add_argument("--rounds", type=int, default=5, help="for plain and prefill")
    known, others = parser.parse_known_args()
    known.model = known.model or known.gguf
    print(f"{processor_name()}, {known.threads} threads, {known.weights}", file=sys.stderr)
    measures[known.measure](known, others)
