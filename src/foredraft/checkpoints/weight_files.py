"""Which of a checkpoint's files hold its weights. The order of preference is transformers'."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.tensor_files import open_tensor_file
from foredraft.core.errors import CheckpointError

WEIGHTS_FILE = "model.safetensors"

_PICKLE_FILE = "pytorch_model.bin"
_USUAL_FILES = (WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", _PICKLE_FILE, f"{_PICKLE_FILE}.index.json")
# `save_pretrained(variant="fp16")` puts that word before a name's last part.
_VARIANT_PATTERNS = [
    re.compile(rf"{re.escape(PurePath(name).stem)}\.(?!.*-\d+-of-\d+)[\w-]+{re.escape(PurePath(name).suffix)}")
    for name in _USUAL_FILES
]
_AUTO_GPTQ_FILE = re.compile(r"gptq_model-\dbit--?\d+g\.(safetensors|bin)")
_NAMING_KEY = "transformers_weights"


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    if checkpoint.gguf:
        return [file.path for file in checkpoint.gguf.files]
    main = _main_file(checkpoint)
    if not _is_index(main):
        return [_needed(checkpoint, main)]
    return [_needed(checkpoint, shard) for shard in sorted(set(_shards(checkpoint, main).values()))]


def tensor_names(checkpoint: Checkpoint) -> Iterable[str]:
    """An index spares the download of the shards. Once they are here they are believed, as it may be another's."""
    if checkpoint.gguf:
        return [name for name, _ in checkpoint.gguf.entries()]
    if _is_index(main := _main_file(checkpoint)):
        shards = _shards(checkpoint, main)
        if not all((checkpoint.folder / shard).is_file() for shard in set(shards.values())):
            return shards
    return [name for path in weight_files(checkpoint) for name in open_tensor_file(path).headers]


def _main_file(checkpoint: Checkpoint) -> str:
    """The one file of weights, or the index of several. A pickle is fetched only if there are no safetensors."""
    if (named := checkpoint.config.get(_NAMING_KEY)) is not None:
        if not _lies_within(named):
            raise CheckpointError(f"{_NAMING_KEY} in config.json of {checkpoint.name} must name a file in its folder")
        return str(named)
    if usual := next(filter(checkpoint.find, _USUAL_FILES), None):
        return usual
    filenames = checkpoint.filenames()
    for pattern in (*_VARIANT_PATTERNS, _AUTO_GPTQ_FILE):
        match sorted(filter(pattern.fullmatch, filenames)):
            case [variant]:
                return variant
            case [_, *_] as variants:
                raise CheckpointError(
                    f"{checkpoint.name} has several variants of its weights ({', '.join(variants)}); "
                    f"keep one, or name it as {_NAMING_KEY} in config.json"
                )
    raise checkpoint.lacking(
        WEIGHTS_FILE,
        f"{checkpoint.name} has no {WEIGHTS_FILE} or {_PICKLE_FILE}, and no index of such files; "
        "name a model that transformers saved",
    )


def _needed(checkpoint: Checkpoint, filename: str) -> Path:
    if (path := checkpoint.find(filename)) is None:
        raise checkpoint.lacking(filename, f"{checkpoint.name} lacks the weights file {filename}; download it again")
    return path


def _is_index(filename: str) -> bool:
    return filename.endswith(".json")


def _shards(checkpoint: Checkpoint, index: str) -> dict[str, str]:
    """Each tensor's file."""
    _needed(checkpoint, index)
    shards = (checkpoint.read_json(index) or {}).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_lies_within, shards.values())):
        raise CheckpointError(f"{index} of {checkpoint.name} needs a weight_map to files in the same folder")
    return shards


def _lies_within(filename: object) -> bool:
    return isinstance(filename, str) and not PurePath(filename).is_absolute() and ".." not in PurePath(filename).parts
