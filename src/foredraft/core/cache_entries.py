"""What Foredraft keeps on disk between runs. An entry is a folder, `KIND/DIGEST`, with a label that marks it as ours.

A process that uses an entry holds a shared lock on the label, and whoever removes one needs that lock alone. So a
label is never replaced.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from foredraft.core.config import Name
from foredraft.core.errors import OptionError
from foredraft.core.files import cache_folder, replacing

LIMIT_VARIABLE = "FOREDRAFT_CACHE_GB"
DEFAULT_LIMIT_GB = 50

_LABEL = "foredraft-entry.json"
_DIGEST_LENGTH = 24
_DIGEST = re.compile(rf"[0-9a-f]{{{_DIGEST_LENGTH}}}")


class Kind(Enum):
    WEIGHTS = "weights"
    TOKENIZER = "tokenizers"
    OPENING = "openings"
    ANSWER = "answers"
    PLAN = "plans"
    DRAFTER = "drafters"
    TABLE = "tables"

    @property
    def is_learned(self) -> bool:
        """Such an entry may hold users' text, so only its owner reads it. No start rebuilds it, so no limit ends it."""
        return self in (Kind.DRAFTER, Kind.TABLE)


class CacheEntry:
    """Any of its files may be missing at any time. From `use` or `create` on, it stays for as long as this object."""

    def __init__(self, kind: Kind, key: object, model: Name, detail: str = "") -> None:
        """`key` is JSON: all that decides the content, with a version. `model` and `detail` are only for the list."""
        self.kind = kind
        self.path = cache_folder() / kind.value / digest(key)
        self._label = {"model": listed_name(model), "detail": detail}
        self._mode = 0o700 if kind.is_learned else 0o777
        self._release: weakref.finalize[[int], CacheEntry] | None = None

    def use(self) -> bool:
        """Whether it exists. Call this before reading its files."""
        try:
            self._hold(os.open(self.path / _LABEL, os.O_RDONLY))
        except OSError:
            return False
        return True

    def create(self) -> Path:
        """Its folder, made if need be. It raises `OSError`."""
        while True:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.mkdir(self._mode, exist_ok=True)
            label = os.open(self.path / _LABEL, os.O_RDWR | os.O_CREAT, self._mode & 0o666)
            self._hold(label)
            if (self.path / _LABEL).exists():  # unless it was removed while we waited for the lock
                break
        if not os.fstat(label).st_size:
            os.write(label, json.dumps(self._label).encode())
        return self.path

    @contextmanager
    def writing(self, filename: str) -> Iterator[Path]:
        """Yields a temporary path, which becomes that file if the block ends well. It raises `OSError`."""
        with replacing(self.create() / filename, contended=True, mode=self._mode & 0o666) as temporary:
            yield temporary
        if not self.kind.is_learned:
            make_room(0)

    def release(self) -> None:
        if self._release:
            self._release()

    def _hold(self, label: int) -> None:
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(label, fcntl.LOCK_SH)
        _mark_used(label)
        self.release()
        self._release = weakref.finalize(self, _let_go, label)


@dataclass(frozen=True)
class Listed:
    kind: Kind
    path: Path
    model: str  # empty for what belongs to none
    detail: str
    num_bytes: int
    used_at: float

    def is_in_use(self) -> bool:
        with suppress(OSError), self._alone() as alone:
            return not alone
        return False

    def remove(self) -> bool:
        """False if it is in use. It raises `OSError`. The label goes last, so that what a kill leaves is listed."""
        with suppress(FileNotFoundError), self._alone() as alone:
            if not alone:
                return False
            for path in self.path.iterdir():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                elif path.name != _LABEL:
                    path.unlink()
            (self.path / _LABEL).unlink()
        with suppress(OSError):  # another process has begun it again
            self.path.rmdir()
        return True

    @contextmanager
    def _alone(self) -> Iterator[bool]:
        with (self.path / _LABEL).open("r+b") as label:
            alone = True
            try:
                fcntl.flock(label, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                alone = not isinstance(error, BlockingIOError)
            yield alone


def listed_entries() -> list[Listed]:
    """The least recently used first. `FOREDRAFT_CACHE` may be a folder that holds other things too."""
    found = []
    for kind in Kind:
        with suppress(OSError):
            for path in (cache_folder() / kind.value).iterdir():
                if _DIGEST.fullmatch(path.name) and not path.is_symlink():
                    with suppress(OSError):
                        found.append(_listed(kind, path))
    return sorted(found, key=lambda entry: entry.used_at)


def make_room(num_bytes: int) -> bool:
    """Whether that many more fit under the limit. What can be rebuilt is removed for them only if they then do."""
    entries = [entry for entry in listed_entries() if not entry.kind.is_learned]
    excess = sum(entry.num_bytes for entry in entries) + num_bytes - limit_bytes()
    if excess <= 0:
        return True
    idle = [entry for entry in entries if not entry.is_in_use()]
    if num_bytes and sum(entry.num_bytes for entry in idle) < excess:
        return False
    for entry in idle:
        with suppress(OSError):
            if excess > 0 and entry.remove():
                excess -= entry.num_bytes
    return excess <= 0


def limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError, OverflowError):
        if (limit := round(float(text) * 1e9)) >= 0:
            return limit
    raise OptionError(f"{LIMIT_VARIABLE} must be a number of gigabytes, such as {DEFAULT_LIMIT_GB}, not {text!r}")


def listed_name(model: Name) -> str:
    """One for all the ways to spell a path."""
    path = os.path.expanduser(model)
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(model)


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:_DIGEST_LENGTH]


def folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _mark_used(label: int) -> None:
    with suppress(OSError):  # the cache may be read-only
        os.utime(label)


def _let_go(label: int) -> None:
    _mark_used(label)  # a server may have run for months
    os.close(label)


def _listed(kind: Kind, path: Path) -> Listed:
    used_at = (path / _LABEL).stat().st_mtime
    model = detail = ""
    with suppress(ValueError, TypeError, KeyError):
        label = json.loads((path / _LABEL).read_bytes())
        model, detail = str(label["model"]), str(label["detail"])
    return Listed(kind, path, model, detail, folder_bytes(path), used_at)
