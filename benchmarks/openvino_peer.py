"""Foredraft against OpenVINO GenAI, in turns. docs/performance.md has the figures.

    python -m benchmarks.openvino_peer PEER/bin/python FOLDER --weights int8 [--model MODEL]

PEER is an environment of its own with openvino-genai and optimum-intel, and FOLDER is what this made there:

    optimum-cli export openvino --model MODEL --task text-generation-with-past --weight-format int8 FOLDER

For int4, add `--group-size 64` where 128 does not divide the model's width. For our bf16, give it fp16.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.llama_cpp import built_in_text
from foredraft import SamplingParams
from foredraft.bench import BUILT_IN
from foredraft.bench.prompt_sets import prompt_sets
from foredraft.core.config import DEFAULT_MODEL, EngineConfig
from foredraft.core.processor import processor_name
from foredraft.core.repetition import loop_start
from foredraft.engine.core import Engine
from foredraft.engine.loading import load
from foredraft.engine.prompts import encode_prompts

SETTLING_SECONDS = 0.1  # for the threads of the side before to stop spinning
OURS = ("plain", "drafted")
# A pipeline's properties, and a request's options.
MODES = {
    "default": ({}, {}),
    "sdpa": ({"ATTENTION_BACKEND": "SDPA"}, {}),
    "f32": ({"INFERENCE_PRECISION_HINT": "f32"}, {}),
    "f32-sdpa": ({"INFERENCE_PRECISION_HINT": "f32", "ATTENTION_BACKEND": "SDPA"}, {}),
    "lookup": ({"prompt_lookup": True}, {"num_assistant_tokens": 3, "max_ngram_size": 3}),
    "f32-lookup": (
        {"prompt_lookup": True, "INFERENCE_PRECISION_HINT": "f32"},
        {"num_assistant_tokens": 3, "max_ngram_size": 3},
    ),
}


class Timed(NamedTuple):
    tokens: list[int]
    first_token_seconds: float
    decode_seconds: float


Side = Callable[[list[int], int], Timed]


def our_reply(engine: Engine, speculate: bool, prompt: list[int], max_tokens: int) -> Timed:
    time.sleep(SETTLING_SECONDS)
    reply = engine.submit(prompt, SamplingParams(temperature=0, max_tokens=max_tokens, speculate=speculate))
    while engine.num_requests:
        engine.step()
    completion = reply.completion(0)
    return Timed(completion.token_ids, completion.first_token_seconds, completion.decode_seconds)


@contextmanager
def peer_sides(arguments: argparse.Namespace) -> Iterator[dict[str, Side]]:
    command = [arguments.python, Path(__file__).with_name("openvino_worker.py"), arguments.folder, arguments.threads]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def answer() -> object:
            return json.loads(worker.stdout.readline() or sys.exit("OpenVINO GenAI failed"))

        def reply(mode: str, prompt: list[int], max_tokens: int) -> Timed:
            time.sleep(SETTLING_SECONDS)
            properties, options = MODES[mode]
            request = {"properties": properties, "prompt": prompt, "options": options | {"max_new_tokens": max_tokens}}
            print(json.dumps(request), file=worker.stdin, flush=True)
            return Timed(*answer())

        print(f"OpenVINO GenAI {answer()}")
        yield {mode: partial(reply, mode) for mode in arguments.modes}


def report(measure: str, rates: dict[str, list[float]]) -> None:
    """The ratios are to the peer's best mode in this measure, prompt by prompt."""
    best = max((side for side in rates if side not in OURS), key=lambda side: median(rates[side]))
    print(f"{measure}, tokens/s: " + ", ".join(f"{side} {median(each):.1f}" for side, each in rates.items()))
    for side in OURS:
        ratios = sorted(ours / theirs for ours, theirs in zip(rates[side], rates[best], strict=True))
        print(f"  {side} against {best}: {median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})", flush=True)


def prefill(engine: Engine, sides: dict[str, Side], arguments: argparse.Namespace) -> None:
    """Each round's prompt starts elsewhere, since the peer has a prefix cache. The first round warms up."""
    text = engine.tokenizer.encode(built_in_text())
    rates = defaultdict(list)
    for start in range(arguments.rounds + 1):
        prompt = text[start : start + arguments.prefill_tokens]
        for name, side in sides.items():
            rates[name].append(len(prompt) / side(prompt, 1).first_token_seconds)
    report(f"prefill of {len(prompt)}", {name: each[1:] for name, each in rates.items()})


def decode(engine: Engine, sides: dict[str, Side], arguments: argparse.Namespace) -> None:
    for side in sides.values():
        side(engine.tokenizer.encode("Once upon a time"), 16)
    for set_name, prompts in prompt_sets(arguments.prompts, arguments.limit):
        rates = defaultdict(list)
        for prompt in encode_prompts(engine, prompts):
            replies = {name: side(list(prompt.tokens), arguments.max_tokens) for name, side in sides.items()}
            if replies["plain"].tokens != replies["drafted"].tokens:
                sys.exit("drafting changed a reply")
            for name, reply in replies.items() if arguments.show else ():
                print(f"{name}: {engine.tokenizer.decode(reply.tokens)!r}")
            if all(len(reply.tokens) > 1 and loop_start(reply.tokens) is None for reply in replies.values()):
                for name, reply in replies.items():
                    rates[name].append((len(reply.tokens) - 1) / reply.decode_seconds)
        if rates:
            report(f"{set_name}, {len(rates['plain'])} of {len(prompts)} prompts with no loop", rates)
        else:
            print(f"{set_name}: a reply to every prompt loops or is empty")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="of the peer's environment")
    parser.add_argument("folder", type=Path, help="the peer's model")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="what Foredraft runs")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES), help="the peer's")
    parser.add_argument("--prompts", nargs="+", default=BUILT_IN)
    parser.add_argument("--limit", type=int, default=4, help="prompts of each set")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--prefill-tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5, help="of prefill")
    parser.add_argument("--show", action="store_true", help="print the replies")
    arguments = parser.parse_args()

    loaded = load(EngineConfig(arguments.model, weights=arguments.weights, threads=arguments.threads))
    engine = loaded.uncached().engine()
    print(f"{processor_name()}, {arguments.threads} threads, {arguments.weights}, drafter {loaded.drafter_name}")
    with peer_sides(arguments) as theirs:
        sides = {name: partial(our_reply, engine, name == "drafted") for name in OURS} | theirs
        prefill(engine, sides, arguments)
        decode(engine, sides, arguments)


if __name__ == "__main__":
    main()
