"""The official SDKs of the four APIs, against a real server whose model recites."""

import json
from contextlib import ExitStack

import anthropic
import pytest

from tests.support.apis import PATHS, TOOLS, clients, conversation
from tests.support.scripted import ANSWER, QUESTION

ASKED = {"role": "user", "content": QUESTION}
ROSES = "Roses are <b>red</b><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def sdks(reciter):
    with ExitStack() as stack:
        yield [stack.enter_context(client) for client in clients(reciter.url, reciter.api_key)]


def weather(city):
    return {"Oslo": "17 degrees"}[city]


@pytest.mark.parametrize("stored", [False, True])
def test_openais_responses_use_a_tool(reciter, sdks, stored):
    options = {
        "model": reciter.model,
        "tools": TOOLS["/v1/responses"],
        "temperature": 0,
        "reasoning": {"effort": "high"},
    }
    with sdks[0].responses.stream(input=[ASKED], **options) as stream:
        first = stream.get_final_response()
    thought, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
    history = (
        {"previous_response_id": first.id, "input": [result]} if stored else {"input": [ASKED, thought, call, result]}
    )
    second = sdks[0].responses.create(**history, **options)
    assert (thought.content[0].text, second.output_text) == ("Hm, a tool.", ANSWER)
    assert second.usage.input_tokens_details.cached_tokens > 0
    counted = sdks[0].responses.input_tokens.count(**history, tools=options["tools"])
    assert counted.input_tokens == second.usage.input_tokens


def test_openais_chat_uses_a_tool(reciter, sdks):
    options = {"model": reciter.model, "tools": TOOLS["/v1/chat/completions"], "temperature": 0}
    message = sdks[0].chat.completions.create(messages=[ASKED], **options).choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
    assert (
        sdks[0].chat.completions.create(messages=[ASKED, message, result], **options).choices[0].message.content
        == ANSWER
    )


def test_anthropics_uses_a_tool(reciter, sdks):
    options = {
        "model": reciter.model,
        "tools": TOOLS["/v1/messages"],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    sampling = {"max_tokens": 64_000, "extra_body": {"temperature": 0}}
    with sdks[1].messages.stream(messages=[ASKED], **options, **sampling) as stream:
        first = stream.get_final_message()
    call = first.content[1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    messages = [ASKED, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = sdks[1].messages.create(messages=messages, timeout=120, **options, **sampling)
    assert (first.stop_reason, second.stop_reason, second.content[0].text) == ("tool_use", "end_turn", ANSWER)
    counted = sdks[1].messages.count_tokens(messages=messages, **options).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens > second.usage.input_tokens


def test_anthropics_tool_runner_goes_on_without_a_thread(reciter, sdks):
    options = {"max_tokens": 99, "tools": [anthropic.beta_tool(weather)], "extra_body": {"temperature": 0}}
    runner = sdks[1].beta.messages.tool_runner(model=reciter.model, messages=[ASKED], max_iterations=2, **options)
    assert runner.until_done().content[0].text == ANSWER


def test_a_message_says_why_it_ended(reciter, sdks):
    def ending(**options):
        message = sdks[1].messages.create(
            model=reciter.model, messages=[ASKED], extra_body={"temperature": 0}, **options
        )
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending(max_tokens=2) == ("Roses are ", "max_tokens", None)
    assert ending(max_tokens=9, stop_sequences=["red", "are"]) == ("Roses ", "stop_sequence", "are")


def test_ollamas_uses_a_tool(reciter, sdks):
    options = {"model": reciter.model, "tools": [weather], "think": True, "options": {"temperature": 0}}
    message = sdks[2].chat(messages=[ASKED], **options).message
    result = {"role": "tool", "tool_name": "weather", "content": weather(**message.tool_calls[0].function.arguments)}
    lines = sdks[2].chat(messages=[ASKED, message, result], stream=True, **options)
    assert (message.thinking, "".join(line.message.content for line in lines)) == ("Hm, a tool.", ANSWER)


def test_ollama_generates_from_a_context_or_a_raw_prompt(reciter, sdks):
    options = {"model": reciter.model, "options": {"temperature": 0}}
    first = sdks[2].generate(prompt="Hi", **options)
    second = sdks[2].generate(prompt="Hi", context=first.context, **options)
    assert (first.response, second.context) == (ROSES, [*first.context, *first.context])
    assert sdks[2].generate(prompt="<5>", raw=True, **options).response == ANSWER
    assert sdks[2].show(reciter.model).modelinfo["llama.context_length"] == 32768


def test_one_conversation_and_seed_give_one_reply_through_all_four(reciter):
    sampling = {"temperature": 1000, "seed": 3}
    limits = [
        {"max_tokens": 8},
        {"max_output_tokens": 8},
        {"max_tokens": 8},
        {"options": sampling | {"num_predict": 8}},
    ]
    chat, response, message, line = (
        reciter.http.post(path, json=conversation(path) | sampling | limit).json()
        for path, limit in zip(PATHS, limits, strict=True)
    )
    text, num_tokens = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]
    assert text not in ROSES
    assert (response["output"][0]["content"][0]["text"], response["usage"]["input_tokens"]) == (text, num_tokens)
    assert (line["message"]["content"], line["prompt_eval_count"]) == (text, num_tokens)
    # Pages are shared only where every token is the same.
    assert (message["content"][0]["text"], message["usage"]["cache_read_input_tokens"]) == (
        text,
        (num_tokens - 1) // 32 * 32,
    )
