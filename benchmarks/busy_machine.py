"""How much of its speed Foredraft keeps beside other busy processes, and how much they keep. The bar is 40% beside one.

python -m benchmarks.busy_machine [--beside loop foredraft] [--work plain prefill]
"""

import argparse
import multiprocessing
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any

import psutil

from foredraft.core.config import DEFAULT_MODEL, EngineConfig
from foredraft.core.request import SamplingParams

BAR = 0.4
PREFILL_TOKENS = 512
SECONDS_ALONE = 0.4  # in which a neighbour's own speed is taken
QUESTION = "A train covers 180 km in 2 hours, and then 120 km in 3 hours. Work out its average speed, step by step."


def workloads(config: EngineConfig, num_tokens: int) -> dict[str, Callable[[], int]]:
    """Each does the same work at every call, and returns its number of tokens."""
    from foredraft.engine.loading import load  # a loop's process has no use for PyTorch

    engine = load(config).uncached().engine()
    question = engine.tokenizer.encode(f"Question: {QUESTION}\nAnswer:")

    def reply(prompt: list[int], max_tokens: int, speculate: bool) -> int:
        engine.submit(
            prompt, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, speculate=speculate)
        )
        while engine.num_requests:
            engine.step()
        return max_tokens

    return {
        "settle": lambda: reply([0], num_tokens // 2, False),
        "plain": lambda: reply(question, num_tokens, False),
        "drafted": lambda: reply(question, 2 * num_tokens, True),
        "prefill": lambda: reply((question * PREFILL_TOKENS)[:PREFILL_TOKENS], 1, False) * PREFILL_TOKENS,
    }


def loop(progress: Any, _: EngineConfig) -> None:
    while multiprocessing.parent_process().is_alive():
        sum(range(100_000))
        progress.value += 1


def foredraft(progress: Any, config: EngineConfig) -> None:
    from foredraft.engine.loading import load

    engine = load(config).uncached().engine()
    while multiprocessing.parent_process().is_alive():
        if not engine.num_requests:
            engine.submit([0], SamplingParams(temperature=0, max_tokens=256, ignore_eos=True, speculate=False))
        engine.step()
        progress.value += 1


COMPANIES = {"loop": [loop], "loops": [loop, loop], "foredraft": [foredraft]}


@dataclass
class Neighbour:
    process: psutil.Process
    progress: Any


@contextmanager
def suspended_neighbour(work: Callable[[Any, EngineConfig], None], config: EngineConfig) -> Iterator[Neighbour]:
    context = multiprocessing.get_context("spawn")
    progress = context.RawValue("q", 0)
    process = context.Process(target=work, args=(progress, config))
    process.start()
    try:
        while progress.value < 3:
            if not process.is_alive():
                sys.exit(f"the neighbour {work.__name__} did not start")
            time.sleep(0.05)
        neighbour = Neighbour(psutil.Process(process.pid), progress)
        neighbour.process.suspend()
        yield neighbour
    finally:
        process.kill()


def rates(
    work: Callable[[], int | None], neighbours: Sequence[Neighbour], settle: Callable[[], object] = lambda: None
) -> tuple[float, float]:
    """Ours, and the sum of theirs. In `settle` the engine forgets its last neighbours, who would flatter the ratio."""
    for neighbour in neighbours:
        neighbour.process.resume()
    settle()
    before = sum(neighbour.progress.value for neighbour in neighbours)
    started = time.perf_counter()
    ours = work() or 0
    seconds = time.perf_counter() - started
    theirs = sum(neighbour.progress.value for neighbour in neighbours) - before
    for neighbour in neighbours:
        neighbour.process.suspend()
    return ours / seconds, theirs / seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--beside", nargs="+", choices=COMPANIES, default=list(COMPANIES), help="`loops` are two")
    parser.add_argument("--work", nargs="+", choices=(kinds := ["plain", "drafted", "prefill"]), default=kinds)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=48, help="of a plain reply; a drafted one has twice as many")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    from foredraft.core.processor import processor_name

    config = EngineConfig(arguments.model, weights=arguments.weights, threads=arguments.threads)
    works = workloads(config, arguments.tokens)
    works["drafted"]()  # records the passes
    samples = defaultdict(list)
    with ExitStack() as stack:
        companies = {
            name: [stack.enter_context(suspended_neighbour(work, config)) for work in COMPANIES[name]]
            for name in arguments.beside
        }
        for _ in range(arguments.rounds):
            usual = {name: rates(lambda: time.sleep(SECONDS_ALONE), each)[1] for name, each in companies.items()}
            for kind in arguments.work:
                alone, _ = rates(works[kind], [], works["settle"])
                for name, neighbours in companies.items():
                    ours, theirs = rates(works[kind], neighbours, works["settle"])
                    samples[name, kind].append((alone, ours / alone, theirs / usual[name]))

    print(f"{processor_name()}, {psutil.cpu_count()} cores")
    print(f"{'beside':<11}{'work':<9}{'alone, tokens/s':>16}{'we keep':>9}{'least':>7}{'they keep':>11}")
    for (name, kind), rounds in samples.items():
        alone, ours, theirs = zip(*rounds, strict=True)
        print(f"{name:<11}{kind:<9}{median(alone):>16.1f}{median(ours):>9.0%}{min(ours):>7.0%}{median(theirs):>11.0%}")
    beside_one = [rounds for (name, _), rounds in samples.items() if len(COMPANIES[name]) == 1]
    return any(median(ours for _, ours, _ in rounds) < BAR for rounds in beside_one)


if __name__ == "__main__":
    sys.exit(main())
