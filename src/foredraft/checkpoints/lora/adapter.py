"""What an adapter changes, whichever way it was saved."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from foredraft.checkpoints.entries import Entry
from foredraft.core.errors import CheckpointError
from foredraft.layers.low_rank import Update

_TABLES = ("embed_tokens.weight", "lm_head.weight")


@dataclass(frozen=True)
class Adapter:
    """Its tensors go by the names that the base's had in training."""

    name: str
    path: Path  # of the file with its tensors
    base: str | None  # the model that it says it was trained for
    updates: dict[str, Update] = field(default_factory=dict)
    replacements: dict[str, Entry] = field(default_factory=dict)  # tensors that it holds whole
    untied: set[str] = field(default_factory=set)  # replacements that were trained as copies, so apart from any tie
    token_rows: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)  # some rows of a table, and their ids

    @property
    def vocab_size(self) -> int | None:
        """Added tokens make its tables longer than the base's."""
        tables = (entry for name, entry in self.replacements.items() if name.endswith(_TABLES))
        return next((entry.shape[0] for entry in tables if len(entry.shape) == 2), None)

    @property
    def plan(self) -> object:
        """As JSON, all but its numbers that decides how the base is packed: an updated matrix is, without its gate."""
        return sorted(self.updates), sorted(self.untied), {name: ids for name, (ids, _) in self.token_rows.items()}

    def misfit(self, model: str, reason: str) -> CheckpointError:
        advice = f"it was trained for {self.base}" if self.base else "use the base that it was trained for"
        return CheckpointError(f"the adapter {self.name} does not fit {model}: {reason}; {advice}")


def unsupported(name: str, feature: str) -> CheckpointError:
    return CheckpointError(
        f"the adapter {name} has {feature}, which Foredraft cannot apply; "
        "merge it into its base with PEFT's merge_and_unload(), and save that to a new folder"
    )
