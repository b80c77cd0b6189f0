"""The target's replies with its states, kept in shards on disk."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from foredraft.errors import TrainingError
from foredraft.files import replacing

STORED_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Sample:
    """A prompt and the target's reply. The target never read the last token, so that one has no states."""

    prompt_index: int
    num_prompt_tokens: int
    tokens: Tensor  # [length]
    states: Tensor  # [length - 1, (taps + 1) * hidden_size]: the drafter's features, then the normed output

    @property
    def num_reply_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    def truncated(self, length: int) -> "Sample":
        return Sample(self.prompt_index, self.num_prompt_tokens, self.tokens[:length], self.states[: length - 1])


def read_run_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, mapped from the file, and its metadata."""
    try:
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise TrainingError(f"{path} is damaged ({error}); delete it, and the run makes it again") from error


class SampleStore:
    """Shards are mapped, not read, so the samples may outgrow memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._next_number = 0
        self.samples: list[Sample] = []
        self.seconds = 0.0  # that generating them took
        for path in sorted(folder.glob("replies-*.safetensors")):
            self._open(path)

    def add(self, samples: Sequence[Sample], seconds: float) -> None:
        tensors = {
            "tokens": torch.cat([sample.tokens for sample in samples]),
            "states": torch.cat([sample.states for sample in samples]),
        }
        index = [(sample.prompt_index, sample.num_prompt_tokens, len(sample.tokens)) for sample in samples]
        path = self._folder / f"replies-{self._next_number:05}.safetensors"
        with replacing(path) as temporary:
            save_file(tensors, temporary, {"samples": json.dumps(index), "seconds": str(seconds)})
        self._open(path)

    def _open(self, path: Path) -> None:
        tensors, metadata = read_run_file(path)
        tokens, states = tensors["tokens"], tensors["states"]
        for prompt_index, num_prompt_tokens, length in json.loads(metadata["samples"]):
            self.samples.append(Sample(prompt_index, num_prompt_tokens, tokens[:length], states[: length - 1]))
            tokens, states = tokens[length:], states[length - 1 :]
        self.seconds += float(metadata["seconds"])
        self._next_number = max(self._next_number, int(path.stem.removeprefix("replies-")) + 1)
