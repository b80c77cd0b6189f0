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
from tests.support.front import connected, head, read_to_the_end
from tests.support.servers import serving, wait_until

ENDLESS = {"extra_body": {"chat_template_kwargs": {"cue": "<3>"}, "speculate": False}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted")), "--drafter", "none", "--threads", 1


@pytest.fixture(scope="module")
def one_seat(tmp_path_factory):
    """A server with two keys, whose model asks for sampling and can think. The last test that takes it stops it."""
    template = "{% if enable_thinking is false %}Be brief.{% endif %}" + scripted.TEMPLATE
    folder = scripted.save(tmp_path_factory.mktemp("sampling"), template)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 50, "top_k": 3}))
    queue = "--max-num-seqs", 1, "--max-waiting-requests", 1, "--drain-seconds", 60
    defaults = "--top-k", 5, "--reasoning", "off"
    with serving(folder, "--drafter", "none", "--threads", 1, *queue, *defaults, api_keys=["a", "b"]) as server:
        yield server


def port_of(server):
    return httpx2.URL(server.url).port


def endless_request(server, **fields):
    body = json.dumps({"prompt": "<3>", "temperature": 0, "n": 2, "max_tokens": 30000, "speculate": False} | fields)
    return head("/v1/completions", len(body), f"Authorization: Bearer {server.api_key}") + body.encode()


def half_sent(server):
    """A connection on which the server is known to wait for a body."""
    sent = head("/tokenize", 9, f"Authorization: Bearer {server.api_key}", "Expect: 100-continue")
    connection = connected(port_of(server), sent)
    assert connection.recv(100).startswith(b"HTTP/1.1 100")
    connection.sendall(b"{")
    return connection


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
    finished = reciter.metric("request_success_total")
    with connected(port_of(reciter), endless_request(reciter, stream=stream)):
        wait_until(lambda: reciter.metric("num_requests_running") == 2)
    wait_until(lambda: reciter.metric("num_requests_running") == reciter.metric("kv_cache_usage_perc") == 0, seconds=2)
    assert reciter.metric("request_success_total") == finished


@pytest.mark.slow
def test_a_request_goes_before_the_flags_and_those_before_the_model(one_seat):
    def reply(**fields):
        body = {"prompt": "<3>", "seed": 1, "max_tokens": 40, "ignore_eos": True, "return_token_ids": True} | fields
        body["logit_bias"] = {id: id / 10 for id in range(10, 20)}  # a cut keeps all tokens that tie
        return one_seat.http.post("/v1/completions", json=body).json()["choices"][0]["token_ids"]

    assert one_seat.http.get("/v1/models").json()["data"][0]["sampling_defaults"] == {"temperature": 50, "top_k": 5}
    assert reply() == reply(temperature=50, top_k=5)
    assert reply() not in (reply(top_k=3), reply(top_k=0), reply(temperature=1))


@pytest.mark.slow
def test_the_servers_reasoning_flag_is_a_default(one_seat):
    def prompt_tokens(**variables):
        return one_seat.chat("a", max_tokens=1, extra_body={"chat_template_kwargs": variables}).usage.prompt_tokens

    assert prompt_tokens() == prompt_tokens(enable_thinking=False) > prompt_tokens(enable_thinking=True)


@pytest.mark.slow
def test_no_prefix_is_shared_between_keys_or_salts(one_seat):
    def is_cached(key, salt):
        sender = {"extra_headers": {"Authorization": f"Bearer {key}"}, "extra_body": {"cache_salt": salt}}
        return one_seat.complete("secret " * 20, max_tokens=1, **sender).usage.prompt_tokens_details.cached_tokens > 0

    senders = [("a", None), ("b", None), ("a", "x"), ("b", "x")]
    assert [is_cached(*sender) for sender in senders * 2] == [False] * 4 + [True] * 4


@pytest.mark.slow
def test_a_full_queue_answers_429_and_a_drain_lets_open_requests_finish(one_seat):
    server = one_seat
    engine, blocking = engine_of(server), server.chat("a", stream=True, **ENDLESS)
    waiting = server.chat("b", stream=True, max_tokens=600, **ENDLESS)
    with pytest.raises(openai.RateLimitError, match="--max-waiting-requests") as refused:
        server.chat("c")
    assert refused.value.response.headers["Retry-After"] == "1"
    assert server.metric("num_requests_waiting") == 1
    with half_sent(server) as unfinished:
        for process in (server.process, engine):  # as a service manager signals them all
            process.send_signal(signal.SIGTERM)
        assert b"shutting down" in read_to_the_end(unfinished)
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


def check_that_open_requests_are_told(server, told, end):
    with ThreadPoolExecutor(1) as pool:
        stream, whole = server.chat("a", stream=True, **ENDLESS), pool.submit(server.chat, "b", **ENDLESS)
        wait_until(lambda: server.metric("num_requests_running") == 2)
        end()
        with pytest.raises(openai.APIError, match=told):
            list(stream)
        assert whole.exception(5).status_code == 503
        assert not is_healthy(server)


@pytest.mark.slow
def test_an_unread_stream_loses_its_seats_and_open_requests_hear_that_the_engine_died(model):
    with serving(*model, "--client-timeout-seconds", 2) as server:
        with connected(port_of(server), endless_request(server, stream=True, logprobs=20)):
            wait_until(lambda: server.metric("num_requests_running") == 2)
            wait_until(lambda: server.metric("num_requests_running") == 0)
        assert server.metric("request_success_total") == 0
        check_that_open_requests_are_told(server, "has died", engine_of(server).kill)
        assert server.process.wait(10) == 1


@pytest.mark.slow
def test_a_drain_that_runs_out_tells_open_requests_and_ends_quietly(model):
    with serving(*model, "--drain-seconds", 0) as server, half_sent(server) as unfinished:
        check_that_open_requests_are_told(server, "shutting down", server.process.terminate)
        assert read_to_the_end(unfinished).startswith(b"HTTP/1.1 503")
        assert server.process.wait(10) == 0
    assert [line for line in server.log if not line.startswith("time=")] == []
    assert sum(" status=503 " in line for line in server.log if "method=POST" in line) == 3


def test_the_front_never_loads_pytorch(reciter):
    front = psutil.Process(reciter.process.pid)
    assert [any("libtorch" in each.path for each in p.memory_maps()) for p in (front, engine_of(reciter))] == [
        False,
        True,
    ]


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why_in_one_line(foredraft, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, named in (
            (["--port", taken.getsockname()[1]], "change --host or --port"),
            (["--port", 0, "--api-key", ""], "--api-key is empty"),
            ([tmp_path, "--port", 0], "has no config.json"),
        ):
            status, _, err = foredraft("serve", *arguments)
            assert (status, err.count("\n"), named in err) == (2, 1, True)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A vision model's server, which its last test kills, and the folder and port of a host that it fetches from."""
    folder = tmp_path_factory.mktemp("seeing")
    model = vision.save(folder / "model", vision.model("qwen3_5"))
    with ExitStack() as stack:
        files = stack.enter_context(
            ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
        )
        threading.Thread(target=files.serve_forever).start()
        stack.callback(files.shutdown)
        images = "--allowed-media-domains", f"127.0.0.1:{files.server_port}", "--max-images", 1
        yield stack.enter_context(serving(model, "--drafter", "ngram", *images)), folder, files.server_port


@pytest.mark.slow
def test_images_come_as_data_or_from_a_named_host(seeing):
    server, folder, port = seeing
    image, host = vision.picture(64, 48), f"127.0.0.1:{port}"
    image.save(folder / "a.png")
    expected = LLM(folder / "model", drafter="none").chat([vision.user(image, "What?")], greedy(8))

    def ask(*urls):
        parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "What?"}]
        return server.chat([{"role": "user", "content": parts}], max_tokens=8, extra_body={"return_token_ids": True})

    for url in (vision.data_url(image), f"http://{host}/a.png"):
        assert ask(url).choices[0].token_ids == expected.token_ids
    for urls, named in (
        ([f"http://localhost:{port}/a.png"], "not in --allowed-media-domains"),
        ([f"http://{host}/model"], "answered 301"),
        ([f"http://{host}/model/config.json"], "none of the formats"),
        ([(folder / "a.png").as_uri()], "nothing is fetched"),
        ([vision.data_url(image)] * 2, "--max-images"),
    ):
        with pytest.raises(openai.BadRequestError, match=named):
            ask(*urls)


@pytest.mark.slow
def test_the_engine_does_not_outlive_a_killed_server(seeing):
    server, _, _ = seeing
    with closing(server.chat("a", stream=True, n=64, extra_body={"ignore_eos": True})):
        engine = engine_of(server)
        server.process.kill()
        wait_until(lambda: is_gone(engine), seconds=5)


@pytest.mark.slow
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
