"""What the cache keeps for one model, in all of its quantisations: a fitted drafter, and where the user's own lie."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.core.cache_entries import CacheEntry, Kind
from foredraft.core.files import cache_folder
from foredraft.drafters.fingerprint import Fingerprint, shape_of
from foredraft.target.decoder import Target
from foredraft.target.spec import TargetSpec

RUN_ID_FILE = ".run-id"
"""In a trained drafter's folder. It names the run, so another drafter at the same path is not taken for that one."""

_VERSION = 1
_FINGERPRINT_FILE = f"fingerprint-{_VERSION}.json"
_TRAINED_FILE = "trained.json"


class Shelf:
    def __init__(self, fingerprint: Fingerprint, model: str) -> None:
        self.fingerprint = fingerprint
        self._entry = CacheEntry(Kind.DRAFTER, [_VERSION, asdict(fingerprint)], model, "for --drafter auto")
        self._entry.use()
        self.path = self._entry.path
        self.fitted = self.path / "fitted"  # a drafter's folder, once it has a config

    @classmethod
    def of(cls, target: Target, tokenizer: Tokenizer) -> "Shelf":
        """The model's own, which is not on the disk before something is put on it."""
        own = Fingerprint.of(target, tokenizer)
        matching = filter(own.matches, known_models(target.spec))
        return cls(min(matching, key=own.distance, default=own), target.spec.name)

    @property
    def has_fitted(self) -> bool:
        return (self.fitted / "config.json").is_file()

    def create(self) -> Path:
        """It raises `OSError`."""
        with self._entry.writing(_FINGERPRINT_FILE) as temporary:
            temporary.write_text(json.dumps(asdict(self.fingerprint)))
        return self.path

    def trained(self) -> list[Path]:
        """The user's drafters that are still where they were written, the newest first."""
        with suppress(OSError, ValueError, TypeError):
            noted = json.loads((self.path / _TRAINED_FILE).read_bytes())
            return [Path(folder) for folder, run_id in noted if _run_id(Path(folder)) == run_id]
        return []

    def remember(self, drafter: Path) -> None:
        """It raises `OSError`."""
        folders = dict.fromkeys([drafter.resolve(), *self.trained()])
        self.create()
        with self._entry.writing(_TRAINED_FILE) as temporary:
            temporary.write_text(json.dumps([(str(folder), _run_id(folder) or "") for folder in folders]))


def known_models(spec: TargetSpec) -> list[Fingerprint]:
    """Those of this shape that have a shelf."""
    found = []
    for path in sorted((cache_folder() / Kind.DRAFTER.value).glob(f"*/{_FINGERPRINT_FILE}")):
        with suppress(OSError, ValueError, TypeError):
            if (fingerprint := Fingerprint(**json.loads(path.read_bytes()))).shape == shape_of(spec):
                found.append(fingerprint)
    return found


def _run_id(drafter: Path) -> str | None:
    with suppress(OSError, ValueError):
        return (drafter / RUN_ID_FILE).read_text(encoding="utf-8").strip()
    return None
