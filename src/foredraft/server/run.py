"""The server's life: listen, load, serve, drain."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress

from foredraft.core.config import EngineConfig
from foredraft.core.model_names import served_name
from foredraft.server.api.app import create_app
from foredraft.server.api.connections import HttpServer, listen
from foredraft.server.errors import ApiError
from foredraft.server.process.child import EngineProcess
from foredraft.server.process.link import EngineLink
from foredraft.server.replicas.deployments import deployed
from foredraft.server.settings import ServerConfig

_LAST_WRITES_SECONDS = 2
_STOPPING = "the server is shutting down"


def serve(engine: EngineConfig, config: ServerConfig, announce: Callable[[str], None]) -> None:
    """Returns after a drain. `announce` gets the server's URL once the model is loaded."""
    replicated = config.replicas > 1 or config.ray_address is not None
    engines = deployed(engine, config) if replicated else nullcontext([EngineProcess(engine)])
    with listen(config) as listener, engines as channels:
        link = EngineLink(channels, config.max_waiting_requests, restarts=replicated)
        model = config.served_model_name or served_name(engine.model)
        host, port = f"[{config.host}]" if ":" in config.host else config.host, listener.getsockname()[1]
        asyncio.run(_serve(link, model, config, listener, lambda: announce(f"http://{host}:{port}")))


async def _serve(
    link: EngineLink, model: str, config: ServerConfig, listener: socket.socket, announce: Callable[[], None]
) -> None:
    app, loop = create_app(link, config, model), asyncio.get_running_loop()
    server = HttpServer(app, config, listener)

    def abort() -> None:
        reason = link.refusal or ApiError(_STOPPING, status=503)
        link.shut(reason)
        app.state.uploads.shut(reason)
        server.should_exit = True
        loop.call_later(_LAST_WRITES_SECONDS, server.cut_off)

    def drain() -> None:
        """Open requests may finish. A second signal ends them at once."""
        loop.call_later(0 if server.should_exit else config.drain_seconds, abort)
        link.refusal, server.should_exit = ApiError(_STOPPING, status=503), True
        app.state.uploads.shut(link.refusal)  # they would be refused as soon as they were whole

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
        await server.serve(sockets=[])
    finally:
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
