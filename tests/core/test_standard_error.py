import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from foredraft.core.standard_error import QueuedFile


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_late_reader_gets_whole_lines_in_order_and_the_count_of_the_rest(is_blocking, monkeypatch):
    monkeypatch.setattr("foredraft.core.standard_error._LAST_SECONDS", 60)
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    lines = [b"%5000d\n" % number for number in range(500)]
    with open(reading, "rb") as pipe, ThreadPoolExecutor() as pool, QueuedFile(writing, most_waiting=10) as file:
        for line in lines:
            file.write(line)
        read = pool.submit(pipe.readlines)
        file.finish()
        os.close(writing)
        kept = [line for line in read.result() if not line.startswith(b"warning")]
        dropped = sum(int(line.split()[-1]) for line in read.result() if line.startswith(b"warning"))
    assert kept == [line for line in lines if line in kept]
    assert 10 <= len(kept) == len(lines) - dropped < len(lines)


@pytest.mark.slow
def test_a_server_whose_log_is_never_read_answers_and_ends(tiny_llama):
    command = [sys.executable, "-m", "foredraft", "serve", tiny_llama, "--port", "0", "--api-key", "k"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if line.startswith("Serving at"))
            capacity = fcntl.fcntl(server.stderr, fcntl.F_SETPIPE_SZ, 4096)
            with httpx2.Client(base_url=url, headers={"x-api-key": "k"}, timeout=30, trust_env=False) as client:
                for _ in range(capacity // 40):
                    client.get("/v1/models").raise_for_status()
                client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2}).raise_for_status()
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()
