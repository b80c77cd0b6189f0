"""Where a GGUF model lies, and what came with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Source:
    path: Path  # of the file, or of any of its parts
    projector: Path | None = None  # its mmproj
    # The rest are an Ollama model's other layers.
    parameters: Mapping[str, Any] = field(default_factory=dict)  # under Ollama's names, such as temperature and stop
    adapters: tuple[Path, ...] = ()  # each a LoRA's GGUF
    system: str | None = None
    template: str | None = None  # in Go's template language
