"""A run's two folders: the drafter's, which is for sharing, and the run's own, which holds the user's text."""

import fcntl
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from foredraft.core.config import flag
from foredraft.core.errors import TrainingError
from foredraft.core.files import remove_unfinished, replacing, write_json
from foredraft.drafters.shelf import RUN_ID_FILE
from foredraft.train import migration

RUN_FORMAT_VERSION = 3

_RECORD = "run.json"
_PIECES, _PIECE_BYTES = 512, 64  # of each file of weights
_OWN_FILES = r"mask_embedding\.pt|(config|run)\.json|README\.md|\.run-id"
_OWN_TENSORS = r"(model|start|progress|(replies|held-out|passages)-\d+)\.safetensors"
_UNFINISHED = re.compile(rf"\.({_OWN_FILES}|{_OWN_TENSORS})\.partial")


def beside(out: Path) -> Path:
    """Where a run is kept by default: on its drafter's disk, in plain sight, and in no cache."""
    real = Path(os.path.realpath(out))
    return real.parent / f"{real.name}.training"


class RunFolder:
    """Until it is claimed it only looks, so that a refusal comes before the model loads, and leaves nothing."""

    def __init__(self, out: Path, chosen: Path | None = None) -> None:
        self.out = out
        self.home = Path(os.path.realpath(chosen)) if chosen else beside(out)
        self._inside = out / migration.OLD_FOLDER
        self._options: Mapping[str, object] = {}
        self._digests: dict[str, str] = {}
        with self._explaining():
            self._check_home(is_default=chosen is None)
            self.record = self._checked_record()  # empty for a new run

    @property
    def state(self) -> Path:
        """Where the run's files are now. That is `home`, once it is claimed."""
        return self._inside if (self._inside / _RECORD).exists() else self.home

    @property
    def start_path(self) -> Path:
        return self.state / "start.safetensors"

    @property
    def progress_path(self) -> Path:
        return self.state / "progress.safetensors"

    def tie_to_job(self, prompts_digest: str, options: Mapping[str, object]) -> None:
        """`options` are the flags, by name, that a resumed run must keep."""
        self._digests["prompts"] = prompts_digest
        self._options = options
        self._compare(self.record)

    def tie_to_weights(self, weight_files: Sequence[Path]) -> None:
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
        self._digests["weights"] = digest.hexdigest()
        self._compare(self.record)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._explaining():
            if self.state == self._inside:
                with self._locked(self._inside):
                    self._settle()
                    migration.move_run(self._inside, self.home)
            self.home.mkdir(parents=True, exist_ok=True)
            with self._locked(self.home):
                self._settle()
                migration.remove_moved(self._inside)
                yield

    @contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        with (folder / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TrainingError(f"another run is using {self.out}; wait for it, or use another --out") from None
            yield

    def _settle(self) -> None:
        """Write the record and mark the drafter's folder, in an order that an interruption cannot spoil."""
        stored = self._checked_record()  # another run may have come and gone while the model loaded
        self._compare(stored)
        record: dict[str, Any] = stored | {"format_version": RUN_FORMAT_VERSION}
        record.setdefault("id", uuid.uuid4().hex)
        record |= {**self._digests, **self._options}
        self.out.mkdir(parents=True, exist_ok=True)
        if stored.get("format_version") == migration.OLD_VERSION:
            record[migration.FIRST_VERSION] = migration.OLD_VERSION
            migration.remove_names(self.out, self.state, record["model"])
            self._mark(record["id"])
        write_json(self.state / _RECORD, record)
        self._mark(record["id"])
        self.record = record
        self._remove_litter()

    def _mark(self, id: str) -> None:
        with replacing(self.out / RUN_ID_FILE) as temporary:
            temporary.write_text(f"{id}\n", encoding="utf-8")

    def _remove_litter(self) -> None:
        """What a kill during a save leaves."""
        for path in (*self.out.iterdir(), *self.state.iterdir()):
            if _UNFINISHED.fullmatch(path.name):
                remove_unfinished(path)

    def _check_home(self, *, is_default: bool) -> None:
        out = Path(os.path.realpath(self.out))
        home = Path(os.path.realpath(self.home))
        if is_default and not home.exists():
            advice = "name a lasting folder for the run with --run-folder"
            if os.path.ismount(out):
                raise TrainingError(
                    f"{self.out} is a mount point, so a run beside it would not be on its disk; {advice}"
                )
            if home.parent.exists() and not os.access(home.parent, os.W_OK):
                raise TrainingError(
                    f"the run cannot be kept beside {self.out}, as {home.parent} is read-only; {advice}"
                )
        if home.is_relative_to(out) or out.is_relative_to(home):
            raise TrainingError(
                f"{self.home} is to hold the prompts, so it must be apart from {self.out}; give another --run-folder"
            )

    def _checked_record(self) -> dict[str, Any]:
        """Refuses folders that hold anything but this run and its drafter."""
        record = self._read(self.state)
        id_path = self.out / RUN_ID_FILE
        self._check_nothing_else_is_home(record)
        if record.get("format_version") == migration.OLD_VERSION:
            return record
        if id_path.exists():
            if id_path.read_bytes().strip() != str(record.get("id")).encode():
                raise TrainingError(
                    f"{self.out} is from a run that is not in {self.home}; name that run with --run-folder, "
                    f"or use another --out{self._way_to_go_on()}"
                )
        elif self.out.exists() and (not self.out.is_dir() or any(map(self._is_foreign, self.out.iterdir()))):
            raise TrainingError(f"{self.out} exists and is not a training run; give --out a new or empty folder")
        return record

    def _is_foreign(self, path: Path) -> bool:
        return not (_UNFINISHED.fullmatch(path.name) or (path == self._inside and _is_unused(path)))

    def _check_nothing_else_is_home(self, record: Mapping[str, Any]) -> None:
        if not (self.home / _RECORD).exists():
            if not _is_unused(self.home):
                raise TrainingError(f"{self.home} exists and is not a training run; give another --out or --run-folder")
        elif not self.state.samefile(self.home) and self._read(self.home).get("id", "") != record.get("id"):
            raise TrainingError(
                f"{self._inside} and {self.home} each hold a run; move away the one that is not to go on"
            )

    def _read(self, folder: Path) -> dict[str, Any]:
        if not (path := folder / _RECORD).exists():
            return {}
        try:
            stored = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise TrainingError(f"{path} is damaged ({error}); mend it, or use another --out") from error
        if not isinstance(stored, dict):
            raise TrainingError(f"{path} is damaged (it is no JSON object); use another --out")
        if (version := stored.get("format_version")) not in (migration.OLD_VERSION, RUN_FORMAT_VERSION):
            raise TrainingError(
                f"{folder} holds a run of format version {version!r}, and this Foredraft resumes "
                f"{migration.OLD_VERSION} and {RUN_FORMAT_VERSION}; use another --out{self._way_to_go_on()}"
            )
        return stored

    def _compare(self, stored: Mapping[str, Any]) -> None:
        if not stored:
            return
        differences = {key: _as_flag(key, stored.get(key)) for key in self._options} | {"prompts": "on other prompts"}
        wanted = {**self._options, **self._digests}
        for key, difference in differences.items():
            if json.dumps(stored.get(key), sort_keys=True) != json.dumps(wanted[key], sort_keys=True):
                raise TrainingError(f"{self.state} holds a run {difference}; repeat its command, or use another --out")
        if (weights := self._digests.get("weights")) and stored.get("weights", weights) != weights:
            raise TrainingError(
                f"the model's weights have changed since the run in {self.state} began; put them back, or use another "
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
                f"cannot read or write {self.out} or {self.home} ({error}); fix that, and the same command resumes"
            ) from error


def _is_unused(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))


def _as_flag(name: str, value: object) -> str:
    if not value:
        return f"without {flag(name)}"
    if value is True:
        return f"with {flag(name)}"
    return f"with {flag(name)} {json.dumps(value) if isinstance(value, dict) else value}"
