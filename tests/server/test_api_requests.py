"""What the clients of the Responses, Messages and Ollama APIs send, and the guards that it meets."""

import json

import anthropic
import ollama
import pytest

from foredraft.server.api.transcript import sealed
from tests.support import tiny
from tests.support.apis import CITY, PATHS, TOOLS, asking, conversation
from tests.support.chat import dialogue, saved_tokenizer
from tests.support.formats import SAMPLES
from tests.support.front import CONTEXT, REACHED_THE_ENGINE, front

RESPONSES, MESSAGES, CHAT, GENERATE = "/v1/responses", "/v1/messages", "/api/chat", "/api/generate"
POSTS = [RESPONSES, f"{RESPONSES}/input_tokens", MESSAGES, f"{MESSAGES}/count_tokens", CHAT, GENERATE, "/api/show"]
PICTURE = "data:image/png;base64,AAAA"
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def server():
    with front() as running:
        yield running


def task_of(server, path, body):
    """Sent with no JSON content type, as `curl -d` does."""
    response = server.http.post(path, content=json.dumps(body), headers={"Content-Type": "text/plain"})
    assert response.status_code == REACHED_THE_ENGINE, response.text
    return server.engine.tasks[-1]


def complaint(path, response):
    """The message, from the place that this API has for it."""
    body = response.json()
    if path.startswith("/api/"):
        assert isinstance(body["error"], str)
        return body["error"]
    if path.startswith(MESSAGES):
        return anthropic.types.ErrorResponse.model_validate(body).error.message
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]["message"]


@pytest.mark.parametrize("name", SAMPLES)
def test_one_conversation_gives_one_prompt_through_all_four(server, tmp_path, name):
    words = tiny.tokenizer()
    words.chat_template = SAMPLES[name].template + "{% for m in messages %}{{ m.reasoning_content }}{% endfor %}"
    tokenizer = saved_tokenizer(tmp_path, words)
    tasks = [task_of(server, path, conversation(path)) for path in PATHS]
    prompts = [tokenizer.render(dialogue(*task.prompts.messages), task.prompts) for task in tasks]
    assert prompts == prompts[:1] * 4
    assert all(word in prompts[0] for word in ("Be brief.", "Of a city.", "Hm.", "Wait.", "Oslo", "Mild."))
    assert len({(task.params.max_tokens, task.cache_salt) for task in tasks}) == 1


def test_what_codex_sends(server):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    goals = {"type": "namespace", "name": "goals", "description": "About goals.", "tools": TOOLS[RESPONSES]}
    items = [
        {"type": "message", "id": "msg_1", "role": "developer", "content": [{"type": "input_text", "text": "Code."}]},
        HI,
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": sealed("Hm.")},
        {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "***"},
        {"type": "function_call", "call_id": "c2", "namespace": "goals", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_image", "image_url": PICTURE}]},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done."},
    ]
    hints = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "client_metadata": {}}
    tools = [patch, goals, {"type": "web_search", "external_web_access": False}]
    body = {"input": items, "tools": tools, "reasoning": {"effort": "medium", "summary": "auto"}} | hints
    chat = task_of(server, RESPONSES, body).prompts
    assert [turn["role"] for turn in chat.messages] == ["developer", "user", "assistant", "tool", "tool", "user"]
    reply, (patching, weather) = chat.messages[2], chat.toolbox.functions
    assert [call["function"]["name"] for call in reply["tool_calls"]] == ["patch", "goals.weather"]
    assert (reply["reasoning_content"], reply["tool_calls"][0]["function"]["arguments"]) == ("Hm.", {"input": "***"})
    assert chat.messages[-1]["content"][0]["image_url"]["url"] == PICTURE
    assert "start: X" in json.dumps(patching)
    assert (weather["name"], weather["description"]) == ("goals.weather", "About goals.\n\nOf a city.")
    assert (chat.thinks, chat.insists_on_thinking) == (True, False)


def test_a_call_gets_its_namespace_and_a_custom_tool_its_text():
    tools = [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "run"}]}]
    with front() as server:
        server.engine.script = [SAMPLES["Hermes"].call("n.run", {"input": 'ls "a"\n'}), "stop"]
        (item,) = server.http.post(RESPONSES, json={"input": "Hi", "tools": tools}).json()["output"]
    assert (item["type"], item["namespace"], item["name"], item["input"]) == (
        "custom_tool_call",
        "n",
        "run",
        'ls "a"\n',
    )


def test_what_claude_code_sends(server):
    def sent(version, *messages):
        cached = {"type": "text", "text": "Code.", "cache_control": {"type": "ephemeral"}}
        body = {
            "model": "claude-haiku-4-5",
            "system": [{"type": "text", "text": f"x-anthropic-billing-header: cc_version={version};"}, cached],
            "messages": [HI, {"role": "system", "content": [cached]}, *messages],
            "tools": [*TOOLS[MESSAGES], {"name": "later", "input_schema": CITY, "defer_loading": True}],
            "max_tokens": 2 * CONTEXT,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "metadata": {"user_id": "u"},
        }
        return task_of(server, f"{MESSAGES}?beta=true", body).prompts

    def names(chat):
        return [function["name"] for function in chat.toolbox.functions]

    first = sent(1)
    assert first == sent(2)
    assert (first.messages[0]["content"], names(first), first.insists_on_thinking) == ("Code.", ["weather"], False)
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": sealed("Hm.")}]}
    found = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "later"}]}
    second = sent(3, thought, HI | {"content": [found]})
    assert (second.messages[3]["reasoning_content"], names(second)) == ("Hm.", ["weather", "later"])
    changes = [
        {"type": kind, "tool": {"type": "tool_reference", "name": name}}
        for kind, name in (("tool_addition", "later"), ("tool_removal", "weather"))
    ]
    assert names(sent(4, {"role": "system", "content": changes})) == ["later"]


@pytest.mark.parametrize("path", [MESSAGES, CHAT])
def test_a_last_message_of_the_assistant_is_continued(server, path):
    for begun in ("Roses", ""):
        chat = task_of(server, path, {"messages": [HI, {"role": "assistant", "content": begun}]}).prompts
        assert (chat.continue_final_message, chat.messages[-1]["content"]) == (bool(begun), begun or "Hi")


def test_ollamas_options(server):
    options = {"num_predict": 5, "temperature": 0.5, "repeat_penalty": 1.5, "stop": ["x"], "num_ctx": 2, "seed": 7}
    body = {"model": "m:latest", "options": options, "format": CITY, "think": False, "keep_alive": "5m", "new": 1}
    for path, fields in (
        (CHAT, {"messages": [HI | {"images": ["AAAA"]}]}),
        (GENERATE, {"prompt": "Hi", "images": ["AAAA"]}),
    ):
        task = task_of(server, path, body | fields)
        params = task.params
        assert (params.max_tokens, params.temperature, params.repetition_penalty, params.seed) == (5, 0.5, 1.5, 7)
        assert (params.stop_strings, task.output_format.value, task.prompts.thinks) == (("x",), CITY, False)
        assert len(task.prompts.image_parts) == 1
    raw = task_of(server, GENERATE, {"prompt": "Hi", "raw": True, "options": {"num_predict": -1, "seed": -1}})
    assert (raw.prompts, raw.params.max_tokens, raw.params.seed) == (["Hi"], None, None)


def test_ollamas_other_routes(server):
    with ollama.Client(server.url) as client:
        assert [each.model for each in client.list().models] == [each.model for each in client.ps().models] == ["m"]
        assert client.show("m").capabilities == ["completion", "tools"]
        assert client.chat("m").done_reason == client.generate("m", keep_alive=-1).done_reason == "load"
    assert server.http.get("/api/version").json()["version"].count(".") == 2
    assert server.http.head("/").status_code == 200


def test_the_models_in_anthropics_shape(server):
    (model,) = server.http.get("/v1/models", headers={"anthropic-version": "2023-06-01"}).json()["data"]
    assert anthropic.types.ModelInfo.model_validate(model).max_input_tokens == CONTEXT


@pytest.mark.parametrize(
    ("path", "choice", "expected"),
    [
        (RESPONSES, "required", (True, None, True)),
        (RESPONSES, {"type": "function", "name": "weather"}, (True, {"weather"}, False)),
        (RESPONSES, {"type": "allowed_tools", "tools": TOOLS[RESPONSES]}, (False, {"weather"}, True)),
        (RESPONSES, "none", None),
        (MESSAGES, {"type": "any", "disable_parallel_tool_use": True}, (True, None, False)),
        (MESSAGES, {"type": "tool", "name": "weather"}, (True, {"weather"}, False)),
        (MESSAGES, {"type": "none"}, None),
    ],
)
def test_the_choice_of_tools(server, path, choice, expected):
    toolbox = task_of(server, path, asking(path, tool_choice=choice)).prompts.toolbox
    assert (toolbox and (toolbox.required, toolbox.allowed, toolbox.parallel)) == expected


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (RESPONSES, {"tools": [{"type": "code_interpreter"}]}, "'code_interpreter'"),
        (RESPONSES, {"tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        (RESPONSES, {"input": [HI | {"content": [{"type": "input_file"}]}]}, "'input_file'"),
        (RESPONSES, {"input": []}, "input: it is required"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "c"}, "conversation: it is not supported"),
        (RESPONSES, {"top_logprobs": 21}, "--max-logprobs"),
        (
            RESPONSES,
            {"input": [HI | {"content": [{"type": "input_image", "image_url": "http://127.0.0.1/"}]}]},
            "input: image 1",
        ),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        (MESSAGES, {"tools": TOOLS[MESSAGES] * 2}, "same name"),
        (MESSAGES, {"stop_sequences": ["x"] * 65}, "stop_sequences: 65 is over"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]"),
        (CHAT, {"options": {"typical_p": 0.5}}, "options.typical_p"),
        (CHAT, {"options": {"stop": ["x" * 2000]}}, "options.stop: 2000 is over"),
        (GENERATE, {"prompt": "a", "suffix": "b"}, "suffix"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, path, fields, words):
    response = server.http.post(path, json=asking(path, **fields))
    assert (response.status_code, words in complaint(path, response)) == (400, True), response.text


@pytest.fixture(scope="module")
def guarded():
    with front(api_keys=["a", "b"], max_body_bytes=5000, max_json_values=200, max_stored_bytes=16_000) as running:
        yield running


@pytest.mark.parametrize("path", POSTS)
def test_the_guards_hold_and_answer_in_the_apis_own_shape(guarded, path):
    key = {"x-api-key": "a"}
    for status, words, headers, body in [
        (401, "API key", {}, {}),
        (401, "API key", {"x-api-key": "c"}, {}),
        (403, "may not use", key | {"Origin": "https://a.example"}, {}),
        (413, "--max-body-bytes", key, {"x": "x" * 5000}),
        (400, "--max-json-values", key, {"x": [[]] * 200}),
        (400, "JSON object", key, []),
        (404, "only m", key | {"Authorization": "Bearer other"}, asking(path, model="other")),
    ]:
        response = guarded.http.post(path, json=body, headers=headers)
        assert (response.status_code, words in complaint(path, response)) == (status, True)
    assert "no route" in complaint(path, guarded.http.put(path, headers=key))


@pytest.mark.parametrize("path", ["/api/tags", "/api/ps", "/api/version", f"{RESPONSES}/resp_1"])
def test_reading_needs_a_key_too(guarded, path):
    assert guarded.http.get(path).status_code == 401


def respond(server, key, **fields):
    server.engine.script = ["<think>Hm.</think>Roses", "stop"]
    return server.http.post(RESPONSES, json={"input": "Hi"} | fields, headers={"x-api-key": key})


def test_a_response_goes_on_from_a_stored_one_of_the_same_key(guarded):
    first = respond(guarded, "a", instructions="Once.").json()
    path, references = f"{RESPONSES}/{first['id']}", [HI, *({"id": item["id"]} for item in first["output"]), HI]
    reply = {"role": "assistant", "content": "Roses", "reasoning_content": "Hm."}
    for fields in ({"previous_response_id": first["id"]}, {"input": references}):
        assert respond(guarded, "a", store=False, **fields).status_code == 200
        assert guarded.engine.tasks[-1].prompts.messages == [HI, reply, HI]
        assert respond(guarded, "b", **fields).status_code == 404
    for method in ("GET", "DELETE"):
        assert guarded.http.request(method, path, headers={"x-api-key": "b"}).status_code == 404
    assert guarded.http.get(path, headers={"x-api-key": "a"}).json() == first
    assert guarded.http.delete(path, headers={"x-api-key": "a"}).json()["deleted"]
    assert respond(guarded, "a", input=references).status_code == 404
    unstored = respond(guarded, "a", store=False).json()["id"]
    assert respond(guarded, "a", previous_response_id=unstored).json()["error"]["code"] == "previous_response_not_found"


def test_the_store_is_bounded_and_no_key_pushes_out_anothers(guarded):
    def is_kept(key, id):
        return guarded.http.get(f"{RESPONSES}/{id}", headers={"x-api-key": key}).status_code == 200

    other = respond(guarded, "b").json()["id"]
    own = [respond(guarded, "a").json()["id"] for _ in range(6)]
    assert [is_kept("a", own[0]), is_kept("a", own[-1]), is_kept("b", other)] == [False, True, True]


def test_what_is_recalled_has_the_limits_of_a_body(guarded):
    item = respond(guarded, "a").json()["output"][1]
    response = respond(guarded, "a", input=[{"id": item["id"]}] * 40)
    assert "--max-json-values" in complaint(RESPONSES, response)
