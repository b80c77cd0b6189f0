"""Who gets in, as whom, and what a request for the wrong route is told."""

from importlib.resources import files

import pytest

from foredraft.server.settings import ServerConfig
from tests.support.front import REACHED_THE_ENGINE, front

PAGE = {"X-Foredraft-Page": "1"}
PROXY = {"X-Forwarded-For": "192.0.2.7"}
BROWSER = {"Accept-Language": "en-US,en;q=0.9"}


@pytest.fixture(scope="module")
def local():
    with front() as running:
        yield running


@pytest.fixture(scope="module")
def shared():
    origins = ["https://app.example", "http://localhost:*", "http://named.example:*"]
    with front(api_keys=["a", "ab", "clé"], allowed_origins=origins) as running:
        yield running


@pytest.fixture
def configured(foredraft, monkeypatch):
    """The options that `serve` makes of its arguments."""
    monkeypatch.delenv("FOREDRAFT_API_KEY", raising=False)

    def parse(*arguments):
        configs = []
        monkeypatch.setattr("foredraft.server.run.serve", lambda engine, config, announce: configs.append(config))
        status, _, err = foredraft("serve", *arguments)
        return configs[0] if status == 0 else err

    return parse


def key(text):
    return {"Authorization": f"Bearer {text}".encode()}


def as_browser(running, host, origin, more):
    headers = {"Host": host, "Content-Type": "text/plain"} | ({"Origin": origin} if origin else {}) | more
    return {name: value.replace("PORT", str(running.port)) for name, value in headers.items()}


@pytest.mark.parametrize(
    ("host", "origin", "more", "code"),
    [
        ("127.0.0.1:PORT", "https://other.example", {}, "foreign_origin"),
        ("127.0.0.1:PORT", "https://other.example", PROXY | {"Sec-Fetch-Site": "cross-site"}, "foreign_origin"),
        ("127.0.0.1:PORT", "http://127.0.0.1:3000", {"Sec-Fetch-Site": "same-site"}, "foreign_origin"),
        ("127.0.0.1:PORT", "null", {}, "foreign_origin"),
        ("llm.example", "https://other.example", PROXY | {"X-Forwarded-Host": "llm.example"}, "foreign_origin"),
        ("other.example:PORT", None, {}, "foreign_host"),
        ("other.example.:PORT", None, PROXY, "foreign_host"),
        ("localhost.other.example:PORT", None, {}, "foreign_host"),
        ("other.example:PORT", "http://other.example:PORT", PAGE | PROXY, "foreign_host"),
        ("other.example:9", "http://other.example:9", PAGE | PROXY, "foreign_host"),  # through a forwarded port
        ("other.example:9", None, BROWSER | PAGE | PROXY, "foreign_host"),
        ("other.example:9", None, {"Accept-Language": ""}, "foreign_host"),
        ("other.example", "http://other.example", {}, "foreign_host"),
    ],
)
def test_a_foreign_page_is_refused(local, host, origin, more, code):
    headers, num_tasks = as_browser(local, host, origin, more), len(local.engine.tasks)
    for response in (local.complete(headers), local.http.get("/v1/models", headers=headers)):
        error = response.json()["error"]
        assert (response.status_code, error["code"], "--allowed-origins" in error["message"]) == (403, code, True)
        assert "access-control-allow-origin" not in response.headers
    assert len(local.engine.tasks) == num_tasks


@pytest.mark.parametrize(
    ("host", "origin", "more"),
    [
        ("127.0.0.1:PORT", None, {"Content-Type": "application/x-www-form-urlencoded"}),  # curl -d
        ("127.0.0.1:PORT", "http://127.0.0.1:PORT", {}),
        ("[::1]:PORT", "http://[::1]:PORT", {}),
        ("localhost:9", "http://localhost:9", {}),  # ssh -L
        ("host.docker.internal:PORT", None, {}),
        ("llm:PORT", None, {}),
        # Behind a proxy that keeps Host.
        ("llm.example", None, {}),
        ("llm.example:8443", None, PROXY),
        ("llm.example:8443", None, BROWSER | {"Sec-Fetch-Mode": "navigate"}),
        ("llm.example:8443", "https://llm.example:8443", BROWSER),
        ("llm.example:8080", None, {"Accept-Language": "*", "Sec-Fetch-Mode": "cors"}),  # Node's fetch
        ("llm.example", None, BROWSER),
        ("llm.example", "https://llm.example", {}),
        ("llm.example", "http://llm.example", PROXY),
        ("llm.example", "http://llm.example", PAGE),
        ("llm.example", "http://llm.example:8080", PAGE),
        # Behind one that rewrites it.
        ("127.0.0.1:PORT", "https://llm.example", {"Sec-Fetch-Site": "same-origin"}),
        ("127.0.0.1:PORT", "http://llm.example", {"X-Forwarded-Host": "llm.example"}),
        ("127.0.0.1:PORT", "http://llm.example", PAGE),
    ],
)
def test_programs_and_our_own_page_are_served(local, host, origin, more):
    assert local.complete(as_browser(local, host, origin, more)).status_code == REACHED_THE_ENGINE


def test_a_server_for_other_machines_has_any_name_but_still_no_foreign_page():
    with front(host="0.0.0.0") as running:
        statuses = [
            running.complete(as_browser(running, "gpu.example:PORT", origin, {})).status_code
            for origin in (None, "http://gpu.example:PORT", "http://other.example")
        ]
    assert statuses == [REACHED_THE_ENGINE, REACHED_THE_ENGINE, 403]


def preflight(running, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    return running.http.options("/v1/completions", headers={"Origin": origin} | asked)


@pytest.mark.parametrize("origin", ["https://app.example", "http://localhost:5173"])
def test_an_allowed_page_gets_a_preflight_without_a_key_and_can_read_every_answer(shared, origin):
    asked, page = preflight(shared, origin), {"Origin": origin}
    assert asked.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    responses = [asked, shared.complete(page), shared.complete(page | key("a")), shared.complete(page | key("a"), n=0)]
    assert [response.status_code for response in responses] == [200, 401, REACHED_THE_ENGINE, 400]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {origin}


@pytest.mark.parametrize(
    "origin", ["http://app.example", "https://app.example.other.example", "https://appxexample", "null"]
)
def test_no_other_page_gets_a_preflight(local, shared, origin):
    assert [preflight(running, origin).status_code for running in (local, shared)] == [403, 403]
    assert shared.complete({"Origin": origin} | key("a")).status_code == 403


def test_an_allowed_origin_is_also_a_name_for_the_server(shared):
    headers = as_browser(shared, "named.example:PORT", None, {}) | key("a")
    assert shared.http.get("/v1/models", headers=headers).status_code == 200


def test_origins_are_taken_as_users_type_them(configured):
    expected = ["https://a.example", "http://localhost:*"]
    for given in (
        ["https://A.example:443/", "http://localhost:*"],
        ["https://a.example, http://localhost:*"],
        ['["https://a.example", "http://localhost:*"]'],
    ):
        assert configured(*(f"--allowed-origins={each}" for each in given)).allowed_origins == expected
    for wrong in ("a.example", "https://a.example/app", "", "[https://a.example]", "[1]"):
        assert configured("--allowed-origins", wrong).startswith("error: --allowed-origins")
    with front(configured("--allowed-origins", '["*"]')) as running:
        assert preflight(running, "null").headers["access-control-allow-origin"] == "null"


def test_keys_come_from_flags_or_one_to_a_line_from_the_environment(configured, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_API_KEY", "one,key\r\n\r\n two \r\n")
    assert configured().api_keys == ["one,key", "two"]
    assert configured("--api-key", "a", "--api-key", "b").api_keys == ["a", "b"]
    monkeypatch.setenv("FOREDRAFT_API_KEY", "")
    assert "--api-key is empty" in configured()
    assert "secret" not in repr(ServerConfig(api_keys=["secret"]))


@pytest.mark.parametrize(
    "arguments",
    [
        ["--api-key", "a", "secret"],
        ["--api-key=a", "secret", "secret-too", "--port", 0],
        ["own/model", "--api-key", "a", "secret/+w=="],
        ["--api-key", "a", "secret", "--model", "own/model"],
    ],
)
def test_keys_in_a_row_are_not_taken_for_the_model_nor_shown(configured, arguments):
    refusal = configured(*arguments)
    assert ("--api-key before each key" in refusal, "secret" in refusal) == (True, False)


def test_the_model_may_follow_a_key(configured, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    for model in ("own/model", "folder", "./misspelt"):
        assert configured("--api-key", "a", model, "--port", 0).api_keys == ["a"]


def test_no_key_and_salt_has_the_salt_of_another(shared):
    def task(name, salt):
        assert shared.complete(key(name), cache_salt=salt).status_code == REACHED_THE_ENGINE
        return shared.engine.tasks[-1]

    pairs = [("a", None), ("a", "b"), ("ab", None), ("a", "bc"), ("ab", "c"), ("clé", None), ("clé", "b")]
    tasks = [task(*pair) for pair in pairs]
    assert len({each.cache_salt for each in tasks}) == len(pairs)
    assert [task(*pair).cache_salt for pair in pairs] == [each.cache_salt for each in tasks]
    assert [each.client for each in tasks] == ["key 1", "key 1", "key 2", "key 1", "key 2", "key 3", "key 3"]


def test_without_keys_seats_count_against_the_address(local):
    for headers, salt in (({}, None), (PROXY, None), (PROXY, "b")):
        local.complete(headers, cache_salt=salt)
    near, far, salted = local.engine.tasks[-3:]
    assert (near.client, far.client) == ("127.0.0.1", "192.0.2.7")
    assert near.cache_salt == far.cache_salt != salted.cache_salt


def test_only_the_first_key_reads_the_metrics(shared, local):
    assert [shared.http.get("/metrics", headers=key(name)).status_code for name in ("a", "ab", "b")] == [200, 403, 401]
    assert local.http.get("/metrics").status_code == 200


def test_sampling_flags_fill_in_what_a_request_leaves_out(configured):
    flags = {"temperature": 0.5, "top_k": 7, "top_p": 0.25, "min_p": 0.125, "repetition_penalty": 1.5}
    own = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    with front(configured(*(f"--{name.replace('_', '-')}={value}" for name, value in flags.items()))) as running:
        for fields, expected in (({}, flags), (dict.fromkeys(flags), flags), (own, own)):
            running.complete(**fields)
            params = running.engine.tasks[-1].params.with_defaults(dict.fromkeys(flags, 1))
            assert {name: getattr(params, name) for name in flags} == expected
    assert "--top-p" in configured("--top-p", 2)


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("POST", "/chat/completions", 404), ("GET", "/" + "a" * 2000, 404), ("GET", "/v1/completions", 405)],
    ids=["no v1", "long", "method"],
)
def test_a_wrong_route_is_told_the_right_ones(local, method, path, status):
    response = local.http.request(method, path)
    message = response.json()["error"]["message"]
    assert (response.status_code, response.headers.get("allow")) == (status, "POST" if status == 405 else None)
    assert f"no route {method} {path[:100]}" in message
    assert all(route in message for route in ("POST /v1/chat/completions", "GET /v1/models", "GET /metrics"))


def test_every_file_of_the_page_is_served_without_a_key_and_no_other(shared):
    folder = files("foredraft.server") / "page"
    for file in folder.rglob("*.*"):
        assert shared.http.get(f"/{file.relative_to(folder)}").content == file.read_bytes()
    assert shared.http.get("/%2e%2e/app.py", headers=key("a")).status_code == 404
