import json
from collections import Counter

import pytest
import schemathesis
from hypothesis import given, settings, strategies

from tests.support import vision

HI = {"messages": [{"role": "user", "content": "Hi"}]}
FUNCTION = {"type": "function", "function": {"name": "f"}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def with_schema(schema, **fields):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema} | fields}}


CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": None}, "messages"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]}, "messages[0].content[0].text"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]"),
    ({"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, "messages[0].images"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": "x" * 40_000}]}, "messages"),
    ({"messages": [{"role": "user", "content": "x" * 3_000_000}]}, "messages"),
    ({"messages": [vision.user(vision.picture(8, 8))]}, "messages"),
    *(({"temperature": value}, "temperature") for value in ("1", True, -1, float("nan"), float("inf"))),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ({"seed": 2**64}, "seed"),
    ({"n": 65}, "n"),
    *(({"stop": value}, "stop") for value in (["a"] * 65, "a" * 1025, "", 3)),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"top_logprobs": 2}, "top_logprobs"),
    *(({"logit_bias": {key: 1}}, "logit_bias") for key in ("999", "-1", "a")),
    ({"logit_bias": {"1": 101}}, "logit_bias.1"),
    ({"stop_token_ids": [999]}, "stop_token_ids"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"reasoning_effort": "utmost"}, "reasoning_effort"),
    ({"reasoning_effort": "low", "reasoning": {"effort": "high"}}, "reasoning_effort"),
    ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty"),
    ({"max_tokens": -2}, "max_tokens"),
    *(({"grammar": text}, "grammar") for text in ("root ::= (", 'other ::= "a"', "start: missing")),
    *((with_schema(s), "response_format") for s in ({"type": "x"}, {"$ref": "#/no"}, {"enum": []})),
    (with_schema({"uniqueItems": True}, strict=True), "response_format"),
    (with_schema({"maximum": float("nan")}), "response_format.json_schema.schema.maximum"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ({"guided_regex": "(a"}, "guided_regex"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [FUNCTION], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
    ({"tools": [FUNCTION, FUNCTION]}, "tools"),
    ({"tools": [FUNCTION | {"function": {"name": "f", "strict": True, "parameters": {"type": "x"}}}]}, "tools"),
    ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": nested(64)}, "chat_template_kwargs"),
    ({"prediction": {"type": "content", "content": "a"}, "speculate": False}, "prediction"),
]
OTHERS = [
    *(("/v1/completions", {"prompt": value}, "prompt") for value in ("", [], [999], [[1], []], ["a"] * 257, 3, None)),
    ("/v1/completions", {"prompt": [1, -1]}, "prompt[1]"),
    ("/v1/completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
    ("/v1/completions", {"prompt": "a", "best_of": 2}, "best_of"),
    ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
    ("/v1/completions", {"prompt": ["a"] * 200, "n": 6}, "n"),
    ("/v1/completions", {"prompt": "a", "prediction": {"type": "content", "content": "x" * 40_000}}, "prediction"),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {"tokens": [999]}, "tokens"),
]


@pytest.fixture(scope="module", autouse=True)
def bystander(reciter):
    """A request that must outlive all of this module's."""
    body = HI | {"stream": True, "temperature": 0, "max_tokens": 6000, "chat_template_kwargs": {"cue": "<3>"}}
    with reciter.http.stream("POST", "/v1/chat/completions", json=body | {"speculate": False}) as response:
        yield
        events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == "abcdef" * 2000
    assert not [line for line in reciter.log if "Traceback" in line]


@pytest.mark.parametrize(
    ("path", "body", "param"), [*(("/v1/chat/completions", HI | fields, param) for fields, param in CHATS), *OTHERS]
)
def test_the_field_at_fault_is_named(reciter, path, body, param):
    response = reciter.http.post(path, content=json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert error["message"].startswith(param)


@pytest.mark.parametrize(
    ("content", "status", "named"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "a",}', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 400, "not valid JSON"),
        (b"[1]", 400, "JSON object"),
        (b"[" * 100_000, 400, "--max-json-depth"),
        (b"[" + b"{}," * 20_000 + b"{}]", 400, "--max-json-objects"),
        (b" " * (32 << 20) + b"{}", 413, "--max-body-bytes"),
    ],
    ids=range(8),
)
def test_a_body_that_cannot_be_read(reciter, content, status, named):
    for sent in (content, iter([content])):  # with a length, and in chunks
        response = reciter.http.post("/v1/completions", content=sent)
        assert (response.status_code, named in response.json()["error"]["message"]) == (status, True)


def test_limits_are_inclusive_and_null_is_no_value(reciter):
    most = {"n": 64, "stop": [chr(200 + i) * 1024 for i in range(64)], "logprobs": True, "top_logprobs": 20}
    body = HI | most | {"chat_template_kwargs": nested(63), "max_tokens": 1, "top_p": None, "audio": None}
    assert len(reciter.http.post("/v1/chat/completions", json=body).json()["choices"]) == 64


LOOK_AHEAD = {"name": "f", "parameters": {"properties": {"a": {"type": "string", "pattern": "^(?!x)"}}}}


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0, "skip_special_tokens": True, "prompt_cache_retention": "in_memory"},
        {"guided_json": '{"type": "boolean"}'},
        {"guided_choice": [f"label {number}" for number in range(5000)]},
        {"tools": [FUNCTION | {"function": LOOK_AHEAD}], "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"strict": False, "schema": {"uniqueItems": True}}}},
        {
            "messages": [
                {
                    "role": "assistant",
                    "content": [{"type": "refusal", "refusal": "No."}],
                    "provider_specific_fields": {},
                }
            ]
        },
    ],
    ids=range(6),
)
def test_what_ordinary_clients_send_is_taken(reciter, fields):
    assert reciter.http.post("/v1/chat/completions", json=HI | {"max_tokens": 3} | fields).json()["usage"][
        "total_tokens"
    ]


def test_the_key_guards_all_but_health_and_the_page(reciter):
    for header in ("", "Bearer wrong", reciter.api_key, f"Basic {reciter.api_key}", "Bearer é".encode()):
        statuses = [
            reciter.http.request(method, path, headers={"Authorization": header}).status_code
            for method, path in (
                ("POST", "/v1/completions"),
                ("POST", "/tokenize"),
                ("GET", "/metrics"),
                ("GET", "/health"),
                ("GET", "/"),
            )
        ]
        assert statuses == [401, 401, 401, 200, 200]


def test_unknown_routes_answer_in_the_same_shape(reciter):
    for path, status in (("/v1/embeddings", 404), ("/v1/completions", 405)):
        assert (reciter.http.get(path).status_code, "message" in reciter.http.get(path).json()["error"]) == (
            status,
            True,
        )


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("for_agents", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(reciter, mode, for_agents):
    api, statuses = schemathesis.openapi.from_dict(reciter.http.get("/openapi.json").json()), Counter()
    plain_bodies = {"/v1/chat/completions": HI, "/v1/completions": {"prompt": "Hi"}}
    limits = {
        "/v1/responses": {"max_output_tokens": 3},
        "/v1/messages": {"max_tokens": 3},
        "/api/chat": {"options": {"num_predict": 3}},
        "/api/generate": {"options": {"num_predict": 3}},
    }

    def send(case):
        status = case.call(base_url=reciter.url, headers={"Authorization": f"Bearer {reciter.api_key}"}).status_code
        statuses[status] += 1
        assert status < 500

    for operation in (result.ok() for result in api.get_all_operations()):

        @settings(max_examples=25)
        @given(operation.as_strategy(generation_mode=mode), strategies.data())
        def check(case, data):
            if isinstance(case.body, dict):  # or most requests would end at a 404, or else run for minutes
                case.body.pop("model", None)
                case.body.pop("max_completion_tokens", None)
                case.body |= {"max_tokens": 3} if "completions" in case.path else limits.get(case.path, {})
            send(case)
            if case.path in plain_bodies and isinstance(case.body, dict):  # among many fields, one is nearly always bad
                field = data.draw(strategies.sampled_from(list(case.body)))
                case.body = plain_bodies[case.path] | {"max_tokens": 3, field: case.body[field]}
                send(case)

        is_chosen = operation.path.startswith(("/v1/responses", "/v1/messages", "/api/")) == for_agents
        if is_chosen and (mode is schemathesis.GenerationMode.POSITIVE or operation.method == "post"):
            check()
    assert statuses[200 if mode is schemathesis.GenerationMode.POSITIVE else 400] > 10
