"""A job's records, read once and kept on disk, so that a pipe serves too and a file may change while the job runs."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import IO

from foredraft.prompts.rows import Row

MOST_COLUMNS = 16_384  # a spreadsheet's


class Spool:
    def __init__(self, rows: Iterable[Row], file: IO[bytes]) -> None:
        self._file = file
        self.count = 0
        self.has_requests = False  # in OpenAI's batch format
        self.columns: dict[str, None] = {}  # in the order in which they came; it stops growing past MOST_COLUMNS
        digest = hashlib.sha256()
        for row in rows:
            content = json.dumps(row[1:]).encode()
            digest.update(content)
            file.write(b"[%b,%b]\n" % (json.dumps(row.origin).encode(), content))
            self.count += 1
            self.has_requests |= bool(row.url)
            if len(self.columns) <= MOST_COLUMNS:
                self.columns.update(dict.fromkeys(row.columns))
        file.flush()
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        for line in self._file:
            origin, rest = json.loads(line)
            yield Row(origin, *rest)
