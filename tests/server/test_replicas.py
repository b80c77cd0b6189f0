import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address

import openai
import psutil
import pytest

from foredraft import SamplingParams
from foredraft.server.replicas.routing import Router
from foredraft.tasks.task import Chat, Generate
from tests.support import tiny
from tests.support.engines import complete, engine_with, greedy, loaded_target
from tests.support.servers import serving, wait_until

CLUSTER = """
import sys
import ray
ray._private.node.Node.start_api_server = lambda *_, **__: None  # as in connected_ray, and for its reason
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=256 << 20)
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.readline()
print(len(ray.util.list_named_actors(all_namespaces=True)), flush=True)
"""


@pytest.fixture
def no_outside_requests(monkeypatch):
    """Every HTTP request that would leave the machine comes to this socket instead."""
    with socket.create_server(("127.0.0.1", 0)) as trap:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{trap.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        yield
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def engines(process):
    found = []
    for each in family(process):
        with suppress(psutil.Error):
            found += [each] * ("foredraft.server.process.worker" in each.cmdline())
    return found


def is_loopback(address):
    parsed = ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.slow
def test_two_replicas_are_one_server_and_outlive_the_death_of_one(tmp_path, no_outside_requests):
    folder = tiny.save_target(tmp_path, tiny.target(max_position_embeddings=100_000))
    prompts, endless = [tiny.random_tokens(9, seed) for seed in range(4)], {"extra_body": {"ignore_eos": True}}
    expected = [each.text for each in complete(engine_with(loaded_target(folder)), prompts, greedy(12))]
    with serving(folder, "--replicas", 2, "--drafter", "none") as server:

        def replies():
            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(lambda prompt: server.complete(prompt, max_tokens=12).choices[0].text, prompts))

        assert replies() == expected
        sockets = [(process.name(), each) for process in family(server.process) for each in process.net_connections()]
        listening = [(name, each.laddr.ip) for name, each in sockets if each.status == "LISTEN"]
        assert listening
        assert [(name, address) for name, address in listening if not is_loopback(address)] == []

        for opening in ("a" * 70, "b" * 70):
            server.chat(opening, max_tokens=1)
            later = server.chat(turns(opening, "so", "and"), max_tokens=1)
            assert later.usage.prompt_tokens_details.cached_tokens == 64

        first = server.client.responses.create(model=server.model, input="c" * 70, max_output_tokens=1)
        later = server.client.responses.create(
            model=server.model, input="and", previous_response_id=first.id, max_output_tokens=1
        )
        assert later.usage.input_tokens_details.cached_tokens == 64
        refused = server.http.post("/v1/messages", json={"messages": turns("a" * 100_000)}).json()
        assert (refused["type"], "too long" in refused["error"]["message"]) == ("error", True)

        streams = [server.complete(prompt, max_tokens=90_000, stream=True, **endless) for prompt in prompts]
        assert all(next(stream) for stream in streams)
        processes, both = family(server.process), engines(server.process)
        for engine in both:
            engine.suspend()  # or they would write thousands of tokens meanwhile
        both[0].parent().kill()
        try:
            wait_until(lambda: server.metric("num_engines") == 1)
        finally:
            for engine in filter(psutil.Process.is_running, both):
                engine.resume()
        count = int(server.metric("generation_tokens_total")) + 10  # more than a failed stream can have waiting

        def survives(stream):
            with stream, suppress(openai.APIError):
                return len(list(zip(range(count), stream, strict=False))) == count
            return False

        assert [survives(stream) for stream in streams] in ([True, False] * 2, [False, True] * 2)
        wait_until(lambda: server.metric("num_requests_running") == 0)
        assert (replies(), server.http.get("/health").status_code) == (expected, 200)
        wait_until(lambda: server.metric("num_engines") == 2, 180)
        assert replies() == expected
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))


@pytest.mark.slow
def test_an_existing_cluster_is_used_and_left_as_it_was(tiny_llama, monkeypatch, no_outside_requests):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as cluster:
        with serving(os.path.relpath(tiny_llama), "--ray-address", cluster.stdout.readline().strip()) as server:
            assert server.chat("Hi", max_tokens=3).usage.completion_tokens == 3
            assert (len(engines(cluster)), engines(server.process)) == (1, [])
        wait_until(lambda: not engines(cluster))
        assert cluster.communicate("\n")[0].split() == ["0"]


def chat(*texts):
    return Generate(
        prompts=Chat(messages=[{"role": "system", "content": "S"}, *turns(*texts)]), params=SamplingParams()
    )


def test_a_conversation_goes_home_unless_it_would_wait_there():
    router = Router()
    assert [router.choose(chat(text), {0: 4, 1: 4, 2: 4}) for text in "abcd"] == [0, 1, 2, 0]
    assert router.choose(chat("b", "reply", "more"), {0: 4, 1: 1, 2: 4}) == 1
    assert router.choose(chat("c", "reply", "more"), {0: -1, 1: 0, 2: -5}) == 2
    assert router.choose(chat("b", "reply", "more", "reply", "again"), {0: 1, 1: 0, 2: 3}) == 2
    router.forget(0)
    assert router.choose(chat("a", "reply", "more"), {0: 3, 1: 4}) == 1


def test_a_conversation_has_no_home_under_another_salt():
    router, tasks = Router(), [replace(chat("a"), cache_salt=salt) for salt in (b"a", b"a", b"b")]
    assert [router.choose(task, {0: 4, 1: 4}) for task in tasks] == [0, 0, 1]


@pytest.mark.parametrize("prompt", ["x" * 300, list(range(70))], ids=["text", "tokens"])
def test_a_raw_prompt_that_grows_goes_home(prompt):
    router = Router()
    homes = [
        router.choose(Generate(prompts=[each], params=SamplingParams()), {0: 4, 1: 4})
        for each in (prompt, prompt * 2, prompt[:9])
    ]
    assert homes == [0, 0, 1]
