"""A run's folder: the finished drafter, and under `training/` what resuming needs."""

import fcntl
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from foredraft.drafters.vocabulary import TOKEN_OFFSETS
from foredraft.errors import TrainingError
from foredraft.files import replacing, write_json
from foredraft.models.weights import WEIGHTS_FILE
from foredraft.prompt_files import Prompt
from foredraft.train.student import Student

RUN_FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, out: Path, model: str, prompts: Sequence[Prompt], *, raw: bool = False) -> None:
        """Only looks, so that a folder is refused before the model loads, and a failed load leaves nothing."""
        self.out = out
        self.state = out / "training"
        self.progress_path = self.state / "progress.safetensors"
        self._record_path = self.state / "run.json"
        digest = hashlib.sha256(json.dumps([prompt.messages for prompt in prompts], sort_keys=True).encode())
        model = str(Path(model).resolve()) if Path(model).is_dir() else model
        self._record = {"format_version": RUN_FORMAT_VERSION, "model": model, "prompts": digest.hexdigest(), "raw": raw}
        with self._explaining():
            if self._record_path.exists():
                self._check_record()
            elif out.exists() and (
                not out.is_dir() or any(p != self.state or any(p.glob("[!.]*")) for p in out.iterdir())
            ):
                raise TrainingError(f"{out} exists and is not a training run; give --out a new or empty folder")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._explaining():
            self.state.mkdir(parents=True, exist_ok=True)
            with (self.state / ".lock").open("w") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise TrainingError(f"another run is using {self.out}; wait for it, or use another --out") from None
                write_json(self._record_path, self._record)
                yield

    def export(self, student: Student, config: Mapping[str, Any]) -> None:
        """The config goes last: without one, a folder is not a drafter."""
        tensors = {name: tensor.detach().to(torch.bfloat16) for name, tensor in student.tensors().items()}
        if config["draft_vocab_size"] < config["vocab_size"]:
            tensors[TOKEN_OFFSETS] = student.token_ids - torch.arange(len(student.token_ids))
        with replacing(self.out / WEIGHTS_FILE) as temporary:
            save_file(tensors, temporary, {"format": "pt"})
        write_json(self.out / "config.json", config)

    def _check_record(self) -> None:
        try:
            stored = dict(json.loads(self._record_path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise TrainingError(f"{self._record_path} is damaged; use another --out") from error
        for key, difference in (
            ("format_version", f"of format version {stored.get('format_version')}, which this Foredraft cannot read"),
            ("model", f"for the model {stored.get('model')}"),
            ("prompts", "on other prompts"),
            ("raw", "with --raw" if stored.get("raw") else "without --raw"),
        ):
            if stored.get(key) != self._record[key]:
                raise TrainingError(f"{self.out} holds a run {difference}; repeat its command, or use another --out")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise TrainingError(
                f"cannot write to {self.out} ({error}); fix that, and the same command resumes"
            ) from error
