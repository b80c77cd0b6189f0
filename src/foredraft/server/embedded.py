"""A server on a free local port for the length of a `with` block."""

import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from foredraft.core.errors import ForedraftError

ANNOUNCEMENT = "Serving at "


@dataclass(frozen=True)
class Embedded:
    url: str
    api_key: str
    process: subprocess.Popen[str]
    log: list[str]  # its standard error, line by line


@contextmanager
def embedded_server(arguments: Sequence[str]) -> Iterator[Embedded]:
    """`arguments` are those of `foredraft serve`."""
    key, log = secrets.token_urlsafe(), list[str]()
    command = [sys.executable, "-P", "-m", "foredraft", "serve", "--port", "0", "--stop-with-stdin", *arguments]
    environment = os.environ | {"FOREDRAFT_API_KEY": key, "FOREDRAFT_IDLE_LEARNING": "0"}  # it is there to be timed
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stdin is not None
        assert process.stderr is not None
        reader = threading.Thread(target=log.extend, args=(process.stderr,), daemon=True)
        try:
            for line in process.stderr:
                if line.startswith(ANNOUNCEMENT):
                    break
                log.append(line)
            else:
                raise ForedraftError(log[-1].removeprefix("error: ") if log else "the server ended without a word")
            reader.start()
            yield Embedded(line.removeprefix(ANNOUNCEMENT).strip(), key, process, log)
        finally:
            process.stdin.close()
            process.wait()
            if reader.is_alive():
                reader.join()
