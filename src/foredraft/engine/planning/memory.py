"""What a planner has learned, kept on disk for later runs. It is only costs and counts, and a wrong one is outgrown."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path

from foredraft.core.cache_entries import CacheEntry, Kind, digest
from foredraft.core.config import Name
from foredraft.engine.planning.planner import Planner

_FILE = "plan.json"
_LEAST_NEW_STEPS, _MOST_NEW_STEPS = 8, 4096


class PlanMemory:
    def __init__(self, planner: Planner, setting: object, model: Name) -> None:
        """The planner, a new one, starts from what was kept. `setting` is JSON: all that its costs depend on."""
        self._planner = planner
        self._entry = CacheEntry(Kind.PLAN, [setting, _own_code()], model)
        self._kept_at = 0  # in steps
        self._entry.use()
        with suppress(OSError, ValueError, TypeError, RecursionError):
            kept, check = json.loads((self._entry.path / _FILE).read_bytes())
            if check == digest(kept):
                planner.recall(kept)

    def keep_if_due(self) -> None:
        """Less and less often. A program may end at any time, so nothing waits for its end."""
        num_steps = self._planner.num_steps
        if num_steps - self._kept_at < min(max(self._kept_at // 2, _LEAST_NEW_STEPS), _MOST_NEW_STEPS):
            return
        self._kept_at = num_steps
        kept = self._planner.as_json()
        with suppress(OSError, ValueError), self._entry.writing(_FILE) as temporary:
            temporary.write_text(json.dumps([kept, digest(kept)], allow_nan=False))


@cache
def _own_code() -> str:
    """It is the file's version, and one that nobody can forget to raise."""
    return digest([path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))])
