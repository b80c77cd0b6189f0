"""With a model whose words are known, and whose drafts put several markers into one step."""

import json

import openai
import pytest

from foredraft.chat.tools import one_call_per_turn
from tests.support import scripted
from tests.support.servers import serving

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("clock", "weather")]
STRICT_TOOLS = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]


def outcome(server, cue, extra=None, opened=False, **options):
    """(reasoning, content, calls, finish reason), which must be the same drafted or plain, and streamed or whole."""
    found, usage = [], None
    for speculate in (False, True):
        body = {"chat_template_kwargs": {"cue": cue, "opened": opened}, "speculate": speculate} | (extra or {})
        whole = server.chat("Hi", max_tokens=200, extra_body=body, **options)
        deltas = [
            chunk.choices[0] for chunk in server.chat("Hi", max_tokens=200, extra_body=body, stream=True, **options)
        ]
        for parts, last in (
            ([whole.choices[0].message], whole.choices[0]),
            ([each.delta for each in deltas], deltas[-1]),
        ):
            functions = [call.function for part in parts for call in part.tool_calls or ()]
            calls = []
            for function in functions:  # in a stream, only a call's first piece has its name
                name, begun = (function.name, "") if function.name else calls.pop()
                calls.append((name, begun + function.arguments))
            calls = [(name, json.loads(arguments)) for name, arguments in calls]
            reasoning = "".join(getattr(part, "reasoning_content", "") for part in parts)
            found.append((reasoning, "".join(part.content or "" for part in parts), calls, last.finish_reason))
        usage = whole.usage.completion_tokens_details
    assert found == found[:1] * 4
    return found[0], usage


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"tool_choice": "required"}, {"parallel_tool_calls": False}, {"tools": STRICT_TOOLS}]
)
def test_one_step_ends_the_reasoning_and_makes_a_call(reciter, opened, options):
    found, usage = outcome(reciter, "<1>", opened=opened, **{"tools": TOOLS} | options)
    assert found[0::3] == ("Hm, a tool.", "tool_calls")
    assert (found[1], found[2][0][1]["city"] in ("Oslo", "Rome")) == ("", True)
    assert (usage.reasoning_tokens, usage.accepted_draft_tokens >= 3) == (4 - opened, True)
    assert options or found[2] == [("weather", {"city": "Oslo"})]


def test_with_no_tools_on_offer_a_call_is_content(reciter):
    expected = ("Hm, a tool.", f"<tool_call>{scripted.CALL}</tool_call>", [], "stop")
    assert outcome(reciter, "<1>")[0] == outcome(reciter, "<1>", tools=TOOLS, tool_choice="none")[0] == expected


def test_a_named_tool_is_called_once_whatever_the_model_would_say(reciter):
    (_, content, calls, _), _ = outcome(
        reciter, "<2>", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "clock"}}
    )
    assert (content, [name for name, _ in calls]) == ("", ["clock"])
    assert outcome(reciter, "<2>", tools=STRICT_TOOLS)[0][1].startswith("Roses are")


def test_a_grammar_starts_right_after_the_marker_inside_a_block(reciter):
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    (reasoning, content, _, reason), usage = outcome(reciter, "<1>", response_format=wanted)
    assert (reasoning, list(json.loads(content)), reason) == ("Hm, a tool.", ["city"], "stop")
    assert usage.accepted_draft_tokens >= 3
    (_, content, _, _), usage = outcome(reciter, "<4>", response_format={"type": "json_object"})
    assert (content, usage.accepted_draft_tokens) == (scripted.SCRIPTS["<4>"][0], 1)


@pytest.mark.parametrize(("budget", "reasoning"), [(0, ""), (1, "Hm,"), (2, "Hm, a tool."), (9, "Hm, a tool.")])
def test_a_budget_closes_the_thinking_in_mid_block_and_drafting_goes_on(reciter, budget, reasoning):
    found, usage = outcome(reciter, "<1>", {"thinking_token_budget": budget}, tools=TOOLS)
    assert found == (reasoning, "", [("weather", {"city": "Oslo"})], "tool_calls")
    assert (usage.reasoning_tokens, usage.accepted_draft_tokens >= 3) == (2 + min(budget, 2), True)


def test_calls_and_results_go_back_through_the_template(reciter):
    message = reciter.chat("Hi", tools=TOOLS, extra_body={"chat_template_kwargs": {"cue": "<1>"}}).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    assert reciter.chat([message, result], tools=TOOLS).choices[0].finish_reason == "stop"
    tokens = reciter.http.post("/tokenize", json={"messages": [message.model_dump(), result], "tools": TOOLS}).json()[
        "tokens"
    ]
    prompt = reciter.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert '"name": "clock"' in prompt
    assert "<s>assistant:weather(Oslo)</s><s>tool:rain</s>" in prompt


@pytest.mark.parametrize(
    ("call_ids", "result_ids", "expected"),
    [
        ("abc", "cab", "2c0a1b"),
        ("aba", "aab", "0a2a1b"),
        ("abc", "xab", "0x1a2b"),
        ("abc", "b", "1b02"),
        ("a", "aa", "0aa"),
    ],
)
def test_a_result_follows_its_own_call_or_else_the_first_that_waits(call_ids, result_ids, expected):
    messages = [{"role": "assistant", "tool_calls": [{"id": id, "number": n} for n, id in enumerate(call_ids)]}]
    messages += [{"role": "tool", "tool_call_id": id} for id in result_ids]
    turns = one_call_per_turn(messages * 2)
    assert "".join(turn.get("tool_call_id") or str(turn["tool_calls"][0]["number"]) for turn in turns) == expected * 2


def test_a_call_of_an_earlier_turn_claims_no_result():
    messages = [{"role": "assistant", "tool_calls": [{"id": id} for id in ids]} for ids in ("ab", "cd")]
    turns = one_call_per_turn([*messages, {"role": "tool", "tool_call_id": "b"}])
    assert "".join(turn["tool_calls"][0]["id"] if "tool_calls" in turn else "=" for turn in turns) == "abc=d"


def test_a_stop_string_in_the_reasoning_ends_nothing(reciter):
    found, _ = outcome(reciter, "<1>", stop=["a tool", "weather"])
    assert found == ("Hm, a tool.", '<tool_call>{"name": "', [], "stop")


def test_reasoning_can_be_left_out_of_the_response(reciter):
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        found, usage = outcome(reciter, "<1>", fields, tools=TOOLS)
        assert (found, usage.reasoning_tokens) == (("", "", [("weather", {"city": "Oslo"})], "tool_calls"), 4)


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    """It never closes its thinking. Its template has a switch, which is off for those who name none."""
    scripts = {
        "<1>": ["<think>", "Hm.", "<tool_call>", scripted.CALL, "</tool_call>", "</s>"],
        "<2>": ["Roses 😀", "</s>"],
    }
    template = scripted.TEMPLATE.replace("cue | default('<2>')", "'<2>' if enable_thinking is false else '<1>'")
    template = template.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}") + "{{ verbosity }}"
    folder = scripted.save(tmp_path_factory.mktemp("hasty"), template, scripts)
    with serving(folder, "--drafter", folder, "--threads", 1, "--reasoning", "off") as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"tools": STRICT_TOOLS}])
def test_a_call_that_ends_unclosed_thinking_is_the_call(hasty, options):
    found, _ = outcome(hasty, None, reasoning_effort="low", **{"tools": TOOLS} | options)
    assert found == ("Hm.", "", [("weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.slow
def test_thinking_that_would_end_without_the_required_answer_is_closed(hasty):
    (reasoning, content, _, reason), _ = outcome(hasty, None, {"guided_choice": ["a"]}, reasoning_effort="low")
    assert (reasoning, content, reason) == (f"Hm.<tool_call>{scripted.CALL}</tool_call>", "a", "stop")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        *(({"reasoning_effort": level}, level != "none") for level in ("none", "low", "medium", "high")),
        ({"enable_thinking": True}, True),
        ({"reasoning": {"enabled": True}}, True),
        ({"reasoning": {"effort": "high"}, "enable_thinking": False}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}, "enable_thinking": False}, False),
    ],
)
def test_a_request_switches_thinking_over_the_servers_default(hasty, fields, thinks):
    assert hasattr(hasty.chat("Hi", extra_body=fields).choices[0].message, "reasoning_content") == thinks


@pytest.mark.slow
def test_reasoning_details_and_verbosity_reach_the_template(hasty):
    details = [{"type": "reasoning.text", "text": "So.", "index": 0}, {"type": "reasoning.encrypted", "data": "x"}]
    body = {"messages": [{"role": "assistant", "content": "a", "reasoning_details": details}], "verbosity": "low"}
    tokens = hasty.http.post("/tokenize", json=body).json()["tokens"]
    assert hasty.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "<s>assistant:So.a</s><s><2>low"


@pytest.mark.slow
def test_llamas_format(tmp_path):
    with serving(
        scripted.save(tmp_path, scripted.TEMPLATE.replace("<tool_call>", "ipython")), "--drafter", tmp_path
    ) as server:
        for tools in (TOOLS, STRICT_TOOLS):
            assert outcome(server, "<4>", tools=tools)[0] == ("", "", [("weather", {"city": "Rome"})], "tool_calls")
        (_, content, calls, _), _ = outcome(server, "<2>", tools=TOOLS[:1], tool_choice="required")
        assert (content, [name for name, _ in calls]) == ("", ["clock"])
        assert outcome(server, "<4>", tools=TOOLS[:1])[0][1:3] == (scripted.SCRIPTS["<4>"][0], [])
        assert outcome(server, "<2>", tools=STRICT_TOOLS)[0][1].startswith("Roses are")
        calls = [{"id": city, "function": {"name": "f", "arguments": f'{{"city": "{city}"}}'}} for city in "AB"]
        messages = [{"role": "system", "content": "1"}, {"role": "developer", "content": "2"}]
        messages += [{"role": "assistant", "tool_calls": calls}]
        messages += [{"role": "tool", "tool_call_id": city, "content": city.lower()} for city in "BA"]
        tokens = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
        turns = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"].split("</s><s>")
        assert turns[:5] == ["<s>system:1\n\n2", "assistant:f(B)", "tool:b", "assistant:f(A)", "tool:a"]
        with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
            server.chat("Hi", reasoning_effort="high")
