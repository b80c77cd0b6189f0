"""The server's life: listen, load, serve, drain."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import uvicorn

from foredraft.config import EngineConfig
from foredraft.errors import OptionError
from foredraft.server.app import create_app
from foredraft.server.errors import ApiError
from foredraft.server.link import EngineLink
from foredraft.server.process import EngineProcess
from foredraft.server.replicas import deployed
from foredraft.server.settings import ServerConfig

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, or they would send on one that is being closed
_LAST_WRITES_SECONDS = 2
_STOPPING = "the server is shutting down"


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's own handling ends by dying of the signal."""
        yield


def serve(engine: EngineConfig, config: ServerConfig, announce: Callable[[str], None]) -> None:
    """Returns after a drain. `announce` gets the server's URL once the model is loaded."""
    replicated = config.replicas > 1 or config.ray_address is not None
    engines = deployed(engine, config) if replicated else nullcontext([EngineProcess(engine)])
    with _listen(config) as listener, engines as channels:
        link = EngineLink(channels, config.max_waiting_requests, restarts=replicated)
        model = config.served_model_name or os.fspath(engine.model)
        host, port = f"[{config.host}]" if ":" in config.host else config.host, listener.getsockname()[1]
        asyncio.run(_serve(link, model, config, listener, lambda: announce(f"http://{host}:{port}")))


def _listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise OptionError(
            f"cannot listen on {config.host} port {config.port} ({error}); change --host or --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


async def _serve(
    link: EngineLink, model: str, config: ServerConfig, listener: socket.socket, announce: Callable[[], None]
) -> None:
    app, loop = create_app(link, config, model), asyncio.get_running_loop()
    server = _Server(
        uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS)
    )

    def abort() -> None:
        link.shut(link.refusal or ApiError(_STOPPING, status=503))
        server.should_exit = True
        loop.call_later(_LAST_WRITES_SECONDS, setattr, server, "force_exit", True)

    def drain() -> None:
        """Open requests may finish. A second signal ends them at once."""
        loop.call_later(0 if server.should_exit else config.drain_seconds, abort)
        link.refusal, server.should_exit = ApiError(_STOPPING, status=503), True

    def orphaned() -> None:
        loop.remove_reader(sys.stdin)
        abort()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, drain)
    if config.stop_with_stdin:
        loop.add_reader(sys.stdin, orphaned)
    running = asyncio.create_task(link.run(announce))
    running.add_done_callback(lambda _: abort())
    try:
        await server.serve([listener])
    finally:
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
