"""The server's front on a thread of this process, before an engine that only notes what reaches it."""

import asyncio
import socket
import threading
from contextlib import contextmanager, suppress

import httpx2

from foredraft.chat.formats.hermes import Hermes
from foredraft.chat.thinking import Thinking
from foredraft.server.api.app import create_app
from foredraft.server.api.connections import HttpServer, listen
from foredraft.server.errors import ApiError
from foredraft.server.process.link import EngineLink
from foredraft.server.process.traffic import Ready
from foredraft.server.settings import ServerConfig
from foredraft.tasks.outputs import Accepted, Output, Scored, Step
from foredraft.tasks.task import Detokenize, Generate

REACHED_THE_ENGINE = 418
CONTEXT = 1 << 20


class NotingEngine:
    """Detokenizes `[n]` to n letters, and refuses the rest. Unless it `answers`, it leaves every task open.

    With a `script`, it takes a generation, and writes a piece in each step. The script's last item is the finish reason
    or an error, and without either the reply stays open.
    """

    def __init__(self, answers=True):
        self.tasks, self.cancelled, self.answers = [], [], answers
        self.outbox = asyncio.Queue()
        self.script = None

    async def messages(self):
        yield Ready(max_model_len=CONTEXT, max_num_seqs=32, drafter=None, draft_tokens=0)
        while True:
            yield await self.outbox.get(), None

    def send(self, message):
        id, task = message
        if task is None:
            self.cancelled.append(id)
            return
        self.tasks.append(task)
        if isinstance(task, Detokenize):
            self.outbox.put_nowait([(id, "a" * task.tokens[0])])
        elif isinstance(task, Generate) and self.script is not None:
            self.job_id, self._loop = id, asyncio.get_running_loop()
            accepted = Accepted(prompt_tokens=[[1] * 40], echoed=[], thinking=Thinking.POSSIBLE, format=Hermes())
            self.outbox.put_nowait([(id, accepted), *self._steps(self.script)])
        elif self.answers:
            self.outbox.put_nowait([(id, ApiError("noted", status=REACHED_THE_ENGINE))])

    def go_on(self, *script):
        """With the latest reply, from another thread."""
        self._loop.call_soon_threadsafe(self.outbox.put_nowait, self._steps(script))

    def _steps(self, script):
        wants_logprobs = self.tasks[-1].num_logprobs is not None
        return [(self.job_id, output(item, wants_logprobs) if isinstance(item, str) else item) for item in script]


def output(piece, with_logprobs=False):
    """One token, after a prompt of which 32 were cached."""
    ends = piece in ("stop", "length")
    return Output(
        index=0,
        text="" if ends else piece,
        token_ids=[2],
        logprobs=[Scored(piece.encode(), -1.0, [Scored(b"x", -2.0)])] if with_logprobs else [],
        prompt_logprobs=[],
        step=Step(0, 0, False, "", "", "", 0, 0, 0),
        cached_tokens=32,
        reasoning_tokens=0,
        finish_reason=piece if ends else None,
    )


class Front:
    def __init__(self, config):
        self.engine, listener = NotingEngine(), listen(ServerConfig(port=0))
        self.link = EngineLink([self.engine], config.max_waiting_requests)
        self.app = create_app(self.link, config, "m")
        self.server, self.port = HttpServer(self.app, config, listener), listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx2.Client(base_url=self.url, timeout=30, trust_env=False)

    def complete(self, headers=None, **fields):
        return self.http.post("/v1/completions", json={"prompt": "Hi"} | fields, headers=headers)

    async def run(self, ready):
        running = asyncio.create_task(self.link.run(ready.set))
        await self.server.serve(sockets=[])
        running.cancel()


@contextmanager
def front(config=None, **options):
    """It listens on loopback, whatever host its options name."""
    running, ready = Front(config or ServerConfig(**options)), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(running.run(ready),), daemon=True)
    thread.start()
    try:
        assert ready.wait(30)
        with running.http:
            yield running
    finally:
        running.server.should_exit = True
        thread.join(30)
    assert not thread.is_alive()


def connected(port, sent=b""):
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    connection.sendall(sent)
    return connection


def head(path, length, *headers):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: a", f"Content-Length: {length}", *headers, "\r\n"]).encode()


def read_to_the_end(connection):
    received = bytearray()
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return bytes(received)
