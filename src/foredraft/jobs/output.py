"""A job's output file, and beside it the ledger that lets any run go on where another was killed.

A result is committed to the ledger first, appended to the output when its turn comes, and only then struck off. So the
output is always what the ledger has counted and a beginning of what it still holds. Any other file is not ours.
"""

import fcntl
import json
import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from foredraft.core.errors import JobError

_APPLICATION = int.from_bytes(b"fdjb")
_VERSION = 1
_CHUNK_BYTES = 1 << 20
_TABLES = f"""
    BEGIN;
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {_VERSION};
    CREATE TABLE IF NOT EXISTS job (only INTEGER PRIMARY KEY, state TEXT);
    CREATE TABLE IF NOT EXISTS waiting (place INTEGER PRIMARY KEY, content BLOB, has_failed INTEGER);
    COMMIT;
"""


class Result(NamedTuple):
    place: int  # of its record in the job
    content: bytes
    has_failed: bool


@dataclass
class _State:
    identity: dict[str, str] = field(default_factory=dict)
    num_written: int = 0
    num_failed: int = 0
    size: int = 0
    checksum: int = 0


class Output:
    def __init__(self, path: Path, file: BinaryIO, stack: ExitStack) -> None:
        self._path = path
        self._file = file
        self._stack = stack
        self._ledger_path = Path(f"{os.path.realpath(path)}.job")
        self._state = _State()
        self._is_empty = not os.fstat(file.fileno()).st_size
        self._ledger: sqlite3.Connection
        self._has_ledger = self._ledger_path.exists()
        if self._has_ledger:
            self._open_ledger()
        if not (self._is_empty or self._state.identity):
            raise self._refusal(f"exists, and no {self._ledger_path.name} beside it shows that this job wrote it")

    @property
    def num_failed(self) -> int:
        return self._state.num_failed

    @property
    def num_done(self) -> int:
        return self._state.num_written + int(self._ledger.execute("SELECT count(*) FROM waiting").fetchone()[0])

    def has(self, place: int) -> bool:
        return place < self._state.num_written or self._waiting(place) is not None

    def check(self, identity: Mapping[str, str]) -> None:
        """A part of the identity will do, so that most refusals need not wait for the model."""
        differing = [name for name, value in identity.items() if self._state.identity.get(name) != value]
        if differing and not self._is_empty:
            raise self._refusal(f"is from another job, which differs in {', '.join(differing)}")

    def begin(self, identity: Mapping[str, str]) -> None:
        self.check(identity)
        if not self._has_ledger:
            self._open_ledger()
        self._ledger.execute("PRAGMA journal_mode = WAL")
        self._ledger.executescript(_TABLES)
        if self._is_empty and (self._state.size or self._state.identity != identity):  # the output was removed
            self._state = _State(dict(identity))
            with self._ledger:
                self._ledger.execute("DELETE FROM waiting")
                self._store_state()
        self._verify()
        self._write_due()

    def add(self, results: Sequence[Result]) -> None:
        with self._ledger:
            self._ledger.executemany("INSERT INTO waiting VALUES (?, ?, ?)", results)
        status = os.fstat(self._file.fileno())  # the lock keeps out only other runs, not an editor or a shell
        if not status.st_nlink or status.st_size != self._state.size:
            raise JobError(f"{self._path} was changed or removed while the job ran; undo that, or start again")
        self._write_due()

    def _open_ledger(self) -> None:
        self._ledger = self._stack.enter_context(closing(sqlite3.connect(self._ledger_path, timeout=0)))
        self._ledger.execute("PRAGMA locking_mode = EXCLUSIVE")  # which needs no shared memory, so NFS will do
        application, version, num_changes = (
            self._ledger.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "schema_version")
        )
        if not (application or num_changes):
            return
        if application != _APPLICATION:
            raise JobError(f"{self._ledger_path} is another program's; use another --out")
        if version != _VERSION:
            raise JobError(f"{self._ledger_path} has format version {version}; resume with the Foredraft that wrote it")
        if stored := self._ledger.execute("SELECT state FROM job").fetchone():
            self._state = _State(**json.loads(stored[0]))

    def _verify(self) -> None:
        self._file.seek(0)
        checksum, left = 0, self._state.size
        while chunk := self._file.read(min(left, _CHUNK_BYTES)):
            checksum, left = zlib.crc32(chunk, checksum), left - len(chunk)
        is_intact = not left and checksum == self._state.checksum
        for result in self._due():
            is_intact &= result.content.startswith(self._file.read(len(result.content)))
        if not is_intact or self._file.read(1):
            raise self._refusal("was changed after the job wrote it")

    def _write_due(self) -> None:
        state, before = self._state, self._state.num_written
        size = self._file.seek(0, os.SEEK_END)
        for result in self._due():
            self._file.write(result.content[max(0, size - state.size) :])  # a killed run may have written some
            state.num_written += 1
            state.num_failed += result.has_failed
            state.size += len(result.content)
            state.checksum = zlib.crc32(result.content, state.checksum)
        if state.num_written > before:
            self._file.flush()
            os.fsync(self._file.fileno())
            with self._ledger:
                self._ledger.execute("DELETE FROM waiting WHERE place < ?", [state.num_written])
                self._store_state()

    def _due(self) -> Iterator[Result]:
        place = self._state.num_written
        while result := self._waiting(place):
            yield result
            place += 1

    def _waiting(self, place: int) -> Result | None:
        found = self._ledger.execute("SELECT * FROM waiting WHERE place = ?", [place]).fetchone()
        return Result(*found) if found else None

    def _store_state(self) -> None:
        self._ledger.execute("REPLACE INTO job VALUES (0, ?)", [json.dumps(asdict(self._state))])

    def _refusal(self, reason: str) -> JobError:
        return JobError(f"{self._path} {reason}; use another --out, or remove that file to start again")


@contextmanager
def claimed(path: Path) -> Iterator[Output]:
    """No other run can have it within the block. A file that was made here and stayed empty is removed."""
    if str(path) == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise JobError(f"--out needs a regular file, which {path} is not; for standard output use --json instead")
    is_new = not os.path.lexists(path)
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("a+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(file.fileno()).st_nlink:  # its last holder has just removed it
                raise BlockingIOError
            try:
                yield Output(path, file, stack)
            finally:
                status = os.fstat(file.fileno())
                if is_new and status.st_nlink and not status.st_size:
                    path.unlink(missing_ok=True)
    except BlockingIOError:
        raise JobError(f"another run is writing {path}; wait for it, or use another --out") from None
    except OSError as error:
        raise JobError(f"the job for {path} cannot go on: {error}; mend that, and run the command again") from error
    except sqlite3.Error as error:
        raise JobError(f"{path}.job cannot be used: {error}; mend that, or use another --out") from error
