"""A run's folder: the finished drafter, and under `training/` what resuming needs."""

import fcntl
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from foredraft.errors import TrainingError
from foredraft.files import write_json
from foredraft.prompt_files import Prompt

RUN_FORMAT_VERSION = 2

_PIECES, _PIECE_BYTES = 512, 64  # of each file of weights
_LONGEST_SAVE_NS = 120 * 10**9
_UNFINISHED = re.compile(r"\.(mask_embedding\.pt|(config|run)\.json|README\.md)\.partial")
_UNFINISHED_TENSORS = re.compile(r"\.(model|start|progress|(replies|held-out)-\d+)\.safetensors\.partial")
_SAFETENSORS_TEMPORARY = re.compile(r"\.tmp[A-Za-z0-9]{6}")


class RunFolder:
    def __init__(self, out: Path, prompts: Sequence[Prompt], options: Mapping[str, object]) -> None:
        """Only looks, so that a folder is refused before the model loads, and a failed load leaves nothing.

        `options` are the flags, by name, that a resumed run must repeat.
        """
        self.out = out
        self.state = out / "training"
        self.start_path = self.state / "start.safetensors"
        self.progress_path = self.state / "progress.safetensors"
        self._record_path = self.state / "run.json"
        digest = hashlib.sha256()
        for prompt in prompts:
            digest.update(json.dumps(prompt.messages, sort_keys=True).encode())
        self._options = options
        self._record = {"format_version": RUN_FORMAT_VERSION, "prompts": digest.hexdigest(), **options}
        with self._explaining():
            if self._record_path.exists():
                self._check_record()
            elif out.exists() and (
                not out.is_dir() or any(p != self.state or any(p.glob("[!.]*")) for p in out.iterdir())
            ):
                raise TrainingError(f"{out} exists and is not a training run; give --out a new or empty folder")

    def tie_to(self, weight_files: Sequence[Path]) -> None:
        """Stored states are of no use to another fine-tune that has taken the model's name.

        Pieces of the content tell it: reading all is slow, and a copy or a new download has other times.
        """
        digest = hashlib.sha256()
        for path in weight_files:
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for number in range(1, _PIECES):
                    file.seek(size * number // _PIECES)
                    digest.update(file.read(_PIECE_BYTES))
        self._record["weights"] = digest.hexdigest()
        with self._explaining():
            if self._record_path.exists():
                self._check_record()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._explaining():
            self.state.mkdir(parents=True, exist_ok=True)
            with (self.state / ".lock").open("w") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise TrainingError(f"another run is using {self.out}; wait for it, or use another --out") from None
                if self._record_path.exists():  # another run may have come and gone while the model loaded
                    self._check_record()
                write_json(self._record_path, self._record)
                self._remove_litter()
                yield

    def _remove_litter(self) -> None:
        """What a kill during a save leaves. safetensors writes under a random name of its own before it renames.

        Such a name is taken for ours only if it was last written during an unfinished save beside it.
        """
        for folder in (self.out, self.state):
            times = {path: path.stat().st_mtime_ns for path in folder.glob(".*") if path.is_file()}
            saves = {path: time for path, time in times.items() if _UNFINISHED_TENSORS.fullmatch(path.name)}
            for path, time in times.items():
                in_a_save = any(0 <= time - begun < _LONGEST_SAVE_NS for begun in saves.values())
                if _UNFINISHED.fullmatch(path.name) or (in_a_save and _SAFETENSORS_TEMPORARY.fullmatch(path.name)):
                    path.unlink()
            for path in saves:  # last, as they tell the others apart
                path.unlink()

    def _check_record(self) -> None:
        try:
            stored = json.loads(self._record_path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise TrainingError(f"{self._record_path} is damaged ({error}); mend it, or use another --out") from error
        if not isinstance(stored, dict):
            raise TrainingError(f"{self._record_path} is damaged (it is no JSON object); use another --out")
        if (version := stored.get("format_version")) != RUN_FORMAT_VERSION:
            raise TrainingError(
                f"{self.out} holds a run of format version {version!r}, and this Foredraft resumes "
                f"{RUN_FORMAT_VERSION}; use another --out{self._way_to_go_on()}"
            )
        differences = {key: _as_flag(key, stored.get(key)) for key in self._options} | {"prompts": "on other prompts"}
        for key, difference in differences.items():
            if stored.get(key) != self._record[key]:
                raise TrainingError(f"{self.out} holds a run {difference}; repeat its command, or use another --out")
        if (weights := self._record.get("weights")) and stored.get("weights", weights) != weights:
            raise TrainingError(
                f"the model's weights have changed since the run in {self.out} began; put them back, or use another "
                f"--out{self._way_to_go_on()}"
            )

    def _way_to_go_on(self) -> str:
        return ", with --init to go on from its drafter" if (self.out / "config.json").exists() else ""

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise TrainingError(
                f"cannot read or write {self.out} ({error}); fix that, and the same command resumes"
            ) from error


def _as_flag(name: str, value: object) -> str:
    return f"without --{name}" if not value else f"with --{name}" if value is True else f"with --{name} {value}"
