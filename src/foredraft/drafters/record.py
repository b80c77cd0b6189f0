"""What a drafter's trainer wrote down about it. It informs checks and messages, and nothing is loaded from it."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.core.config import lasting


@dataclass(frozen=True)
class TrainingRecord:
    target: str | None  # a hub id or a path
    target_folder: str | None  # the last name alone of a local target
    held_out_accept_length: float | None  # on the kind of text that it learned from

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "TrainingRecord":
        verifier = _at(fields, "speculators_config.verifier.name_or_path", str)
        return cls(
            _at(fields, "foredraft.target", str) or verifier,
            _at(fields, "foredraft.target_folder", str),
            _at(fields, "foredraft.training.held_out_accept_length", float),
        )

    def names(self, model: str) -> bool:
        name = lasting(model)
        if self.target and lasting(self.target) == name:
            return True
        own_names = {os.path.basename(path) for path in (name, os.path.abspath(model))}
        return os.path.exists(name) and self.target_folder in own_names

    def names_another(self, model: str) -> bool:
        return bool(self.target or self.target_folder) and not self.names(model)

    @property
    def advice(self) -> str:
        if self.target:
            return f"it was trained for {self.target}, so pass --model {shlex.quote(self.target)}"
        return f"it was trained for the model in a folder named {self.target_folder}, so pass that as --model"


def _at(fields: Mapping[str, Any], path: str, kind: type) -> Any:
    value: object = fields
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, kind) else None
