"""Writing files so that an interruption leaves the old content or the new, never a part; and telling a change."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2  # FAT's
_PIECES = 16
_PIECE_BYTES = 4096


def cache_folder() -> Path:
    if own := os.environ.get("FOREDRAFT_CACHE"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "foredraft"


@contextmanager
def replacing(path: Path, *, contended: bool = False, mode: int = 0o666) -> Iterator[Path]:
    """Yields a temporary path to write, which takes the place of `path` if the block ends well.

    It lies in a folder of its own, which also catches the temporary files of the library that writes it. Unless other
    processes may write the file too, the folder's name is fixed, so that kills leave no growing litter.
    """
    mark = f".{uuid.uuid4().hex}" if contended else ""
    folder = path.with_name(f".{path.name}{mark}.partial")
    temporary = folder / path.name
    try:
        remove_unfinished(folder)
        folder.mkdir()
        temporary.touch(mode)
        usual_mode = temporary.stat().st_mode  # safetensors makes its files private
        yield temporary
        temporary.chmod(usual_mode)
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        remove_unfinished(folder)


def remove_unfinished(path: Path) -> None:
    """What a kill during `replacing` left. In a stored training run it may be a plain file."""
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def stamps(paths: Iterable[Path]) -> list[list[object]]:
    """JSON that differs after any later change to these files, and costs almost no reading. It raises `OSError`."""
    return [_stamp(path) for path in paths]


def _stamp(path: Path) -> list[object]:
    """Tools restore the time of modification, but none can set the time of the last change.

    The pieces are for file systems that keep no such time, such as an image's or a bucket's.
    """
    changed = path.stat().st_ctime_ns
    tick = _FINE_TICK_SECONDS if changed % 10**9 else _COARSE_TICK_SECONDS
    if abs(time.time() - changed / 1e9) < tick:
        time.sleep(tick)  # a second write within one tick of the clock would leave the times as they are
    pieces = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        for number in range(_PIECES):
            pieces.update(os.pread(file.fileno(), _PIECE_BYTES, status.st_size * number // _PIECES))
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, pieces.hexdigest()]
