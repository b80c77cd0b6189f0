"""One conversation in each API's words, and each API's stream read with its SDK's own types."""

import json

import anthropic
import ollama
import openai
import pydantic

CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Of a city.", "parameters": CITY}
TOOLS = {
    "/v1/chat/completions": [{"type": "function", "function": WEATHER}],
    "/v1/responses": [{"type": "function", "strict": False, **WEATHER}],
    "/v1/messages": [{"name": "weather", "description": "Of a city.", "input_schema": CITY}],
    "/api/chat": [{"type": "function", "function": WEATHER}],
}
PATHS = list(TOOLS)

_RESPONSE_EVENT = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
_MESSAGE_EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


def asking(path, text="Hi", **fields):
    key = "input" if path.startswith("/v1/responses") else "messages"
    return {"model": "m", key: [{"role": "user", "content": text}], "tools": TOOLS.get(path)} | fields


def conversation(path):
    """With a system message, reasoning, text beside a call, and its result."""
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it cold?"}
    arguments, said = {"city": "Oslo"}, {"role": "assistant", "content": "Wait."}
    function = {"name": "weather", "arguments": json.dumps(arguments)}
    result = {"role": "tool", "tool_call_id": "c1", "content": "Mild."}
    match path:
        case "/v1/chat/completions":
            calling = {"reasoning": "Hm.", "tool_calls": [{"id": "c1", "function": function}]}
            fields = {"messages": [system, user, said | calling, result]}
        case "/api/chat":
            calling = {"thinking": "Hm.", "tool_calls": [{"id": "c1", "function": function | {"arguments": arguments}}]}
            fields = {"messages": [system, user, said | calling, {"role": "tool", "content": "Mild."}], "stream": False}
        case "/v1/responses":
            items = [
                user | {"content": [{"type": "input_text", "text": user["content"]}]},
                {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
                said,
                {"type": "function_call", "call_id": "c1", **function},
                {"type": "function_call_output", "call_id": "c1", "output": "Mild."},
            ]
            fields = {"instructions": system["content"], "input": items}
        case "/v1/messages":
            blocks = [
                {"type": "thinking", "thinking": "Hm.", "signature": "of another server"},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": arguments},
            ]
            results = [{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "Mild."}]}]
            messages = [user, said | {"content": blocks}, user | {"content": results}]
            fields = {"system": system["content"], "messages": messages}
    return {"tools": TOOLS[path]} | fields


def events_in(path, text):
    """As plain JSON, each after it has passed its SDK's type."""
    if path.startswith("/api/"):
        events = list(map(json.loads, text.splitlines()))
        for event in events:
            (ollama.ChatResponse if path == "/api/chat" else ollama.GenerateResponse).model_validate(event)
        return events
    events = []
    for frame in text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in frame.splitlines())
        if "data" not in fields:
            continue
        events.append(event := json.loads(fields["data"]))
        assert fields.get("event") == event.get("type")
        if path == "/v1/responses":
            _RESPONSE_EVENT.validate_python(event)
        elif path == "/v1/chat/completions":
            openai.types.chat.ChatCompletionChunk.model_validate(event)
        elif event["type"] != "ping":
            _MESSAGE_EVENT.validate_python(event)
    return events


def clients(url, key="none"):
    """OpenAI's, Anthropic's and Ollama's."""
    return (
        openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0),
        anthropic.Anthropic(base_url=url, api_key=key, max_retries=0),
        ollama.Client(url, headers={"Authorization": f"Bearer {key}"}),
    )
