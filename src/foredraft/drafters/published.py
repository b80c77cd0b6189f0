"""Drafters that others have published for well-known models. The pairs are from their makers' lists."""

import logging
import os
import re
import shlex
from pathlib import Path

import huggingface_hub

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.weight_files import weight_files
from foredraft.core.errors import CheckpointError

_log = logging.getLogger(__name__)

PAIRS = {
    # github.com/deepseek-ai/DeepSpec
    "Qwen3-4B": "deepseek-ai/dspark_qwen3_4b_block7",
    "Qwen3-8B": "deepseek-ai/dspark_qwen3_8b_block7",
    "Qwen3-14B": "deepseek-ai/dspark_qwen3_14b_block7",
    # github.com/z-lab/dflash
    "Qwen3-Coder-30B-A3B-Instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    "Qwen3.5-4B": "z-lab/Qwen3.5-4B-DFlash",
    "Qwen3.5-9B": "z-lab/Qwen3.5-9B-DFlash",
    "Qwen3.5-27B": "z-lab/Qwen3.5-27B-DFlash",
    "Qwen3.5-35B-A3B": "z-lab/Qwen3.5-35B-A3B-DFlash",
    "Qwen3.6-35B-A3B": "z-lab/Qwen3.6-35B-A3B-DFlash",
    "Qwen3.8-27B": "z-lab/Qwen3.8-27B-DFlash2",
    "gpt-oss-20b": "z-lab/gpt-oss-20b-DFlash",
    "gpt-oss-120b": "z-lab/gpt-oss-120b-DFlash",
    "Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
}

_MAKER = r"([a-z-]+_)?(meta-)?"  # which quantisers put before a model's name
_QUANTISATION = r"([-_.:](gguf|awq|gptq|ud|\d+bit|w\d+a\d+|(b?f|fp|mxfp|int)\d+|i?q\d(_[a-z0-9]+)*|\d+-of-\d+))*"
_EARLIER_SHARD = re.compile(r"-0*(\d+)-of-(?!0*\1\.)")
_PATIENCE_SECONDS = 2  # a start must not keep its offline user waiting


def published_for(model: str) -> str | None:
    """By the model's last name alone, so it is a guess that a probe must confirm."""
    name = os.path.basename(model.rstrip("/"))
    for base, drafter in PAIRS.items():
        if re.fullmatch(_MAKER + re.escape(base) + _QUANTISATION, name, re.IGNORECASE):
            return drafter
    return None


def require_at_hand(drafter: str, target: Checkpoint) -> None:
    """It has gigabytes, so only a start that waits for the target's own weights waits for it too."""
    config = huggingface_hub.try_to_load_from_cache(drafter, "config.json")
    if isinstance(config, str) and _has_weights(Path(config).parent):
        return
    if target.gguf or _has_weights(target.folder):
        raise CheckpointError(f"it is not downloaded; `foredraft pull {shlex.quote(target.name)}` fetches it")
    _require_reachable(drafter)


def download_for(model: str) -> None:
    """Its published drafter, if it has one. The model runs without it, so a failure is a warning."""
    if drafter := published_for(model):
        try:
            weight_files(Checkpoint(drafter))
        except CheckpointError as error:
            _log.warning("the drafter %s was not fetched: %s", drafter, error)


def _has_weights(folder: Path) -> bool:
    """Of several shards the last is fetched last."""
    names = (path.name for path in folder.iterdir())
    return any(name.endswith((".safetensors", ".bin")) and not _EARLIER_SHARD.search(name) for name in names)


def _require_reachable(drafter: str) -> None:
    try:
        url = huggingface_hub.hf_hub_url(drafter, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS)
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        raise CheckpointError("huggingface.co is unreachable, or does not give it") from error
