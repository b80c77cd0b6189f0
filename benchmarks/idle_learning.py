"""What a drafter gains by learning while idle, and what that costs the requests. docs/fitting.md has the figures.

python -m benchmarks.idle_learning --served FILE [--others FILE ...]
"""

import argparse
import gc
import itertools
import resource
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil

from benchmarks.accept_length import record, replay_trees, tables_among
from foredraft.adapt.idle import IdleWork
from foredraft.core.config import DEFAULT_MODEL, EngineConfig
from foredraft.core.memory import format_bytes
from foredraft.engine.core import Engine
from foredraft.engine.loading import load
from foredraft.engine.prompts import encode_prompts
from foredraft.engine.replay import GREEDY
from foredraft.engine.step import Outcome, TargetPass
from foredraft.prompts import Prompt, read_prompts

_ROWS = 8


def rest(idle: IdleWork) -> None:
    """A request would wait from one look for it to the next."""
    looks = [time.monotonic()]

    def look(seconds: float) -> bool:
        looks.append(time.monotonic())
        return False

    if not idle.is_done:
        resident = psutil.Process().memory_info().rss
        idle.work(look)
        looks.append(time.monotonic())
        longest = max(later - earlier for earlier, later in itertools.pairwise(looks))
        grown = psutil.Process().memory_info().rss - resident
        print(f"worked for {looks[-1] - looks[0]:.0f} s, which left {grown / 1e6:.0f} MB more resident")
        print(f"a request would have waited {longest:.2f} s at most")


def serve(idle: IdleWork, prompts: Sequence[Prompt], max_tokens: int) -> None:
    """One at a time, with a rest after each."""
    engine = idle.engine
    if not (witness := engine.witness):
        raise SystemExit("this drafter does not learn while idle")
    serving = capturing = 0.0

    def timed(target_pass: TargetPass, outcomes: Sequence[Outcome], taps: Sequence[int]) -> None:
        nonlocal capturing
        started = time.perf_counter()
        witness.see(target_pass, outcomes, taps)
        capturing += time.perf_counter() - started

    engine.witness = SimpleNamespace(see=timed, release=witness.release)
    for prompt in encode_prompts(engine, prompts):
        started = time.perf_counter()
        answer(engine, prompt.tokens, max_tokens)
        serving += time.perf_counter() - started
        rest(idle)
    print(f"served for {serving:.0f} s, of which the capture took {capturing / serving:.2%}")


def answer(engine: Engine, prompt: list[int], max_tokens: int) -> None:
    engine.submit(prompt, replace(GREEDY, max_tokens=max_tokens))
    while engine.num_requests:
        engine.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--served", type=Path, required=True, help="the first are served, and the next measured")
    parser.add_argument("--others", type=Path, nargs="*", default=[], help="other kinds, to show what is forgotten")
    parser.add_argument("--count", type=int, default=64, help="of the prompts that are served")
    parser.add_argument("--limit", type=int, default=12, help="prompts of each file that are measured")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    loaded = load(EngineConfig(args.model, weights=args.weights, threads=args.threads, idle_learning=True))
    idle = IdleWork(loaded, 1, print)
    gc.freeze()  # as the commands do with what they import
    rest(idle)  # it fits a drafter, unless the cache has one
    base = idle.engine.drafters[0]
    prompts = read_prompts(args.served, args.count + args.limit)
    serve(idle, prompts[: args.count], args.max_tokens)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"resident at {format_bytes(psutil.Process().memory_info().rss)}, after a peak of {format_bytes(peak)}")

    learned = getattr(idle.engine.drafters[0], "tuned", base)
    tables = tables_among(idle.engine.drafters)
    sets = {args.served: prompts[args.count :]} | {name: read_prompts(name, args.limit) for name in args.others}
    for name, unseen in sets.items():
        transcripts = record(loaded, unseen, [*base.taps, loaded.target.spec.num_layers], args.max_tokens, None)
        kept = [transcript for transcript in transcripts if not transcript.looped]
        print(f"{name}\n  {len(transcripts) - len(kept)} of {len(transcripts)} replies looped, and are left out")
        for label, beside in (("alone", []), ("with the table", tables)):
            before, after = (replay_trees(loaded, kept, [drafter, *beside], _ROWS) for drafter in (base, learned))
            print(f"  {label}: from {before:.2f} to {after:.2f}", flush=True)


if __name__ == "__main__":
    main()
