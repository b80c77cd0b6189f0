"""Answers that take a measurement or the network, kept on disk."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from foredraft.core.cache_entries import CacheEntry, Kind, digest
from foredraft.core.config import Name

_FORMAT_VERSION = 2
_FILE = "answer.json"


def remembered(question: object, ask: Callable[[], Any], model: Name = "") -> Any:
    """`question` is all that the answer depends on. Both are JSON. What is missing or damaged is asked again."""
    entry = CacheEntry(Kind.ANSWER, [_FORMAT_VERSION, question], model)
    entry.use()
    with suppress(OSError, ValueError, TypeError):
        answer, check = json.loads((entry.path / _FILE).read_bytes())
        if check == digest(answer):
            return answer
    answer = ask()
    with suppress(OSError), entry.writing(_FILE) as temporary:  # otherwise the next start is slower, and no more
        temporary.write_text(json.dumps([answer, digest(answer)]))
    return answer
