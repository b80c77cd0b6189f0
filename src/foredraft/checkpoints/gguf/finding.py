"""From the name that a user gives to a GGUF file."""

import os
from pathlib import Path

from foredraft.checkpoints.gguf.container import is_gguf
from foredraft.checkpoints.gguf.source import Source
from foredraft.core.config import Name


def find_gguf(name: Name) -> Source | None:
    """None for what may be a model in the Hugging Face format."""
    path = Path(os.path.expanduser(name))
    if is_gguf(path) or (path.suffix.lower() == ".gguf" and os.path.isfile(path)):
        return Source(path)
    return None
