"""What fitting needs of the bundled drafter's own target, which is shipped so that nobody has to download it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foredraft.adapt import passages
from foredraft.drafters.fingerprint import Fingerprint

_ARRAYS_FILE = "source.npz"
_FINGERPRINT_FILE = "fingerprint.json"
# In standard deviations. A regression averages the features' errors out, but an embedding's row is used as it is.
_STEPS = {"features": 1.25, "embedding": 0.6}


@dataclass(frozen=True)
class Source:
    texts: list[str]  # of its tokens
    end_token: int
    embedded_ids: Tensor  # the commonest tokens
    embedding: Tensor  # their rows
    constant: Tensor  # its product with the drafter's output is near 1, so it adds a bias to a row of the head
    places: list[list[int]]  # for each passage, where the tokens end that have features
    features: Sequence[Tensor]  # for each passage, as the drafter has fused and normed them

    @classmethod
    def read(cls) -> "Source":
        with np.load(passages.FOLDER / _ARRAYS_FILE) as file:
            arrays = {name: torch.from_numpy(file[name]) for name in file}
        notes = json.loads(arrays["notes"].numpy().tobytes())
        numbers = {name: arrays[name] * arrays[f"{name}_step"] + arrays[f"{name}_mean"] for name in _STEPS}
        return cls(
            **notes,
            embedded_ids=arrays["embedded_ids"].long(),
            embedding=numbers["embedding"],
            constant=arrays["constant"],
            features=numbers["features"].split([len(places) for places in notes["places"]]),
        )

    def write(self, fingerprint: Fingerprint, folder: Path) -> None:
        notes = json.dumps({"texts": self.texts, "end_token": self.end_token, "places": self.places})
        arrays = {"embedded_ids": self.embedded_ids.int(), "constant": self.constant}
        for name, rows in (("embedding", self.embedding), ("features", torch.cat(list(self.features)))):
            mean = rows.mean(0)
            step = _STEPS[name] * (rows - mean).std()
            codes = ((rows - mean) / step).round().clamp(-127, 127).to(torch.int8)
            arrays |= {name: codes, f"{name}_step": step, f"{name}_mean": mean}
        as_numpy: dict[str, Any] = {name: tensor.numpy() for name, tensor in arrays.items()}
        np.savez_compressed(folder / _ARRAYS_FILE, notes=np.frombuffer(notes.encode(), np.uint8), **as_numpy)
        (folder / _FINGERPRINT_FILE).write_text(json.dumps(asdict(fingerprint)) + "\n")


def is_source(fingerprint: Fingerprint) -> bool:
    """Whether this is the model for which the bundled drafter was trained, under any name."""
    return fingerprint.matches(Fingerprint(**json.loads((passages.FOLDER / _FINGERPRINT_FILE).read_bytes())))
