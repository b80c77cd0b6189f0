"""Every API's stream has its SDK's types, adds up to the whole response, and shows life while the model is silent."""

import json
from collections import defaultdict
from contextlib import ExitStack

import anthropic
import httpx2
import ollama
import openai
import pytest

from foredraft.server.api import delivery
from foredraft.server.errors import ApiError
from tests.support.apis import PATHS, asking, clients, events_in
from tests.support.front import front
from tests.support.servers import wait_until

OPENING = ["<tool_call>", '{"name": "weather", ', '"arguments": {"ci', 'ty": "Os']
CALL = [*OPENING, "l", 'o"}}', "</tool_call>"]
SCRIPTS = {
    "text": ["Ro", "ses\u2028é", "stop"],
    "nothing": ["stop"],
    "everything": ["<think>", "Hm", "m.", "</think>", "Wait.", *CALL, "".join(CALL), "Done.", "stop"],
    "cut thought": ["<think>", "Hm", "length"],
    "cut call": [*OPENING, "length"],
    "broken call": [*OPENING, '"lo"}}</tool_call>', *CALL, "stop"],
}
each_script = pytest.mark.parametrize("script", SCRIPTS)
each_path = pytest.mark.parametrize("path", PATHS)


@pytest.fixture(scope="module")
def server():
    with front() as running, ExitStack() as stack:
        running.openai, running.anthropic, running.ollama = map(stack.enter_context, clients(running.url))
        yield running


def both(server, path, script, **fields):
    server.engine.script = SCRIPTS[script]
    whole, streamed = (server.http.post(path, json=asking(path, stream=each, **fields)) for each in (False, True))
    return whole.json(), events_in(path, streamed.text)


def anonymous(value):
    """Without what differs between two responses."""
    if isinstance(value, list):
        return list(map(anonymous, value))
    if not isinstance(value, dict):
        return value
    varying = ("id", "call_id", "created_at")
    return {key: anonymous(item) for key, item in value.items() if key not in varying and "duration" not in key}


@each_script
def test_a_chat_completion(server, script):
    whole, chunks = both(server, "/v1/chat/completions", script)
    choice = openai.types.chat.ChatCompletion.model_validate(whole).choices[0]
    deltas, calls = [chunk["choices"][0]["delta"] for chunk in chunks], defaultdict(str)
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        assert ("id" in call) == ("name" in call["function"]) == (call["index"] not in calls)
        calls[call["index"]] += call["function"]["arguments"]
    assert list(calls.values()) == [call.function.arguments for call in choice.message.tool_calls or ()]
    for kind in ("content", "reasoning"):
        assert "".join(delta.get(kind, "") for delta in deltas) == (getattr(choice.message, kind, None) or "")
    assert chunks[-1]["choices"][0]["finish_reason"] == choice.finish_reason


@each_script
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "top_logprobs": 1},
        {"tools": [{"type": "custom", "name": "weather"}]},
    ],
    ids=["plain", "summary", "custom"],
)
def test_a_response(server, script, fields):
    whole, events = both(server, "/v1/responses", script, **fields)
    openai.types.responses.Response.model_validate(whole)
    assert anonymous(events[-1]["response"]) == anonymous(whole)
    assert events[-1]["type"] == ("response.incomplete" if "cut" in script else "response.completed")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    for item in done:
        own = [event for event in events if event.get("item_id") == item["id"]]
        parts = item.get("content") or item.get("summary")
        text = parts[0]["text"] if parts else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in own) == text
    with server.openai.responses.stream(**asking("/v1/responses", **fields)) as stream:
        assert [event.type for event in stream] == [event["type"] for event in events]


@each_script
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_message(server, script, display):
    fields = {"max_tokens": 99, "thinking": {"type": "adaptive", "display": display}}
    whole, _ = both(server, "/v1/messages", script, **fields)
    with server.anthropic.messages.stream(**asking("/v1/messages", **fields)) as stream:
        summed = stream.get_final_message()
    expected = anthropic.types.Message.model_validate(whole)
    assert anonymous(summed.to_dict(exclude_none=True)) == anonymous(expected.to_dict(exclude_none=True))
    assert (summed.usage.input_tokens, summed.usage.cache_read_input_tokens) == (8, 32)
    assert ("Hm" in json.dumps(whole["content"][:1]).split("signature")[0]) == (
        display != "omitted" and "<think>" in SCRIPTS[script]
    )


@each_script
def test_ollamas_lines(server, script):
    whole, lines = both(server, "/api/chat", script)
    message = ollama.ChatResponse.model_validate(whole).message
    for kind in ("content", "thinking"):
        assert "".join(line["message"].get(kind, "") for line in lines) == (getattr(message, kind) or "")
    calls = [call for line in lines for call in line["message"].get("tool_calls", ())]
    assert anonymous(calls) == anonymous(whole["message"].get("tool_calls", []))
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]
    assert anonymous(lines[-1] | {"message": None}) == anonymous(whole | {"message": None})


def test_each_api_has_all_of_a_reply_in_its_order(server):
    chat, response, message, line = (both(server, path, "everything")[0] for path in PATHS)
    oslo = {"city": "Oslo"}
    assert chat["choices"][0]["finish_reason"] == "tool_calls"
    assert [json.loads(each["function"]["arguments"]) for each in chat["choices"][0]["message"]["tool_calls"]] == [
        oslo
    ] * 2
    assert [item["type"] for item in response["output"]] == ["reasoning", "message", *["function_call"] * 2, "message"]
    shown = [block.get("thinking") or block.get("text") or block["input"] for block in message["content"]]
    assert (shown, message["stop_reason"]) == (["Hmm.", "Wait.", oslo, oslo, "Done."], "tool_use")
    assert [call["function"]["arguments"] for call in line["message"]["tool_calls"]] == [oslo] * 2


def test_half_a_call_cannot_pass_for_a_whole_one(server):
    chat, response, message, line = (both(server, path, "cut call")[0] for path in PATHS)
    custom, _ = both(server, "/v1/responses", "cut call", tools=[{"type": "custom", "name": "weather"}])
    assert chat["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Os'
    assert (response["output"][0]["status"], custom["output"][0]["input"]) == ("incomplete", "")
    assert (message["content"][0]["input"], message["stop_reason"]) == ({}, "model_context_window_exceeded")
    assert (line["message"], line["done_reason"]) == ({"role": "assistant", "content": "".join(OPENING)}, "length")


@pytest.mark.parametrize("path", PATHS[:3])
def test_arguments_arrive_before_the_call_ends(server, path):
    server.engine.script = OPENING
    with server.http.stream("POST", path, json=asking(path, stream=True)) as response:
        assert any('{\\"city\\": \\"Os"' in line for line in response.iter_lines())


@each_path
def test_a_stream_shows_life_during_a_long_prefill(server, path, monkeypatch):
    monkeypatch.setattr(delivery, "_SILENT_SECONDS", 0.01)
    server.engine.script = []
    sign = {"/v1/responses": "event: response.in_progress", "/v1/messages": "event: ping", "/api/chat": '"done":false'}
    with server.http.stream("POST", path, json=asking(path, stream=True)) as response:
        pieces, text = response.iter_text(), ""
        while text.count(sign.get(path, ": keep-alive")) < 3:
            text += next(pieces)
        server.engine.go_on("Roses", "stop")
        events = events_in(path, text + "".join(pieces))
    assert "Roses" in json.dumps(events)
    assert path != "/v1/messages" or [event["type"] for event in events].count("message_start") == 1


@each_path
def test_a_whole_response_that_takes_long_shows_life_too(server, path, monkeypatch):
    monkeypatch.setattr(delivery, "_SILENT_SECONDS", 0.01)
    monkeypatch.setattr(delivery, "_HEADERS_SECONDS", 0.01)
    server.engine.script = []

    def read(*script):
        with server.http.stream("POST", path, json=asking(path, stream=False)) as response:
            pieces = response.iter_text()
            assert next(pieces).isspace()
            server.engine.go_on(*script)
            return json.loads("".join(pieces))

    assert "Roses" in json.dumps(read("Roses", "stop"))
    with pytest.raises(httpx2.RemoteProtocolError):
        read(ApiError("the replica has died", status=503))


@each_path
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_request(server, path, stream):
    server.engine.script, num_tasks = [], len(server.engine.tasks)
    with pytest.raises(httpx2.ReadTimeout):
        server.http.post(path, json=asking(path, stream=stream), timeout=httpx2.Timeout(30, read=0.05))
    wait_until(lambda: len(server.engine.tasks) > num_tasks and server.engine.job_id in server.engine.cancelled)


def test_an_error_in_a_stream_reaches_each_sdk(server):
    server.engine.script = ["Ro", ApiError("the replica has died", status=503)]
    with pytest.raises(openai.APIError, match="has died"):
        list(server.openai.chat.completions.create(**asking("/v1/chat/completions", stream=True)))
    with pytest.raises(anthropic.APIStatusError, match="has died"):
        list(server.anthropic.messages.create(**asking("/v1/messages", stream=True, max_tokens=9)))
    with pytest.raises(ollama.ResponseError, match="has died"):
        list(server.ollama.chat(**asking("/api/chat", stream=True)))
    failed = server.http.post("/v1/responses", json=asking("/v1/responses", stream=True))
    last = events_in("/v1/responses", failed.text)[-1]
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "the replica has died")
