"""Writing files so that an interruption leaves the old content or the new, never a part."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
