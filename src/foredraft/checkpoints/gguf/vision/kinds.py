"""From an mmproj file to the class that reads it."""

import os
from pathlib import Path

from foredraft.checkpoints.gguf.container import Container
from foredraft.checkpoints.gguf.dialect import Dialect
from foredraft.checkpoints.gguf.vision import gemma4, qwen, siglip
from foredraft.checkpoints.gguf.vision.projector import Projector
from foredraft.core.errors import CheckpointError

_KINDS: dict[str, type[Projector]] = {
    "idefics3": siglip.SmolVlm,
    "gemma3": siglip.Gemma3,
    "gemma4v": gemma4.Gemma4,
    "gemma4uv": gemma4.Unified,
    "qwen2.5vl_merger": qwen.Qwen25,
    "qwen3vl_merger": qwen.Qwen3,
}


def read_projector(path: Path, text: Dialect) -> Projector:
    if not os.path.isfile(path):
        raise CheckpointError(f"there is no file {path}; --mmproj takes a GGUF file, auto or none")
    container = Container(path)
    if container.architecture != "clip":
        raise CheckpointError(f"{path} is no model's vision part; name a file with mmproj in its name as --mmproj")
    keys = container.metadata
    kind = keys.optional("clip.vision.projector_type", str) or keys.needed("clip.projector_type", str)
    if kind not in _KINDS:
        raise CheckpointError(
            f"{path} has the projector {kind[:80]!r}, which is not supported; use one of {', '.join(_KINDS)}"
        )
    return _KINDS[kind](container, text)
