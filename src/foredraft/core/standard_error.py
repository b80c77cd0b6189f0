"""A server's standard error. Whoever started the server may never read it, and a full pipe must not stop a request."""

import atexit
import io
import os
import queue
import select
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_MOST_WAITING = 10_000  # writes, which are mostly single lines
_LAST_SECONDS = 1


def never_wait_for_reader() -> None:
    """For the rest of the process, since its last words could block it too. A shared pipe must stay blocking."""
    file = QueuedFile(2)
    sys.stderr = io.TextIOWrapper(io.BufferedWriter(file), sys.stderr.encoding, "backslashreplace", line_buffering=True)
    atexit.register(file.finish)


class QueuedFile(io.FileIO):
    """A thread writes in its callers' stead. What finds the queue full is dropped, and counted."""

    def __init__(self, number: int, most_waiting: int = _MOST_WAITING) -> None:
        super().__init__(number, "w", closefd=False)
        self._number = number
        self._most_waiting = most_waiting
        self._waiting = queue.SimpleQueue[bytes | None]()
        self._num_dropped = 0
        self._writer = threading.Thread(target=self._write_waiting, daemon=True)
        self._writer.start()

    def write(self, content: "ReadableBuffer", /) -> int:
        text = bytes(content)
        if self._waiting.qsize() < self._most_waiting:
            self._tell_of_dropped()
            self._waiting.put(text)
        else:
            self._num_dropped += text.count(b"\n")
        return len(text)

    def finish(self) -> None:
        """Gives the reader a moment for what still waits."""
        self._tell_of_dropped()
        self._waiting.put(None)
        self._writer.join(_LAST_SECONDS)

    def _tell_of_dropped(self) -> None:
        if self._num_dropped:
            self._waiting.put(b"warning: standard error was not read; lines dropped: %d\n" % self._num_dropped)
            self._num_dropped = 0

    def _write_waiting(self) -> None:
        for text in iter(self._waiting.get, None):
            with suppress(OSError):  # the reader is gone, or the disk is full
                while text:
                    select.select([], [self._number], [])  # a parent may have made it non-blocking
                    text = text[os.write(self._number, text) :]
