"""Drafted against plain decoding where drafting pays least, with the default flags.

    python -m benchmarks.never_slower [--weights int8] [--case "8 requests"]

Each case is a first run, with nothing remembered, and then a later one, on other prompts. Both count from the first
step of a new engine. The two sides take turns step by step. The MoE has random weights, and takes 3 GB of disk.
"""

import argparse
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks import random_models
from benchmarks.llama_cpp import built_in_text
from foredraft import SamplingParams
from foredraft.cache.shapes import NO_CACHE
from foredraft.core.batch import Batch, Draft, chain_parents
from foredraft.core.config import EngineConfig
from foredraft.core.processor import processor_name
from foredraft.drafters.protocol import DraftQuery
from foredraft.drafters.selection import BUNDLED_FOLDER
from foredraft.engine.core import Engine
from foredraft.engine.loading import Loaded, load_target
from foredraft.engine.prompts import encode_prompts
from foredraft.prompts import Prompt

GREEDY = SamplingParams(temperature=0, max_tokens=128)
WARM_UP_TOKENS = 70

FORMS = ("a short story about", "a letter to a friend about", "an essay on", "a travel blog post about")
SUBJECTS = (
    *("a night ferry", "an abandoned orchard", "learning to swim", "a village fair", "the first snow", "a lost key"),
    *("a mountain railway", "an old radio", "moving house", "a desert well", "a crowded market", "keeping bees"),
    *("a power cut", "a family recipe", "a flooded street", "the last day of school"),
)
PROSE = [f"Write {FORMS[(turn + n) % 4]} {subject}." for turn in range(4) for n, subject in enumerate(SUBJECTS)]

# The shape of Granite 3.1 1B-A400M, in an architecture that Foredraft has.
MOE = (
    {"model_type": "qwen3_moe", "vocab_size": 49152, "hidden_size": 1024, "num_hidden_layers": 24, "head_dim": 64}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 4096}
    | {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "tie_word_embeddings": True}
)


@dataclass(frozen=True)
class Case:
    prompts: Sequence[str]  # the first half for the first run
    params: SamplingParams = GREEDY
    concurrency: int = 1
    is_raw: bool = False


class Guesser:
    """Stands in for a drafter of the MoE. It looks at the plain side's replies, and is right as often as it claims."""

    taps = ()
    cache_shape = NO_CACHE
    max_depth = 7

    def __init__(self) -> None:
        self.texts: list[list[int]] = []  # by request
        self._random = random.Random(0)

    def observe(self, rows: Batch, features: torch.Tensor | None, cache: object) -> None:
        """A query brings all the tokens."""

    def propose(self, queries: Sequence[DraftQuery], cache: object, sampler: object) -> list[Draft]:
        drafts = []
        for query in queries:
            truth = self.texts[query.request_id][len(query.tokens) :][: query.max_tokens]
            claims = [self._random.uniform(0.1, 0.95) for _ in truth]
            tokens = [token ^ (self._random.random() > claim) for token, claim in zip(truth, claims, strict=True)]
            drafts.append(Draft(tokens, chain_parents(len(tokens)), chances=claims))
        return drafts

    def release(self, request_id: int) -> None:
        """It keeps nothing of a request."""


class Side:
    def __init__(self, engine: Engine, prompts: Sequence[Sequence[int]], case: Case) -> None:
        self.engine = engine
        self.seconds = 0.0
        engine.scheduler.max_num_seqs = case.concurrency
        self.replies = [engine.submit(each, replace(case.params, seed=seed)) for seed, each in enumerate(prompts)]

    @property
    def progress(self) -> int:
        return sum(len(r.request.tokens) if r.finish_reason else r.request.num_cached for r in self.replies)

    def step(self) -> None:
        started = time.perf_counter()
        self.engine.step()
        self.seconds += time.perf_counter() - started


def save_random_drafter(folder: Path) -> Path:
    """The bundled one, with the rows of each matrix shuffled: as sure of itself, and never right."""
    shutil.copytree(BUNDLED_FOLDER, folder, dirs_exist_ok=True)
    with safe_open(path := folder / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    tensors = {name: t[torch.randperm(len(t))] if t.ndim == 2 else t.clone() for name, t in load_file(path).items()}
    save_file(tensors, path, metadata)
    return folder


def race(loaded: Loaded, case: Case, texts: Sequence[str]) -> str:
    """The side that is behind goes next, and the plain one keeps far enough ahead for a guesser."""
    engine = loaded.engine(cache_share=0.5)
    encoded = encode_prompts(engine, [Prompt.of_text(*each) for each in enumerate(texts)], raw=case.is_raw)
    prompts = [prompt.tokens for prompt in encoded]
    plain = Side(Engine(engine.target, engine.tokenizer, (), engine.limits), prompts, case)
    drafted = Side(engine, prompts, case)
    lead = 0
    if isinstance(guesser := loaded.drafters[0], Guesser):
        guesser.texts, lead = [reply.request.tokens for reply in plain.replies], 1 + guesser.max_depth
    while running := [side for side in (plain, drafted) if not side.engine.scheduler.idle]:
        min(running, key=lambda side: side.progress + lead * (side is drafted)).step()
    if any(one.token_ids != other.token_ids for one, other in zip(plain.replies, drafted.replies, strict=True)):
        raise SystemExit("the tokens differ")
    accept_length = sum(len(r.token_ids) - 1 for r in drafted.replies) / sum(r.steps for r in drafted.replies)
    return f"{plain.seconds / drafted.seconds:.3f}x (accept length {accept_length:.2f})"


def measure(name: str, case: Case, start: Callable[[], Loaded]) -> None:
    """`start` gives new drafters, which have learned nothing."""
    half = len(case.prompts) // 2
    runs = start(), start()
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, FOREDRAFT_CACHE=cache):
        first, later = race(runs[0], case, case.prompts[:half]), race(runs[1], case, case.prompts[half:])
    print(f"{name}: first run {first}, later run {later}", flush=True)


def starter(config: EngineConfig) -> Callable[[], Loaded]:
    """One plain reply touches the weights, which whichever side went first would otherwise pay for."""
    loaded, selection = load_target(config)
    engine = loaded.uncached().engine(cache_share=0.1)
    engine.submit(range(WARM_UP_TOKENS), replace(GREEDY, max_tokens=4))
    while not engine.scheduler.idle:
        engine.step()
    return lambda: loaded.with_drafters(selection)


def with_guesser(start: Callable[[], Loaded]) -> Loaded:
    return replace(start(), drafters=[Guesser()])


def main() -> None:
    text = built_in_text()
    long = [f"{part}\n\nNow write a story about a lighthouse." for part in (text[:13_000], text[-13_000:])]
    numbers = [" ".join(map(str, range(first, first + 40))) for first in range(0, 400, 100)]
    sampled = Case(numbers, replace(GREEDY, temperature=1, max_tokens=192, ignore_eos=True), is_raw=True)
    cases = {
        "temperature 2": Case(PROSE[:8], replace(GREEDY, temperature=2)),
        "8 requests": Case(PROSE[:16], replace(GREEDY, max_tokens=256), concurrency=8),
        "32 requests": Case(PROSE, concurrency=32),
        "a long context": Case(long, replace(GREEDY, max_tokens=256, ignore_eos=True)),
        "a random drafter": Case(PROSE[:8]),
        "a MoE": sampled,
        "a MoE with a fair drafter": sampled,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--case", action="append", choices=cases)
    arguments = parser.parse_args()
    config = EngineConfig(weights=arguments.weights, threads=arguments.threads)
    wanted = {name: case for name, case in cases.items() if name in (arguments.case or cases)}
    of_moe = [name for name in wanted if "MoE" in name]

    if len(of_moe) < len(wanted):
        start = starter(config)
    print(f"{processor_name()}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        for name, case in wanted.items():
            if name == "a random drafter":
                start = starter(replace(config, drafter=save_random_drafter(Path(folder) / "drafter")))
            elif name in of_moe[:1]:
                random_models.save_target(Path(folder) / "moe", MOE)
                with patch.dict(os.environ, FOREDRAFT_CACHE=folder, FOREDRAFT_CACHE_GB="0"):  # nothing is worth keeping
                    start = starter(replace(config, model=Path(folder) / "moe"))
            if name == "a MoE with a fair drafter":
                measure(name, case, partial(with_guesser, start))
            else:
                measure(name, case, start)


if __name__ == "__main__":
    main()
