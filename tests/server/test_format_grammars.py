"""Each chat format's grammar and guide, token by token, and some whole replies of a model that recites."""

import json
from functools import cache
from typing import Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.chat.tools import Toolbox
from foredraft.tasks.errors import FieldError
from tests.support import scripted
from tests.support.formats import NEXT, SAMPLES, parsed
from tests.support.guided import HI, Model
from tests.support.servers import serving
from tests.support.work import fuzzing

CITY = {"properties": {"city": {"type": "string"}}, "required": ["city"], "additionalProperties": False}
OSLO = {"city": "Oslo"}
each_format = pytest.mark.parametrize("name", SAMPLES)
each_but_json = pytest.mark.parametrize("name", ["Qwen's XML", "Gemma", "LFM2"])


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: Model(tmp_path_factory.mktemp("model"), SAMPLES[name]))


def tool(parameters, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def forced(parameters, **fields):
    return {"tools": [tool(parameters, **fields)], "tool_choice": "required"}


@each_format
def test_a_forced_call_is_in_the_models_own_form_and_no_other(model_of, name):
    calls = {each: sample.call("f", OSLO) for each, sample in SAMPLES.items()}
    assert [each for each, call in calls.items() if model_of(name).takes(call, **forced(CITY))] == [name]


@each_format
@pytest.mark.parametrize("thinks", [False, True])
def test_a_grammar_starts_after_the_reasoning(model_of, name, thinks):
    sample = SAMPLES[name]
    call, answer = sample.call("f", OSLO), sample.header + json.dumps(OSLO)
    texts = [call, sample.call("f", {}), sample.call("g", OSLO), answer, f"{sample.header}No."]
    strict = {"tools": [tool(CITY, strict=True)]}
    described = {"json_schema": CITY | {"type": "object"}}
    for fields, expected in [
        (forced(CITY), [True, False, False, False, False]),
        (strict, [True, False, False, name != "Llama", True]),
        (described, [False, False, False, True, False]),
        (strict | described, [True, False, False, True, False]),
    ]:
        assert [model_of(name).takes(sample.thought("{So.") * thinks + text, **fields) for text in texts] == expected


@pytest.mark.parametrize("name", ["Hermes", "Qwen's XML", "Mistral's list", "Mistral", "Gemma", "LFM2"])
def test_calls_may_follow_text_or_one_another_or_end_unclosed_thinking(model_of, name):
    takes, sample = model_of(name).takes, SAMPLES[name]
    call, single = sample.call("f", OSLO), {"tools": [tool(CITY)], "parallel_tool_calls": False}
    assert [takes(f"Wait. {call}", **single), takes(call * 2, **single)] == [True, False]
    assert takes(call * 2, **forced(CITY))
    thoughts = [f"So. {call}", f"{call} or", sample.call("f", {}), sample.call("f", {}) + call, "So."]
    assert [takes(sample.opening + each, **forced(CITY)) for each in thoughts] == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Llama", '<|python_tag|>{"name": "f", "parameters": ARGUMENTS}'),
        ("Mistral", "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]ARGUMENTS"),
        ("Mistral's list", '[TOOL_CALLS] [{"name": "f", "arguments": ARGUMENTS}, {"name":"f","arguments":ARGUMENTS}]'),
        ("LFM2", """<|tool_call_start|>[f(city="A"), f(city='B')]<|tool_call_end|>"""),
        ("OLMo 3", '<function_calls>f(city="A")\nf(city="B")</function_calls>'),
        ("Harmony", " to=functions.f<|channel|>commentary json<|message|>ARGUMENTS"),
        ("Harmony", "<|channel|>analysis to=functions.f<|constrain|>json<|message|>ARGUMENTS"),
        (
            "Harmony",
            f"<|channel|>commentary<|message|>Plan.{NEXT}<|channel|>commentary to=functions.f<|message|>ARGUMENTS",
        ),
        ("Harmony", SAMPLES["Harmony"].thought("So.") * 2 + "<|channel|>final <|constrain|>json<|message|>{}"),
    ],
)
def test_other_ways_to_write_a_reply_are_left_alone(model_of, name, text):
    assert model_of(name).takes(text.replace("ARGUMENTS", json.dumps(OSLO)), tools=[tool(CITY, strict=True)])


STRINGS = st.text('aé😀"\\\n {:,<', max_size=4)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | STRINGS
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner))


def schema_of(value):
    if isinstance(value, dict):
        properties = {"b": {"type": "null"}} | {key: schema_of(item) for key, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": [{"type": "null"}, *map(schema_of, value)]}}
    return {"type": {str: "string", int: "integer", float: "number", bool: "boolean"}.get(type(value), "null")}


@each_format
@fuzzing(8)
@given(st.dictionaries(st.sampled_from(["a", "C", "a_b"]), VALUES, max_size=3))
def test_any_arguments_pass_their_schemas_grammar_and_are_read_back(model_of, name, arguments):
    sample, fields = SAMPLES[name], forced(schema_of(arguments), strict=True)
    text, toolbox = sample.call("f", arguments), Toolbox(functions=[fields["tools"][0]["function"]])
    assert model_of(name).takes(text, **fields)
    assert parsed(sample.format, [text], toolbox) == ("", "", [("f", arguments)])


class Node(pydantic.BaseModel):
    kind: Literal["leaf", "fork"]
    nodes: list["Node"] = []


@each_but_json
@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        ({"type": "integer", "minimum": 1, "maximum": 4}, [1, 4], [5, 1.5, "x"]),
        ({"type": "string", "enum": ["1", "no"]}, ["1", "no"], ["n", "non", ""]),
        ({"anyOf": [{"enum": ["none"]}, {"type": "integer"}, {"type": "null"}]}, ["none", 12, None], ["n", True]),
        ({"type": "string", "pattern": r"^\d/$|b"}, ["1/", "a bc"], ["1/1", "٣/"]),
        ({"type": "string", "minLength": 1, "maxLength": 2}, ["é", "\n😀"], ["", "abc"]),
        ({"type": "string", "format": "date-time"}, ["2024-02-29T10:00:00Z"], ["2024-02-30T10:00:00Z"]),
        ({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}, [[True] * 2], [[], [True] * 4]),
        ({"type": "array", "prefixItems": [{"const": 1}, {"const": "a"}], "items": False}, [[], [1, "a"]], [[1, 1]]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, [{}, {"a b": 1, "c": 2}], [{"a": "b"}]),
        ({"type": "object"}, [{"a": [{"b": None}, "c", 1.5]}], [[]]),
        ({"type": "array", "items": {"$ref": "#"}}, [[{"a": [{}]}]], [[[]], [{"b": 1}]]),
        ({"const": {"a": [1]}}, [{"a": [1]}], [{"a": []}]),
        (
            {"allOf": [{"$ref": "#/$defs/Node"}], "description": "A tree."},
            [{"kind": "fork", "nodes": [{"kind": "leaf"}]}],
            [{"kind": "fork", "nodes": [{}]}],
        ),
    ],
)
def test_a_schema_is_enforced_where_arguments_are_not_json(model_of, name, value, good, bad):
    parameters = {
        "type": "object",
        "properties": {"a": value},
        "additionalProperties": False,
        "$defs": Node.model_json_schema()["$defs"],
    }
    sample, fields = SAMPLES[name], forced(parameters, strict=True)
    texts = [sample.call("f", {"a": each}) for each in good + bad]
    assert [model_of(name).takes(text, **fields) for text in texts] == [True] * len(good) + [False] * len(bad)
    toolbox = Toolbox(functions=[fields["tools"][0]["function"]])
    assert [parsed(sample.format, [text], toolbox)[2][0][1]["a"] for text in texts[: len(good)]] == good


@each_but_json
@pytest.mark.parametrize(
    "extra",
    [
        {"type": "string", "pattern": "(?!x)"},
        {"type": "string", "format": "path"},
        {"type": "str"},
        {"$ref": "#/no"},
        {"type": "array", "uniqueItems": True},
    ],
)
def test_what_cannot_be_enforced_is_let_go_unless_the_function_is_strict(model_of, name, extra):
    parameters = {"properties": {"a": extra, "seats": {"type": "integer", "maximum": 4}}}
    texts = [SAMPLES[name].call("f", {"seats": seats, "z": 1}) for seats in (4, 5)]
    assert [model_of(name).takes(text, **forced(parameters)) for text in texts] == [True, False]
    with pytest.raises(FieldError, match="cannot be enforced"):
        model_of(name).guide(**forced(parameters, strict=True))


def test_a_strict_schema_that_is_beyond_qwens_tags_is_enforced_in_json(model_of):
    fields = forced({"properties": {"a": {"type": "string", "format": "ipv6"}}}, strict=True)
    texts = [SAMPLES["Hermes"].call("f", {"a": each}) for each in ("::1", "x")]
    assert [model_of("Qwen's XML").takes(text, **fields) for text in texts] == [True, False]


@each_but_json
def test_references_that_multiply_are_given_up(model_of, name):
    levels = {f"n{n}": {"anyOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 2} for n in range(20)} | {"n20": {"type": "null"}}
    parameters = {"properties": {"a": {"$ref": "#/$defs/n0"}}, "$defs": levels}
    assert model_of(name).takes(SAMPLES[name].call("f", {"a": 1}), **forced(parameters))


@each_format
@pytest.mark.parametrize("fields", [{}, {"guided_choice": ["a"]}])
def test_a_budget_closes_the_thinking(model_of, name, fields):
    model, sample = model_of(name), SAMPLES[name]
    guide = model.guide(thinking_token_budget=2, **fields)
    for token in model.tokens(f"{sample.opening}So"):
        guide.advance(token)
    for token in model.tokens(sample.closing):
        assert guide.allowed().nonzero()[0].tolist() == [token]
        guide.advance(token)
    assert guide.num_thinking_tokens == len(model.tokens(sample.thought("So")))
    assert model.takes(f"{sample.thought('So')}{sample.header}a", thinking_token_budget=2, **fields)


def test_harmony_cannot_think_anew_once_its_budget_is_spent(model_of):
    sample = SAMPLES["Harmony"]
    text = f"{sample.thought('So') * 2}{sample.header}a"
    assert [model_of("Harmony").takes(text, thinking_token_budget=budget) for budget in (2, 20)] == [False, True]


@each_format
def test_a_grammar_goes_on_from_what_the_prompt_began(model_of, name):
    sample, whole = SAMPLES[name], json.dumps(OSLO)
    for begun, rest in [
        (whole[:11], whole[11:]),
        (sample.thought("{") + sample.header + whole[:11], whole[11:]),
        (f"{sample.opening}So", sample.closing + sample.header + whole),
    ]:
        fields = {"messages": [*HI, {"role": "assistant", "content": begun}], "continue_final_message": True}
        fields["json_schema"] = CITY | {"type": "object"}
        texts = (rest, sample.header + whole)
        assert [model_of(name).takes(text, **fields) for text in texts] == [True, False]


def test_with_its_thinking_off_harmony_begins_inside_the_answer(model_of):
    assert model_of("Harmony").takes("a", guided_choice=["a"], enable_thinking=False)


ARGUMENTS = json.dumps(OSLO)
RECITALS = {
    "Mistral": ["[/THINK]", "[TOOL_CALLS]", "weather", "[ARGS]", ARGUMENTS, "</s>"],
    "Gemma": ["<channel|>", "<|tool_call>", "call:weather{days:3}", "<tool_call|>", "<|tool_response>"],
    "Harmony": [
        *("<|end|>", "<|start|>", "assistant", "<|channel|>", "commentary to=functions.weather"),
        *("<|message|>", ARGUMENTS, "<|call|>"),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Harmony", *(pytest.param(n, marks=pytest.mark.thorough) for n in ("Mistral", "Gemma"))]
)
def test_a_served_reply_comes_parsed(tmp_path, name):
    sample = SAMPLES[name]
    folder = scripted.save(tmp_path, sample.template, {"Well": [", hm", ".", *RECITALS[name]]}, sample.controls)
    messages = [*HI, {"role": "assistant", "content": f"{sample.opening}Well"}]
    with serving(folder, "--drafter", folder, "--threads", 1) as server:
        for choice, budget, reasoning in (("auto", None, ", hm."), ("required", None, ", hm."), ("auto", 1, ", hm")):
            extra = {"continue_final_message": True, "thinking_token_budget": budget}
            options = {"tools": [tool({"type": "object"}, "weather")], "tool_choice": choice, "stop": ["hm"]}
            (reply,) = server.chat(messages, max_tokens=30, extra_body=extra, **options).choices
            assert (reply.message.reasoning_content, reply.message.content) == (reasoning, None)
            assert ([call.function.name for call in reply.message.tool_calls], reply.finish_reason) == (
                ["weather"],
                "tool_calls",
            )


@each_format
@pytest.mark.parametrize("others", [False, {"type": "integer"}])
def test_optional_arguments_come_in_any_order_and_only_once(model_of, name, others):
    properties = {key: {"type": "integer"} for key in "abcd"}
    fields = forced({"properties": properties, "required": ["b", "c"], "additionalProperties": others}, strict=True)

    def takes(keys):
        """A dictionary cannot repeat a key, and Gemma's sample sorts them."""
        text = SAMPLES[name].call("f", {f"key{place}": 1 for place in range(len(keys))})
        for place, key in enumerate(keys):
            text = text.replace(f"key{place}", key)
        return model_of(name).takes(text, **fields)

    assert [keys for keys in ("bc", "abcd", "dbca", "bdac", "dabc") if not takes(keys)] == []
    assert [keys for keys in ("", "b", "dab", "abca", "bcc", "cb") if takes(keys)] == []
    assert takes("bcza") == bool(others)
