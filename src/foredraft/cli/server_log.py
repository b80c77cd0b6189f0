"""What a server writes to standard error, and how much of it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Literal

from foredraft.cli import terminal

LogLevel = Literal["debug", "info", "warning", "error"]


class _RequestHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        time = datetime.fromtimestamp(record.created, UTC)
        terminal.note(f"time={time:%Y-%m-%dT%H:%M:%SZ} level={record.levelname.lower()} {record.getMessage()}")


@contextmanager
def showing_requests(level: LogLevel) -> Iterator[None]:
    """The level is also set on the notes' handler, since the engine's records pass no logger's level on their way."""
    requests, handler = logging.getLogger("foredraft.server.api.access_log"), _RequestHandler()
    gates: list[logging.Logger | logging.Handler] = [requests, *logging.getLogger("foredraft").handlers]
    levels = {each: each.level for each in gates}
    for each in gates:
        each.setLevel(level.upper())
    requests.addHandler(handler)
    requests.propagate = False
    try:
        yield
    finally:
        requests.propagate = True
        requests.removeHandler(handler)
        for each, earlier in levels.items():
            each.setLevel(earlier)
