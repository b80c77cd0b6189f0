"""The KL divergence from a model's weights run in fp32: ours beside llama.cpp's, on the same tokens.

What the kernels lose, with both engines on one file:

    python -m benchmarks.quality path/to/llama.cpp/build/bin q4_k_m.gguf

What rounding loses too, with ours rounding the checkpoint that the file was made from:

    python -m benchmarks.quality path/to/llama.cpp/build/bin q4_k_m.gguf --original ORG/MODEL --weights int4

What an 8-bit cache loses is the difference that `--kv-cache-dtype int8` makes to either.

As in llama-perplexity, the text is cut into chunks of 512 tokens, and the second half of each is scored. The run in
fp32 takes four bytes of memory for each weight.
"""

import argparse
import gc
import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.llama_cpp import CACHE_FLAGS, built_in_text
from foredraft.core.batch import Batch, Span, chain_parents, pages_for
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load

CHUNK = 512
LEAST_LOG_PROBABILITY = -16  # llama-perplexity leaves rarer tokens out of the divergence, so it is done for both


@dataclass(frozen=True)
class Scores:
    chunks: list[list[int]]
    log_probabilities: Tensor  # [scored tokens, vocabulary]
    weight_bytes: int


def scores_of(model: str, weights: str, kv_cache_dtype: str, arguments: argparse.Namespace) -> Scores:
    gc.collect()  # of the model before
    loaded = load(
        EngineConfig(
            model=model, drafter="none", weights=weights, kv_cache_dtype=kv_cache_dtype, threads=arguments.threads
        )
    )
    target = loaded.target
    text, bare = (loaded.tokenizer.encode(built_in_text(), templated=templated) for templated in (False, True))
    opening = text[: len(text) - len(bare)]  # llama.cpp begins every chunk with it, if the model has one
    chunks = [(opening + bare[number * CHUNK :])[:CHUNK] for number in range(arguments.chunks)]
    cache = target.new_cache(pages_for(CHUNK), 1)
    scored = []
    for chunk in chunks:
        batch = Batch.of([Span(0, chunk, chain_parents(CHUNK), 0, range(pages_for(CHUNK)))])
        scored.append(target.logits(target.forward(batch, cache).hidden[CHUNK // 2 : -1]).log_softmax(1))
    return Scores(chunks, torch.cat(scored), target.weight_bytes)


def divergence(base: Tensor, other: Tensor) -> float:
    return float(torch.where(base > LEAST_LOG_PROBABILITY, base.exp() * (base - other), 0).sum(1).mean())


def write_for_llama_cpp(base: Scores, path: Path) -> None:
    """As `--kl-divergence-base` reads it: the tokens, and then each row as a step, a start and 16-bit counts."""
    num_tokens = base.log_probabilities.shape[1]
    start = LEAST_LOG_PROBABILITY
    step = -start / 0xFFFF
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("<3i", CHUNK, num_tokens, len(base.chunks)))
        file.write(np.array(base.chunks, np.int32).tobytes())
        for row in base.log_probabilities.numpy():
            counts = ((row - start) / step).round().clip(0).astype(np.uint16)
            file.write(struct.pack("<2f", step, start) + counts.tobytes() + bytes(num_tokens % 2 * 2))


def divergence_of_llama_cpp(base: Scores, arguments: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_for_llama_cpp(base, path := Path(folder, "logits"))
        command = [arguments.programs / "llama-perplexity", "-m", arguments.gguf, "-c", str(CHUNK), "-b", str(CHUNK)]
        command += ["--threads", str(arguments.threads), "--kl-divergence", "--kl-divergence-base", path]
        command += CACHE_FLAGS[arguments.kv_cache_dtype].split()
        report = subprocess.run(command, capture_output=True, text=True, check=True)
    (mean,) = re.findall(r"Mean\s+KLD:\s+(-?[\d.]+)", report.stdout + report.stderr)
    return float(mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", type=Path)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--original", help="the model that Foredraft runs in place of the file")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--kv-cache-dtype", choices=CACHE_FLAGS, default="auto", help="int8 gives llama.cpp q8_0")
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    model = arguments.original or str(arguments.gguf)
    base = scores_of(model, "fp32", "auto", arguments)
    ours = scores_of(model, arguments.weights, arguments.kv_cache_dtype, arguments)
    print(f"KL divergence from fp32, on {len(base.log_probabilities):,} tokens")
    found = divergence(base.log_probabilities, ours.log_probabilities)
    print(f"Foredraft: {found:.5f} with {ours.weight_bytes / 1e6:,.0f} MB of weights", flush=True)
    found = divergence_of_llama_cpp(base, arguments)
    print(f"llama.cpp: {found:.5f} with a file of {arguments.gguf.stat().st_size / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
