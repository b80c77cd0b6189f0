"""The CUDA backend's steps at batches of 1 to 32: plain ones against the memory's bandwidth, and drafted ones.

    python -m benchmarks.gpu [--model Qwen/Qwen3-8B --drafter z-lab/Qwen3-8B-DFlash-b16] [--weights int8]

Without --model, the target and a block-16 DFlash drafter have Qwen3-8B's shape and random weights, which take 19 GB of
temporary disk. A step's time is that of `Engine.step`, with all of the host's work.
`foredraft bench` measures speedups.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks import random_models
from foredraft import SamplingParams
from foredraft.bench.bandwidth import readers, step_bytes
from foredraft.core.config import EngineConfig
from foredraft.core.processor import processor_name
from foredraft.engine.core import Engine
from foredraft.engine.loading import Loaded, load
from foredraft.engine.reply import Reply

QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_8B |= {"max_position_embeddings": 40960, "rope_theta": 1e6}
DRAFTER = {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 5, "num_target_layers": 36, "block_size": 16}
DRAFTER |= {"is_neox_style": True, "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]}}

BATCHES = (1, 4, 8, 16, 32)
BLOCK_ROWS = 16
STEPS_PER_TURN = 4
CACHE_BYTES = 16 << 30
ENDLESS = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)


def save_random_pair(folder: Path) -> tuple[Path, Path]:
    model, drafter = folder / "target", folder / "drafter"
    random_models.save_drafter(drafter, QWEN3_8B | DRAFTER, random_models.save_target(model, QWEN3_8B))
    return model, drafter


def load_pair(model: str | Path, drafter: str | Path, weights: str) -> Loaded:
    config = EngineConfig(
        model=model,
        drafter=str(drafter),
        weights=weights,
        backend="cuda",
        draft_tokens=BLOCK_ROWS - 1,
        max_num_seqs=max(BATCHES),
        kv_cache_memory_bytes=CACHE_BYTES,
    )
    return load(config).uncached()


def plain_and_drafted(loaded: Loaded) -> tuple[Engine, Engine]:
    drafted = loaded.engine()
    return Engine(drafted.target, drafted.tokenizer, (), drafted.limits), drafted


def start(engine: Engine, batch: int, context: int) -> list[Reply]:
    """Requests whose prompts have been read, and whose steps have been recorded."""
    tokens = range(engine.target.spec.vocab_size)
    replies = [engine.submit(random.Random(seed).choices(tokens, k=context), ENDLESS) for seed in range(batch)]
    while min(reply.steps for reply in replies) < STEPS_PER_TURN:
        engine.step()
    return replies


def median_seconds(arms: Mapping[str, Callable[[], object]], num_turns: int) -> dict[str, float]:
    times: dict[str, list[float]] = {arm: [] for arm in arms}
    for _ in range(num_turns):
        for arm, call in arms.items():
            started = time.perf_counter()
            for _ in range(STEPS_PER_TURN):
                call()
            times[arm].append((time.perf_counter() - started) / STEPS_PER_TURN)
    return {arm: statistics.median(each) for arm, each in times.items()}


def measure(plain: Engine, drafted: Engine, batch: int, context: int, num_turns: int) -> str:
    """A row of the table."""
    target = plain.target
    running = {engine: start(engine, batch, context) for engine in (plain, drafted)}
    read_bytes, reads = readers(target.ops)
    ways = {f"read {number}": way for number, way in enumerate(reads)}
    seconds = median_seconds(ways | {"plain": plain.step, "drafted": drafted.step}, num_turns)
    cached = sum(reply.request.num_cached for reply in running[plain]) - batch * num_turns * STEPS_PER_TURN / 2
    for engine, replies in running.items():
        for reply in replies:
            engine.release(reply)
    bandwidth = read_bytes / min(seconds[way] for way in ways)
    share = step_bytes(target, cached) / seconds["plain"] / bandwidth
    cells = [batch, f"{bandwidth / 1e9:,.0f}", f"{seconds['plain'] * 1e3:.2f}", f"{share:.0%}"]
    cells += [f"{seconds['drafted'] * 1e3:.2f}", f"{seconds['drafted'] / seconds['plain']:.2f}"]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--context", type=int, default=256, help="tokens in each prompt")
    parser.add_argument("--turns", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        pair = (arguments.model, arguments.drafter) if arguments.model else save_random_pair(Path(folder))
        plain, drafted = plain_and_drafted(load_pair(*pair, arguments.weights))
    print(f"{plain.target.ops.description}, {processor_name()}")
    print("| Batch | Bandwidth, GB/s | Plain step, ms | Share of the bandwidth | Drafted step, ms | In plain steps |")
    print("|---|---|---|---|---|---|")
    for batch in BATCHES:
        print(measure(plain, drafted, batch, arguments.context, arguments.turns), flush=True)


if __name__ == "__main__":
    main()
