"""Where a GGUF model lies, and what came with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Source:
    path: Path  # of the file, or of any of its parts
    find_projector: Callable[[], Path | None] = lambda: None  # its mmproj, which may have to be downloaded
    # The rest are an Ollama model's other layers.
    parameters: Mapping[str, Any] = field(default_factory=dict)  # under Ollama's names, such as temperature and stop
    system: str | None = None
    template: str | None = None  # in Go's template language
