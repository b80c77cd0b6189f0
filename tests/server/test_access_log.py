import json
import logging
import re

import pytest

from foredraft.cli.server_log import showing_requests
from foredraft.cli.terminal import showing_log
from foredraft.server.errors import ApiError
from tests.support.front import connected, front, head, read_to_the_end
from tests.support.servers import wait_until

LOGGER = "foredraft.server.api.access_log"
KEY = {"Authorization": "Bearer SECRET-2"}
CHAT = {"model": "m", "messages": [{"role": "user", "content": "SECRET"}]}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "SECRET"},
    "/v1/responses": {"model": "m", "input": "SECRET"},
    "/v1/messages": CHAT | {"max_tokens": 9},
    "/api/chat": CHAT,
    "/api/generate": {"model": "m", "prompt": "SECRET"},
}


@pytest.fixture(scope="module")
def server():
    with front(api_keys=["SECRET-1", "SECRET-2"]) as running:
        yield running


@pytest.fixture
def logged(caplog):
    """Gives the next line's fields. Each line must have been asked for, and none may hold a secret."""
    caplog.set_level(logging.DEBUG, LOGGER)
    taken = []

    def records():
        return [record for record in caplog.get_records("call") if record.name == LOGGER]

    def take():
        wait_until(lambda: len(records()) > len(taken))
        taken.append(record := records()[len(taken)])
        assert "SECRET" not in record.getMessage()
        fields = dict(field.split("=") for field in record.getMessage().split(" "))
        assert float(fields.pop("first_token_seconds", 0)) <= float(fields.pop("seconds"))
        return fields | {"level": record.levelname}

    yield take
    assert records() == taken


def outcome(fields):
    return fields["status"], fields["level"], fields.get("error")


def test_every_api_logs_one_line_with_its_figures(server, logged):
    server.engine.script = ["SECRET", "SECRET", "stop"]
    figures = {"prompt_tokens": "40", "output_tokens": "3", "cached": "80%", "accept_length": "1.00", "finish": "stop"}
    for path, body in BODIES.items():
        for stream in (False, True):
            server.http.post(f"{path}?key=SECRET", json=body | {"stream": stream}, headers=KEY).raise_for_status()
            request = {"client": "127.0.0.1", "key": "2", "method": "POST", "route": path}
            assert logged() == request | figures | {"status": "200", "level": "INFO"}


def test_refusals_and_failures_are_logged_and_polls_only_for_debugging(server, logged, monkeypatch):
    server.engine.script = ["a", ApiError("SECRET", status=503)]
    for headers, fields, expected in [
        ({"x-api-key": "SECRET-3"}, {}, ("401", "WARNING", "invalid_api_key")),
        (KEY | {"Origin": "https://SECRET.example"}, {}, ("403", "WARNING", "foreign_origin")),
        (KEY, {"model": "SECRET"}, ("404", "WARNING", "model_not_found")),
        (KEY, {"temperature": "SECRET"}, ("400", "WARNING", None)),
        (KEY, {"stream": True}, ("503", "ERROR", None)),
    ]:
        server.complete(headers, **fields)
        assert outcome(logged()) == expected
    for path, headers, level in [
        ("/health", {}, "DEBUG"),
        ("/v1/models", KEY | {"X-Foredraft-Page": "1"}, "DEBUG"),
        ("/v1/models", KEY, "INFO"),
    ]:
        server.http.get(path, headers=headers)
        assert outcome(logged()) == ("200", level, None)
    for headers, level in (({}, "DEBUG"), ({"x-api-key": "a guess"}, "WARNING")):
        server.http.get("/v1/models", headers=headers | {"X-Foredraft-Page": "1"})
        assert outcome(logged()) == ("401", level, "invalid_api_key")
    monkeypatch.setattr(server.link, "open", None)
    assert server.complete(KEY | {"Connection": "close"}).status_code == 500
    assert outcome(logged()) == ("500", "ERROR", None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_logged_with_what_it_cost(server, logged, stream):
    server.engine.script, num_tasks = ["a", "b"], len(server.engine.tasks)
    body = json.dumps({"prompt": "Hi", "stream": stream}).encode()
    request = head("/v1/completions", len(body), "x-api-key: SECRET-1") + body
    with connected(server.port, request):
        wait_until(lambda: len(server.engine.tasks) > num_tasks)
        server.http.get("/health")  # by when the steps have been read
        logged()
    fields = logged()
    assert (outcome(fields), fields["output_tokens"], "finish" in fields) == (("499", "INFO", None), "2", False)
    connected(server.port, request[:-1]).close()
    assert outcome(logged()) == ("499", "INFO", None)


def test_nothing_that_a_client_chose_reaches_the_log(server, logged):
    for method, path, address, expected in [
        ("SECRET", "/SECRET%0Astatus=200", "SECRET status=200", ("unknown", "unknown", "unknown")),
        ("GET", "/v1/models/SECRET%20a=b", "fe80::1%SECRET", ("GET", "/v1/models/{name}", "fe80::1")),
    ]:
        lines = [f"{method} {path} HTTP/1.1", "Host: a", f"X-Forwarded-For: {address}", "Connection: close", "\r\n"]
        with connected(server.port, "\r\n".join(lines).encode()) as connection:
            read_to_the_end(connection)
        fields = logged()
        assert (fields["method"], fields["route"], fields["client"]) == expected


def test_the_level_holds_for_requests_and_for_the_engines_notes(capsys):
    with showing_log(), showing_requests("warning"):
        for level in (logging.INFO, logging.WARNING):
            logging.getLogger(LOGGER).log(level, "status=1")
            logging.getLogger("foredraft.engine").handle(logging.makeLogRecord({"levelno": level, "msg": "a"}))
    assert re.fullmatch(r"time=[\d-]{10}T[\d:]{8}Z level=warning status=1\nwarning: a\n", capsys.readouterr().err)


def test_a_real_server_logs_its_accept_length(reciter):
    reciter.chat("Hi")
    line = re.compile(r"time=\S+ level=info .* status=200 .* output_tokens=5 .* accept_length=4\.00 finish=stop ")
    wait_until(lambda: line.match("".join(reciter.log[-1:])))
