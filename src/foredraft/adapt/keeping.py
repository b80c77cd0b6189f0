"""Under `--keep-learned`: what was learned from each salt, and what waits to be, in a folder of the cache."""

import fcntl
import json
import os
import shutil
import weakref
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from foredraft.adapt.pieces import Pieces, in_background
from foredraft.adapt.rounds import Checkpoint
from foredraft.adapt.samples import load_groups, save_groups
from foredraft.adapt.traffic import Served, Tally, Traffic
from foredraft.core.cache_entries import CacheEntry, Kind, digest, listed_name
from foredraft.core.errors import TrainingError
from foredraft.core.files import remove_unfinished, write_json

_VERSION = 1
_MOST_SALTS = 4  # or a client that keeps changing its salt would fill the disk
_SALT_FILE = "salt.json"
_TALLY_FILE = "tally.json"
_WEIGHTS_FILE = "weights.safetensors"
_NOTED = ("prompt_hash", "num_prompt_tokens", "number")  # of a reply
_DAMAGE = (OSError, TrainingError, ValueError, KeyError, TypeError)


class Keeping:
    """Of several processes the first writes, and the others only read. It raises `OSError`."""

    def __init__(self, model: str, origin: object) -> None:
        """`origin` is JSON that tells the weights which learning goes on from, and the model's adapter."""
        self._entry = CacheEntry(Kind.TABLE, ["tuned", _VERSION, listed_name(model), origin], model, "learned weights")
        lock = os.open(self._entry.create() / "writing.lock", os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, lock)
        self._writes = took(lock)

    def latest_salt(self) -> bytes | None:
        with suppress(*_DAMAGE, IndexError):
            return bytes.fromhex(json.loads((self._folders()[-1] / _SALT_FILE).read_bytes()))
        return None

    def of(self, salt: bytes) -> "Kept":
        folder = self._entry.path / digest(salt.hex())
        if self._writes:
            folder.mkdir(exist_ok=True)
            for left in folder.glob(".*.partial"):
                remove_unfinished(left)
            write_json(folder / _SALT_FILE, salt.hex())
            for old in [each for each in self._folders() if each != folder][: 1 - _MOST_SALTS]:
                shutil.rmtree(old)
        return Kept(folder, writes=self._writes)

    def _folders(self) -> list[Path]:
        """The least recently used first."""
        return sorted(filter(Path.is_dir, self._entry.path.iterdir()), key=lambda path: path.stat().st_mtime_ns)


class Kept:
    """One salt's. Each file is replaced whole, and one that is damaged counts as missing."""

    def __init__(self, folder: Path, *, writes: bool) -> None:
        self._folder = folder
        self._writes = writes
        self._num_wins = 0
        self._tally = Tally()  # as the folder has it

    @property
    def checkpoint(self) -> Checkpoint | None:
        return Checkpoint(self._folder / "round.safetensors", str(self._num_wins)) if self._writes else None

    def read_weights(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor] | None:
        with suppress(*_DAMAGE):
            groups, note = load_groups(self._folder / _WEIGHTS_FILE)
            if {name: tuple(tensor.shape) for name, tensor in groups["weights"].items()} == shapes:
                self._num_wins = int(note)
                return groups["weights"]
        return None

    def read_traffic(self, traffic: Traffic) -> Pieces[None]:
        replies = []
        for path in sorted(self._folder.glob("reply-*.safetensors")):
            try:
                groups, note = load_groups(path)
                reply = groups["reply"]
                replies.append(Served(tokens=reply["tokens"], states=reply["states"], **json.loads(note)))
            except _DAMAGE:
                if self._writes:  # a later reply may get its number
                    path.unlink(missing_ok=True)
            yield
        with suppress(*_DAMAGE):
            self._tally = Tally(**json.loads((self._folder / _TALLY_FILE).read_bytes()))
        traffic.restore(replies, replace(self._tally))

    def lags(self, traffic: Traffic) -> bool:
        return self._writes and self._tally != traffic.tally

    def write_traffic(self, traffic: Traffic) -> Pieces[None]:
        while self.lags(traffic):
            tally = replace(traffic.tally)
            yield from in_background(partial(self._write_traffic, list(traffic.replies), tally))
            self._tally = tally

    def end_round(self, won: dict[str, Tensor] | None) -> Pieces[None]:
        if not (checkpoint := self.checkpoint):
            return
        if won:
            self._num_wins += 1
            path = self._folder / _WEIGHTS_FILE
            yield from in_background(partial(save_groups, path, {"weights": won}, str(self._num_wins)))
        checkpoint.path.unlink(missing_ok=True)

    def _write_traffic(self, replies: list[Served], tally: Tally) -> None:
        by_path = {self._folder / f"reply-{reply.number:09}.safetensors": reply for reply in replies}
        for path in set(self._folder.glob("reply-*.safetensors")) - by_path.keys():
            path.unlink()
        for path, reply in by_path.items():
            if not path.exists():
                note = json.dumps({name: getattr(reply, name) for name in _NOTED})
                save_groups(path, {"reply": {"tokens": reply.tokens, "states": reply.states}}, note)
        write_json(self._folder / _TALLY_FILE, asdict(tally))


def took(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
