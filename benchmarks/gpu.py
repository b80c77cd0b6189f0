"""The CUDA backend: its share of the memory's bandwidth, the cost of 16 rows, and batches of 1 to 32.

    python -m benchmarks.gpu [--model Qwen/Qwen3-8B --drafter z-lab/Qwen3-8B-DFlash-b16] [flags of `foredraft bench`]

Without --model, the target and a block-16 DFlash drafter have Qwen3-8B's shape and random weights, which take 19 GB of
temporary disk. Such a drafter is never right, so read the time of its steps and not its speedup.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import architectures, random_models
from foredraft.cli import run

QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_8B |= {"max_position_embeddings": 40960, "rope_theta": 1e6}
DRAFTER = {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 5, "num_target_layers": 36, "block_size": 16}
DRAFTER |= {"is_neox_style": True, "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]}}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--turns", type=int, default=20)
    own, flags = parser.parse_known_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        if (model := own.model) is None:
            model, drafter = f"{temporary}/target", f"{temporary}/drafter"
            target = random_models.save_target(Path(model), QWEN3_8B)
            random_models.save_drafter(Path(drafter), QWEN3_8B | DRAFTER, target)
            flags = ["--drafter", drafter, "--draft-tokens", "15", "--raw", *flags]
        architectures.measure(model, own.weights, own.turns, backend="cuda", num_rows=16)
        sizes = ["--prompts", "gsm8k", "--max-tokens", "256", "--concurrency", "1,4,8,16,32"]
        return run(["bench", "--model", model, "--weights", own.weights, "--backend", "cuda", *sizes, *flags])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
