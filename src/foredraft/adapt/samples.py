"""The target's replies with its states, kept in shards on disk."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from foredraft.core.errors import TrainingError
from foredraft.core.files import replacing

STORED_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Sample:
    """A prompt and the target's reply. The target never read the last token, so that one has no states."""

    num_prompt_tokens: int
    tokens: Tensor  # [length]
    read_states: Callable[[slice], Tensor]  # of [length - 1, (taps + 1) * hidden_size]: features, then normed output

    @property
    def anchors(self) -> range:
        """Every token of the reply that has another after it."""
        return range(self.num_prompt_tokens, len(self.tokens) - 1)


@contextmanager
def open_run_file(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise TrainingError(f"{path} is damaged ({error}); delete it, and the run makes it again") from error


def save_groups(path: Path, groups: Mapping[str, Mapping[str, Tensor]], note: str) -> None:
    tensors = {
        f"{group}/{name}": t.detach().cpu().contiguous() for group in groups for name, t in groups[group].items()
    }
    with replacing(path) as temporary:
        save_file(tensors, temporary, {"note": note})


def load_groups(path: Path) -> tuple[dict[str, dict[str, Tensor]], str]:
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    with open_run_file(path) as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            group, _, name = key.partition("/")
            groups[group][name] = file.get_tensor(key).clone()
    return groups, read_note(path)


def load_group(path: Path, group: str) -> dict[str, Tensor]:
    prefix = f"{group}/"
    with open_run_file(path) as file:
        keys = file.keys()
        return {key.removeprefix(prefix): file.get_tensor(key).clone() for key in keys if key.startswith(prefix)}


def read_note(path: Path) -> str:
    with open_run_file(path) as file:
        return str(file.metadata()["note"])


class SampleStore:
    """Only the tokens stay in memory. A shard's states are read when they are wanted."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._shards: dict[Path, list[Sample]] = {}
        self.note: dict[str, Any] = {}  # what came with the newest shard
        for path in sorted(folder.glob(f"{name}-*.safetensors")):
            self._open(path)

    @property
    def samples(self) -> list[Sample]:
        return [sample for samples in self._shards.values() for sample in samples]

    @property
    def num_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._shards)

    def add(self, samples: Sequence[Sample], note: dict[str, Any]) -> None:
        tensors = {
            "tokens": torch.cat([sample.tokens for sample in samples]),
            "states": torch.cat([sample.read_states(slice(None)) for sample in samples]),
        }
        index = [(sample.num_prompt_tokens, len(sample.tokens)) for sample in samples]
        number = 1 + max((int(path.stem.rpartition("-")[2]) for path in self._shards), default=-1)
        path = self._folder / f"{self._name}-{number:07}.safetensors"
        with replacing(path) as temporary:
            save_file(tensors, temporary, {"samples": json.dumps(index), "note": json.dumps(note)})
        self._open(path)

    def keep_newest(self, num_bytes: float) -> None:
        """Delete the oldest shards until the rest fit. The newest always stays."""
        sizes = {path: path.stat().st_size for path in self._shards}
        while len(sizes) > 1 and sum(sizes.values()) > num_bytes:
            oldest = next(iter(sizes))
            oldest.unlink()
            del sizes[oldest], self._shards[oldest]

    def _open(self, path: Path) -> None:
        with open_run_file(path) as file:
            tokens, samples, start = file.get_tensor("tokens").clone(), [], 0
            for num_prompt_tokens, length in json.loads(file.metadata()["samples"]):
                samples.append(Sample(num_prompt_tokens, tokens[:length], partial(_read, path, start, length - 1)))
                tokens, start = tokens[length:], start + length - 1
            self._shards[path], self.note = samples, json.loads(file.metadata()["note"])


def _read(path: Path, start: int, count: int, rows: slice) -> Tensor:
    first, end, _ = rows.indices(count)
    with open_run_file(path) as file:
        states: Tensor = file.get_slice("states")[start + first : start + end]
        return states.clone()  # lets go of the mapped file
