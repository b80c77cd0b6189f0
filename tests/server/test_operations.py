"""Queues, disconnects, signals and deaths, and the routes that need a server of their own."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import openai
import psutil
import pytest

from foredraft import LLM
from tests.support import scripted, vision
from tests.support.engines import greedy
from tests.support.servers import serving, wait_until

ENDLESS = {"extra_body": {"chat_template_kwargs": {"cue": "<3>"}, "speculate": False}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted")), "--drafter", "none", "--threads", 1


def engine_of(server):
    (child,) = psutil.Process(server.process.pid).children()
    return child


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_its_request(reciter, stream):
    body = json.dumps(
        {"prompt": "<3>", "temperature": 0, "n": 2, "max_tokens": 30000, "stream": stream, "speculate": False}
    )
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n"
    head += f"Authorization: Bearer {reciter.api_key}"
    finished, url = reciter.metric("request_success_total"), httpx2.URL(reciter.url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: reciter.metric("num_requests_running") == 2)
    wait_until(lambda: reciter.metric("num_requests_running") == reciter.metric("kv_cache_usage_perc") == 0, seconds=2)
    assert reciter.metric("request_success_total") == finished


def test_a_full_queue_answers_429_and_a_drain_lets_open_requests_finish(model):
    with serving(*model, "--max-num-seqs", 1, "--max-waiting-requests", 1, "--drain-seconds", 60) as server:
        engine, blocking = engine_of(server), server.chat("a", stream=True, **ENDLESS)
        waiting = server.chat("b", stream=True, max_tokens=600, **ENDLESS)
        with pytest.raises(openai.RateLimitError, match="--max-waiting-requests") as refused:
            server.chat("c")
        assert refused.value.response.headers["Retry-After"] == "1"
        assert server.metric("num_requests_waiting") == 1
        for process in (server.process, engine):  # as a service manager signals them all
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_healthy(server))
        blocking.close()
        assert "".join(chunk.choices[0].delta.content for chunk in waiting) == "abcdef" * 200
        assert server.process.wait(20) == 0
        assert is_gone(engine)


def is_healthy(server):
    try:
        return server.http.get("/health").status_code == 200
    except httpx2.TransportError:
        return False


@pytest.mark.parametrize(("victim", "status", "told"), [("engine", 1, "has died"), ("drain", 0, "shutting down")])
def test_open_requests_get_an_error_when_the_engine_dies_or_the_drain_runs_out(model, victim, status, told):
    with serving(*model, "--drain-seconds", 0) as server, ThreadPoolExecutor(1) as pool:
        stream, whole = server.chat("a", stream=True, **ENDLESS), pool.submit(server.chat, "b", **ENDLESS)
        wait_until(lambda: server.metric("num_requests_running") == 2)
        engine_of(server).kill() if victim == "engine" else server.process.terminate()
        with pytest.raises(openai.APIError, match=told):
            list(stream)
        assert whole.exception(5).status_code == 503
        assert not is_healthy(server)
        assert server.process.wait(10) == status


def test_the_engine_does_not_outlive_a_killed_server(model):
    with serving(*model) as server, closing(server.chat("a", stream=True, **ENDLESS)):
        engine = engine_of(server)
        server.process.kill()
        wait_until(lambda: is_gone(engine), seconds=5)


def test_the_front_never_loads_pytorch(reciter):
    front = psutil.Process(reciter.process.pid)
    assert [any("libtorch" in each.path for each in p.memory_maps()) for p in (front, engine_of(reciter))] == [
        False,
        True,
    ]


def test_a_server_that_cannot_start_says_why_in_one_line(foredraft, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, named in (
            (["--port", taken.getsockname()[1]], "change --host or --port"),
            (["--port", 0, "--api-key", ""], "--api-key is empty"),
            ([tmp_path, "--port", 0], "has no config.json"),
        ):
            status, _, err = foredraft("serve", *arguments)
            assert (status, err.count("\n"), named in err) == (2, 1, True)


def test_images_come_as_data_or_from_a_named_host(tmp_path):
    folder, image = vision.save(tmp_path / "model", vision.model("qwen3_5")), vision.picture(64, 48)
    image.save(tmp_path / "a.png")
    expected = LLM(folder, drafter="none").chat([vision.user(image, "What?")], greedy(8))
    with ExitStack() as stack:
        files = stack.enter_context(
            ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
        )
        threading.Thread(target=files.serve_forever).start()
        stack.callback(files.shutdown)
        host = f"127.0.0.1:{files.server_port}"
        server = stack.enter_context(
            serving(folder, "--drafter", "ngram", "--allowed-media-domains", host, "--max-images", 1)
        )

        def ask(*urls):
            parts = [
                *({"type": "image_url", "image_url": {"url": url}} for url in urls),
                {"type": "text", "text": "What?"},
            ]
            return server.chat(
                [{"role": "user", "content": parts}], max_tokens=8, extra_body={"return_token_ids": True}
            )

        for url in (vision.data_url(image), f"http://{host}/a.png"):
            assert ask(url).choices[0].token_ids == expected.token_ids
        for urls, named in (
            ([f"http://localhost:{files.server_port}/a.png"], "not in --allowed-media-domains"),
            ([f"http://{host}/model"], "answered 301"),
            ([f"http://{host}/model/config.json"], "none of the formats"),
            ([(tmp_path / "a.png").as_uri()], "nothing is fetched"),
            ([vision.data_url(image)] * 2, "--max-images"),
        ):
            with pytest.raises(openai.BadRequestError, match=named):
                ask(*urls)


def test_bench_times_a_peer_beside_our_own_server(foredraft, reciter, model, tmp_path):
    (tmp_path / "prompts").write_text("one\ntwo\nthree\n")
    options = ["--model", *model, "--prompts", tmp_path / "prompts", "--peer", reciter.url]
    report = json.loads(
        foredraft("bench", *options, "--peer-api-key", reciter.api_key, "--concurrency", "1,2", "--json").out
    )
    assert report["peer_model"] == reciter.model
    figures = [(r["foredraft"]["tokens"], r["peer"]["tokens"], r["equal_text_share"]) for r in report["results"]]
    assert figures == [(15, 15, 1), (20, 20, 1)]
    status, _, err = foredraft("bench", *options)
    assert (status, "answered 401" in err) == (2, True)
