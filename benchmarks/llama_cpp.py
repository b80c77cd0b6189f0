"""Plain decoding of one request against llama.cpp's, interleaved. docs/performance.md has the figures.

llama-bench times passes from an empty context, with no sampling. Foredraft's side decodes as many tokens after a
one-token prompt, and its time also includes choosing each token and turning it into text.
"""

import argparse
import json
import subprocess
from statistics import median

from foredraft import LLM, SamplingParams
from foredraft.bench.results import processor_name
from foredraft.config import DEFAULT_MODEL


def peer_rate(arguments: argparse.Namespace) -> float:
    options = ["-m", arguments.gguf, "-t", arguments.threads, "-p", 0, "-n", arguments.tokens, "-r", 1, "-o", "json"]
    output = subprocess.run([arguments.llama_bench, *map(str, options)], capture_output=True, check=True).stdout
    return float(json.loads(output)[0]["avg_ts"])


def own_rate(llm: LLM, num_tokens: int) -> float:
    (completion,) = llm.generate([[0]], SamplingParams(temperature=0, max_tokens=num_tokens + 1, ignore_eos=True))
    return num_tokens / completion.decode_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="the path of llama-bench, compiled for this processor")
    parser.add_argument("gguf", help="the same model in the same precision")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    print(f"{processor_name()}, {arguments.threads} threads")
    ratios = []
    with LLM(arguments.model, drafter="none", threads=arguments.threads) as llm:
        own_rate(llm, 8)
        for _ in range(arguments.rounds):
            peer, own = peer_rate(arguments), own_rate(llm, arguments.tokens)
            ratios.append(own / peer)
            print(f"llama.cpp {peer:.1f} tokens/s, Foredraft {own:.1f} tokens/s, ratio {ratios[-1]:.2f}", flush=True)
    print(f"median ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
