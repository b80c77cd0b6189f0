"""The time, disk and memory that a run may take."""

import logging
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from foredraft.adapt.descent.recipe import Recipe
from foredraft.core.batch import PAGE_SIZE
from foredraft.core.errors import InsufficientMemoryError, TrainingError
from foredraft.core.memory import available_bytes, format_bytes
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.engine.core import Engine
from foredraft.engine.loading import Loaded
from foredraft.ops.device import devices_for, free_bytes
from foredraft.train.prompt_pool import MAX_PROMPT_BYTES
from foredraft.train.replies import SHARD_BYTES

_log = logging.getLogger(__name__)

_LEAST_CACHE_BYTES = 1_500_000_000
_PROGRAM_BYTES = 800_000_000  # the interpreter, the libraries and a batch's logits
_STATE_COPIES = 6  # in fp32, of the drafter's parameters: values, two moments, a covariance, a basis and a base
_WORKING_COPIES = 6  # gradients, the products' copies and what saving takes
_BATCH_BYTES_PER_CHANNEL = 400_000  # of each layer
_LEAST_SHARDS = 4
_STORED_TOKENS = 1_000_000


@dataclass(frozen=True)
class Times:
    """Seconds. `work` is for replies and learning, over all resumptions."""

    total: float
    work: float
    measuring: float
    racing: float

    @classmethod
    def of(cls, total: float, loading: float) -> "Times":
        """If loading took over half, as a download may, the run goes over rather than learn nothing."""
        measuring, racing, slack = min(30, 0.02 * total), min(30, 0.03 * total), min(20, 3 + 0.01 * total)
        return cls(total, max(total / 2, total - loading - measuring - racing - slack), measuring, racing)


def sized_for_replies(loaded: Loaded, recipe: Recipe) -> Loaded:
    """The engine's sizes that the user left open."""
    config, target = loaded.config, loaded.target
    cache_bytes = min(max(_LEAST_CACHE_BYTES, _target_bytes(loaded) // 4), available_bytes() // 3)
    length = min(target.spec.context_length, recipe.max_length)
    sizes = {
        "max_model_len": config.max_model_len or length,
        "kv_cache_memory_bytes": config.kv_cache_memory_bytes or cache_bytes,
    }
    return replace(loaded, config=replace(config, **sizes))  # type: ignore[arg-type]


def learning_bytes(spec: DFlashSpec) -> int:
    widths = spec.feature_size // len(spec.taps) + spec.stack.hidden_size
    tables = 2 * spec.vocab_size * widths * torch.bfloat16.itemsize  # the target's, and those of --init
    batch = _BATCH_BYTES_PER_CHANNEL * spec.stack.hidden_size * spec.stack.num_layers
    return (_STATE_COPIES + _WORKING_COPIES) * _drafter_bytes(spec) + tables + batch


def learning_device(spec: DFlashSpec, backend: str) -> torch.device:
    """A GPU, if the backend allows one and it has room. Call it with the target loaded."""
    needed = learning_bytes(spec)
    if backend != "cpu" and (device := devices_for(1)[0]).type == "cuda":
        if (free := free_bytes(device)) >= needed:
            return device
        _log.warning(
            "learning needs %s and the GPU has %s free, so it runs on the CPU", *map(format_bytes, (needed, free))
        )
    if needed > (free := available_bytes()):
        raise InsufficientMemoryError(
            f"learning needs {format_bytes(needed)} of memory beside the target, but {format_bytes(free)} is free; "
            "free some, or make the target smaller with --weights int8"
        )
    return torch.device("cpu")


def memory_bytes(loaded: Loaded, engine: Engine, spec: DFlashSpec, token_bytes: int) -> int:
    """The most that the process takes but for a vision tower, however many prompts and minutes it is given."""
    limits, shape = engine.limits, loaded.target.cache_shape
    writing = limits.cache_bytes(shape) + limits.num_pages * PAGE_SIZE * token_bytes
    return _PROGRAM_BYTES + MAX_PROMPT_BYTES + _target_bytes(loaded) + writing + 3 * SHARD_BYTES + learning_bytes(spec)


def fixed_disk_bytes(spec: DFlashSpec) -> int:
    """For all but the stored replies. A file that is being replaced stands twice."""
    tables = 4 * spec.vocab_size * spec.stack.hidden_size * torch.float32.itemsize  # of --init, and exported
    return (2 * _STATE_COPIES + 2) * _drafter_bytes(spec) + tables + 2 * SHARD_BYTES


def disk_bytes(wanted: int | None, fixed_bytes: int, token_bytes: int, state: Path) -> int:
    """Unless the user says otherwise, room for a million tokens of replies, within most of what is free."""
    existing = next(folder for folder in (state.absolute(), *state.absolute().parents) if folder.exists())
    free = shutil.disk_usage(existing).free + sum(path.stat().st_size for path in state.glob("*"))
    least = fixed_bytes + _LEAST_SHARDS * SHARD_BYTES
    if wanted is not None and wanted < least:
        raise TrainingError(f"this run needs at least {format_bytes(least)} of disk; raise --max-disk-bytes to {least}")
    if (needed := wanted or least) > free:
        raise TrainingError(
            f"this run needs {format_bytes(needed)} of disk, but {format_bytes(free)} is free at {state}; make room"
            + ", or lower --max-disk-bytes" * (needed > least)
        )
    return wanted or max(least, min(fixed_bytes + _STORED_TOKENS * token_bytes, int(0.8 * free)))


def _target_bytes(loaded: Loaded) -> int:
    target = loaded.target
    return target.weight_bytes


def _drafter_bytes(spec: DFlashSpec) -> int:
    return sum(map(math.prod, spec.tensor_shapes().values())) * torch.float32.itemsize
