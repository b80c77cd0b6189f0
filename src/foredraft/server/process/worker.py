"""The engine's process."""

import gc
import logging
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

from foredraft.core.errors import ForedraftError
from foredraft.core.imports import importing_engine
from foredraft.core.processes import Parent
from foredraft.core.standard_error import never_wait_for_reader

# A pass that is too large to be replayed takes the interpreter's lock back after each of hundreds of kernels. At
# Python's usual 5 ms, a preparation that holds it would add a second to the pass.
_SWITCH_SECONDS = 5e-5


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a signal to the whole group must not cut the front's drain short
        signal.signal(number, signal.SIG_IGN)
    sys.setswitchinterval(_SWITCH_SECONDS)
    never_wait_for_reader()  # the front's lines may have filled the pipe that a library's warning goes to
    front = Parent(Connection.recv)
    logger = logging.getLogger("foredraft")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Forwarder(front.send))

    config, cache_share = front.inbox.get()
    with importing_engine(config.model):
        from foredraft.engine.loading import load
        from foredraft.server.process.loop import EngineLoop

    try:
        loaded = load(config)
        # Loading leaves many objects too, and every full collection would stop all replies to visit them.
        gc.collect()
        gc.freeze()
        EngineLoop(loaded, cache_share, front.inbox, front.send).run()
    except ForedraftError as error:
        front.send(error)


class _Forwarder(logging.Handler):
    """The front owns the terminal."""

    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(logging.makeLogRecord({"name": record.name, "levelno": record.levelno, "msg": self.format(record)}))


if __name__ == "__main__":
    main()
