"""Clients that fall silent, stop reading or take too much leave room for the rest."""

import asyncio
import json
import select
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest

from foredraft.core.request import SamplingParams
from foredraft.server.errors import ApiError
from foredraft.server.process.link import EngineLink
from foredraft.tasks.task import Generate
from tests.support.front import REACHED_THE_ENGINE, NotingEngine, connected, front, head, read_to_the_end
from tests.support.servers import wait_until

MEGABYTE = 1 << 20


def asking_for(num_letters):
    body = json.dumps({"tokens": [num_letters]}).encode()
    return head("/detokenize", len(body), "Connection: close") + body


def has_news(connection, seconds=0):
    return bool(select.select([connection], [], [], seconds)[0])


def test_whoever_stalls_is_dropped_and_whoever_goes_on_is_not():
    with front(client_timeout_seconds=2) as running, ExitStack() as stack:
        running.engine.answers = False
        silent, half_head, half_body, trickle, unread, slow_reader, slow_writer, waiting = (
            stack.enter_context(connected(running.port, sent))
            for sent in (
                b"",
                b"POST /v1/completions HTTP/1.1\r\nHo",
                head("/tokenize", MEGABYTE) + b" " * (MEGABYTE - 1),
                head("/tokenize", MEGABYTE),
                asking_for(8 * MEGABYTE),
                asking_for(8 * MEGABYTE),
                head("/tokenize", MEGABYTE, "Connection: close"),
                head("/v1/completions", 15) + b'{"prompt": "a"}',
            )
        )
        num_read = num_written = 0
        while len(running.server.server_state.connections) != 3 or not has_news(half_body):
            assert num_written < MEGABYTE / 2
            num_read += len(slow_reader.recv(1 << 16))
            num_written += slow_writer.send(b" " * 1024)
            with suppress(ConnectionError):
                trickle.send(b" ")
            has_news(waiting, 0.05)
        assert read_to_the_end(silent) == read_to_the_end(half_head) == b""
        for connection in (half_body, trickle):
            assert b"--client-timeout-seconds" in read_to_the_end(connection).partition(b" 408 ")[2]
        assert len(read_to_the_end(unread)) < MEGABYTE
        slow_writer.sendall(b"{}".rjust(MEGABYTE - num_written))
        assert num_read + len(read_to_the_end(slow_reader)) > 8 * MEGABYTE
        assert b"give either a prompt or messages" in read_to_the_end(slow_writer)
        assert not has_news(waiting)


def test_idle_connections_make_room_with_one_warning_and_busy_ones_stay(caplog):
    with front(max_connections=20) as running, ExitStack() as stack:
        running.engine.answers = False
        busy = stack.enter_context(connected(running.port, head("/v1/completions", 15) + b'{"prompt": "a"}'))
        wait_until(lambda: running.engine.tasks)
        silent = [stack.enter_context(connected(running.port, head("/tokenize", 9) * (i % 2))) for i in range(50)]
        assert running.http.get("/health").status_code == 200
        wait_until(lambda: len(running.server.server_state.connections) <= 20)
        assert (has_news(silent[0]), has_news(silent[1]), has_news(busy)) == (True, True, False)
    assert ["--max-connections" in record.message for record in caplog.records if record.levelname != "INFO"] == [True]


def test_stalled_bodies_share_a_bound_and_give_way_to_a_smaller_one():
    with front(max_body_bytes=MEGABYTE, max_total_body_bytes=3 * MEGABYTE) as running, ExitStack() as stack:
        uploads, almost = running.app.state.uploads, head("/tokenize", MEGABYTE) + b" " * (MEGABYTE - 1)
        stalled = []
        for number in range(1, 4):
            stalled.append(stack.enter_context(connected(running.port, almost)))
            wait_until(lambda: uploads.num_held_bytes == number * (MEGABYTE - 1))  # noqa: B023
        assert running.complete().status_code == REACHED_THE_ENGINE
        assert not any(map(has_news, stalled))
        assert running.complete(prompt="a" * (MEGABYTE // 2)).status_code == REACHED_THE_ENGINE
        wait_until(lambda: uploads.num_held_bytes == 2 * (MEGABYTE - 1) and any(map(has_news, stalled)))
        (dropped,) = filter(has_news, stalled)
        assert dropped.recv(12) == b"HTTP/1.1 429"
        stack.close()
        wait_until(lambda: uploads.num_held_bytes == 0)


def test_a_waiting_request_still_counts_with_what_was_made_of_its_body():
    with front(max_body_bytes=MEGABYTE, max_total_body_bytes=MEGABYTE) as running:
        running.engine.answers, body = False, json.dumps({"prompt": [7] * 30_000}).encode()
        with connected(running.port, head("/v1/completions", len(body)) + body):
            wait_until(lambda: running.engine.tasks)
            running.engine.answers = True
            refused = running.complete(prompt="a" * 100_000)
            assert (refused.status_code, "--max-total-body-bytes" in refused.text) == (429, True)
        wait_until(lambda: running.complete(prompt="a" * 100_000).status_code == REACHED_THE_ENGINE)


@asynccontextmanager
async def linked(max_waiting):
    engine, ready = NotingEngine(answers=False), asyncio.Event()
    link = EngineLink([engine], max_waiting)
    running = asyncio.create_task(link.run(ready.set))
    await ready.wait()
    yield link, engine
    running.cancel()


def task(client, n=1):
    return Generate(prompts=["a"], params=SamplingParams(), n=n, client=client)


def test_unread_output_is_bounded_at_the_cost_of_the_stream_that_lags_most(monkeypatch):
    monkeypatch.setattr("foredraft.server.process.link._MOST_UNREAD_EVENTS", 100)

    async def check():
        async with linked(0) as (link, engine):
            behind, unread, read = (link.open(task("")) for _ in range(3))
            for step in range(60):
                engine.outbox.put_nowait([(0, step), (1, step), (1, step), (2, step)])
                assert await read.next() == step
            assert (engine.cancelled, unread.events.qsize()) == ([1], 1)
            with pytest.raises(ApiError, match="too slowly"):
                await unread.next()
            assert [await behind.next() for _ in range(60)] == list(range(60))

    asyncio.run(check())


def test_a_client_that_fills_the_queue_locks_out_only_itself():
    def is_taken(link, *arguments):
        try:
            return bool(link.open(task(*arguments)))
        except ApiError as error:
            return error.status

    async def check():
        async with linked(8) as (link, _):
            greedy = link.open(task("a", 40))
            assert [is_taken(link, *each) for each in (("a",), ("b", 21), ("b", 20), ("b",))] == [429, 429, True, 429]
            assert [is_taken(link, str(number)) for number in range(30)] == [True] * 20 + [429] * 10
            greedy.close()
            assert is_taken(link, "a") is True

    asyncio.run(check())
