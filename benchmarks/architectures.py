"""Plain decoding against the memory's bandwidth, and the cost of 8 verified rows.

    python -m benchmarks.architectures [--model hybrid, moe, or a real model] [--weights int8]

The hybrid and the MoE have random weights. The MoE takes 7 GB of memory, and as much temporary disk.
"""

import argparse
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import random_models
from foredraft import SamplingParams
from foredraft.bench.bandwidth import readers, step_bytes
from foredraft.core.batch import Batch, Span, chain_parents, pages_for
from foredraft.core.config import EngineConfig
from foredraft.core.processor import processor_name
from foredraft.engine.loading import load
from foredraft.target.decoder import Target

CONTEXT_TOKENS = 128
VERIFIED_ROWS = 8
STEPS_PER_TURN = 4

SHARED = {"head_dim": 256, "num_key_value_heads": 2, "linear_num_key_heads": 16, "max_position_embeddings": 4096}
MODELS = {
    "hybrid": SHARED
    | {"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024, "num_hidden_layers": 24}
    | {"num_attention_heads": 8, "linear_num_value_heads": 16, "intermediate_size": 3584, "tie_word_embeddings": True},
    # A tenth of Qwen3.5-35B-A3B: 4 of its 40 layers, whole, and a tenth of its vocabulary.
    "moe": SHARED
    | {"model_type": "qwen3_5_moe_text", "vocab_size": 24832, "hidden_size": 2048, "num_hidden_layers": 4}
    | {"num_attention_heads": 16, "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
}


def verifier(target: Target, num_rows: int) -> Callable[[], None]:
    """A pass and its commit, all rows accepted. Random tokens choose their experts apart, which is the worst case."""
    pages = range(pages_for(CONTEXT_TOKENS + num_rows))
    cache = target.new_cache(len(pages), 1)

    def run(count: int, num_cached: int) -> None:
        tokens = random.choices(range(target.spec.vocab_size), k=count)
        span = Span(0, tokens, chain_parents(count), num_cached, pages, num_tentative=count - 1)
        target.head(target.forward(Batch.of([span]), cache).hidden)[0, 0].item()  # which waits for a GPU
        cache.commit([span], [range(count)])

    run(CONTEXT_TOKENS, 0)
    return lambda: run(num_rows, CONTEXT_TOKENS)


def measure(name: str, weights: str, num_turns: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if name in MODELS:
            random_models.save_target(Path(folder), MODELS[name])
        model = Path(folder) if name in MODELS else name
        config = EngineConfig(model=model, weights=weights, drafter="none", max_num_seqs=1, prefix_cache_bytes=0)
        engine = load(config).engine()
    target = engine.target
    engine.submit(range(CONTEXT_TOKENS), SamplingParams(temperature=0, max_tokens=None, ignore_eos=True))
    engine.step()
    read_bytes, reads = readers(target.ops)
    ways = {f"read {number}": way for number, way in enumerate(reads)}
    arms = ways | {"plain": engine.step, "1 row": verifier(target, 1), "rows": verifier(target, VERIFIED_ROWS)}
    times: dict[str, list[float]] = {arm: [] for arm in arms}
    for _ in range(num_turns):
        for arm, call in arms.items():
            started = time.perf_counter()
            for _ in range(STEPS_PER_TURN):
                call()
            times[arm].append((time.perf_counter() - started) / STEPS_PER_TURN)
    seconds = {arm: statistics.median(each) for arm, each in times.items()}
    limit, read = read_bytes / min(seconds[way] for way in ways), step_bytes(target, CONTEXT_TOKENS)
    size = sum(map(math.prod, target.spec.tensor_shapes(own_head=not target.spec.tied).values()))
    print(f"\n{name}: {size / 1e9:.2f}B parameters, {read / 1e9:.2f} GB read for a token, {target.ops.description}")
    print(f"bandwidth: {limit / 1e9:.1f} GB/s")
    print(f"plain decoding: {1 / seconds['plain']:.1f} tokens/s, {read / seconds['plain'] / limit:.0%} of the limit")
    print(f"{VERIFIED_ROWS} rows: {seconds['rows'] * 1e3:.1f} ms, {seconds['rows'] / seconds['1 row']:.2f} times 1 row")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--turns", type=int, default=20)
    arguments = parser.parse_args()
    print(f"{processor_name()}, {torch.get_num_threads()} threads")
    for model in arguments.model or MODELS:
        measure(model, arguments.weights, arguments.turns)
