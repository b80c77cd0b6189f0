"""Drafted against plain decoding where drafting pays least, with the default flags.

python -m benchmarks.never_slower [--weights int8]
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks.llama_cpp import built_in_text
from foredraft import SamplingParams
from foredraft.bench.prompt_sets import prompt_sets
from foredraft.bench.race import Race
from foredraft.core.config import EngineConfig
from foredraft.core.processor import processor_name
from foredraft.drafters.selection import BUNDLED_FOLDER
from foredraft.engine.loading import load
from foredraft.prompts import Prompt

GREEDY = SamplingParams(temperature=0, max_tokens=128)


def save_random_drafter(folder: Path) -> Path:
    """The bundled one, with the rows of each matrix shuffled: as sure of itself, and never right."""
    shutil.copytree(BUNDLED_FOLDER, folder, dirs_exist_ok=True)
    with safe_open(path := folder / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    tensors = {name: t[torch.randperm(len(t))] if t.ndim == 2 else t.clone() for name, t in load_file(path).items()}
    save_file(tensors, path, metadata)
    return folder


def measure(
    name: str, config: EngineConfig, params: SamplingParams, prompts: list[Prompt], concurrency: int = 1
) -> None:
    race = Race(load(config), params)
    race.warm_up(race.encode([Prompt.of_text(0, "Hi")], 1)[0])
    result = race.run(name, race.encode(prompts, concurrency), concurrency)
    print(
        f"{name}: {result.speedup:.2f}x, after the first token {result.decode_speedup:.2f}x, "
        f"accept length {result.accept_length:.2f}, tokens equal: {result.tokens_equal}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="auto")
    config = EngineConfig(weights=parser.parse_args().weights)
    (_, chat), (_, code) = prompt_sets(["mtbench", "humaneval"], 16)
    print(f"{processor_name()}, {torch.get_num_threads()} threads")
    measure("temperature 2", config, replace(GREEDY, temperature=2), chat[:4])
    with tempfile.TemporaryDirectory() as folder:
        measure("a random drafter", replace(config, drafter=save_random_drafter(Path(folder))), GREEDY, chat[:4])
    measure("32 requests", config, GREEDY, chat + code, 32)
    long = Prompt.of_text(0, built_in_text()[:13_000] + "\n\nNow write a story about a lighthouse.")
    measure("a long context", config, replace(GREEDY, ignore_eos=True), [long])


if __name__ == "__main__":
    main()
