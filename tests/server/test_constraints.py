"""Grammars and their guide, token by token, with no model."""

import json
import threading
import uuid
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.chat.thinking import Thinking
from foredraft.sampling.guide import Guide
from foredraft.server.api.openai import schema, translation
from foredraft.server.settings import ServerConfig
from foredraft.tasks.errors import FieldError
from foredraft.tasks.preparation import Preparer
from tests.support import scripted, tiny
from tests.support.engines import engine_with, loaded_target
from tests.support.work import fuzzing

PIECES = ['{"', "{\n", '":', '": "', ' "', '",', '"}', "  ", "\n\n", "\n  ", "name", "na", "city", ">\n"]
SCRIPTS = {"<1>": ["<think>", "</think>", "<tool_call>", "</tool_call>"]}
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "A"}}\n</tool_call>'


@pytest.fixture(scope="module", params=["marker tokens", "spelled markers"])
def prepare(request, tmp_path_factory):
    scripts = {"<2>": PIECES} | (SCRIPTS if request.param == "marker tokens" else {})
    return Preparer(engine_with(loaded_target(scripted.save(tmp_path_factory.mktemp("model"), scripts=scripts))))


def task_of(**fields):
    return translation.chat_task(schema.ChatRequest.model_validate({"messages": HI} | fields), ServerConfig())


def guide_of(prepare, **fields):
    return prepare(task_of(**fields)).submissions[0][3].guide


def described(described, **fields):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": described} | fields}}


def tool(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def lets_through(prepare, guide, text, choose=max):
    """Whether each token is allowed in its turn, and then the end. `choose` picks the next token's length."""
    ids, rest = {spelling: id for id, spelling in enumerate(prepare.lexicon.token_bytes)}, text.encode()
    markers = [marker.encode() for marker in SCRIPTS["<1>"] if marker.encode() in ids]
    while rest:
        sizes = [len(each) for each in markers if rest.startswith(each)]
        size = choose(sizes or [size for size in range(1, 5) if len(rest) >= size and rest[:size] in ids])
        if (allowed := guide.allowed()) is not None and not allowed[ids[rest[:size]]]:
            return False
        guide.advance(ids[rest[:size]])
        rest = rest[size:]
    return bool(guide.allowed()[tiny.END])


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text('aé😀"\\\n {', max_size=4)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner))
STYLES = st.fixed_dictionaries(
    {
        "indent": st.sampled_from([None, 0, 2, 4, "\t"]),
        "separators": st.sampled_from([None, (",", ":"), (",", " : ")]),
        "ensure_ascii": st.booleans(),
    }
)


@fuzzing(60)
@given(VALUES, STYLES, st.sampled_from(["object", "schema", "required", "auto"]), st.booleans(), st.randoms())
def test_a_reply_that_fits_is_left_alone_however_it_is_spaced_and_cut(prepare, value, style, kind, thinks, random):
    value = {"city": "A", "more": value}
    if kind in ("object", "schema"):
        fields = described(CITY) if kind == "schema" else {"response_format": {"type": "json_object"}}
        text = json.dumps(value, **style) + "\n"
    else:
        fields = {"tools": [tool(CITY), tool({}, "g")], "tool_choice": kind, "parallel_tool_calls": kind == "required"}
        edge = "\n" * bool(style["indent"])
        call = f"<tool_call>{edge}{json.dumps({'name': 'f', 'arguments': value}, **style)}{edge}</tool_call>"
        text = f"{call}\n{call}" if kind == "required" else f"Wait. {call}"
    guide = guide_of(prepare, chat_template_kwargs={"opened": thinks}, **fields)
    assert lets_through(prepare, guide, "Hm.</think>\n\n" * thinks + text, random.choice)


@pytest.mark.parametrize("text", ["\n\n\n{}", "{" + " " * 5 + "}", "{\n\n\n}", "{\n" + " " * 81 + "}", "{}\n\n\n"])
def test_whitespace_cannot_run_away(prepare, text):
    assert not lets_through(prepare, guide_of(prepare, response_format={"type": "json_object"}), text)


def test_a_blank_line_may_follow_the_reasoning_before_a_choice(prepare):
    for gap, fits in (("\n\n", True), ("", True), ("\n" * 9, False)):
        guide = guide_of(prepare, guided_choice=["a"], chat_template_kwargs={"opened": True})
        assert lets_through(prepare, guide, f"</think>{gap}a") == fits


SEATS = {"seats": {"type": "integer", "minimum": 1, "maximum": 4}}


@pytest.mark.parametrize("as_tool", [False, True])
@pytest.mark.parametrize(
    ("extra", "good", "bad"),
    [
        ({"type": "string", "pattern": "^(?!X)[A-Z]{3}$", "maxLength": 3}, "ABC", "ABCD"),
        ({"type": "array", "items": {"anyOf": [{"type": "string", "pattern": r"\bx"}]}}, ["x"], [1]),
        ({"$ref": "#/$defs/Code"}, "A", 1),
        (
            {"patternProperties": {"a": {"type": "null"}, "b": {"type": "boolean"}}, "additionalProperties": False},
            {"a": None, "b": True},
            {"a": 1},
        ),
        ({"type": "object", "propertyNames": {"pattern": "^[a-z]+$"}}, {"a": 1}, {"A": 1}),
        ({"type": "object", "propertyNames": {"pattern": "^(?=a)"}}, {"a": 1}, 1),
        ({"propertyNames": {"maxLength": 2}}, {"ab": 1}, {"abc": 1}),
        ({"propertyNames": {"minLength": 2}}, {"abc": 1}, {"a": 1}),
        ({"propertyNames": {"format": "uuid"}}, {str(uuid.UUID(int=1)): 1}, {"a": 1}),
        ({"properties": {"a": {"type": "null"}}, "minProperties": 1}, {"a": None}, {"a": 1}),
        ({"properties": {"a": {}, "b": {}}, "additionalProperties": False, "minProperties": 1}, {"b": 1}, {}),
        (
            {"properties": {"a": {}, "b": {}}, "additionalProperties": False, "minProperties": 2},
            {"a": 1, "b": 1},
            {"c": 1},
        ),
    ],
)
def test_only_what_cannot_be_enforced_is_let_go(prepare, as_tool, extra, good, bad):
    parameters = {"type": "object", "properties": SEATS | {"pattern": extra}, "required": ["seats"]}
    parameters["$defs"] = {"Code": {"type": "string", "pattern": "(?<!x)"}}
    fields = {"tools": [tool(parameters)], "tool_choice": "required"} if as_tool else described(parameters)

    def fits(value):
        text = json.dumps(value)
        text = f'<tool_call>{{"name": "f", "arguments": {text}}}</tool_call>' if as_tool else text
        return lets_through(prepare, guide_of(prepare, **fields), text)

    values = [{"seats": 4, "pattern": good}, {"seats": 4, "pattern": bad}, {"seats": 5}, {}]
    assert list(map(fits, values)) == [True, False, False, False]


def test_a_mistake_in_one_parameter_of_a_tool_costs_only_that_one(prepare):
    parameters = {"properties": SEATS | {"a": {"type": "str"}, "b": {"$ref": "#/no"}}, "required": ["seats"]}
    for seats in (4, 5):
        guide = guide_of(prepare, tools=[tool(parameters)], tool_choice="required")
        assert lets_through(prepare, guide, CALL.replace('"city"', f'"seats": {seats}, "a"')) == (seats == 4)


class Record(pydantic.BaseModel):
    tags: set[str]
    path: Path
    data: bytes
    id: pydantic.UUID4
    counts: dict[Literal["a", "b"], int]


def test_pydantics_schemas_are_enforced_as_far_as_can_be_unless_they_are_strict(prepare):
    good = {"tags": ["a"], "path": "/a", "data": "b", "id": str(uuid.UUID(int=1, version=4)), "counts": {"b": 1}}
    for change in ({}, {"tags": [1]}, {"id": str(uuid.UUID(int=1, version=1))}, {"counts": {"c": 1}}):
        guide = guide_of(prepare, **described(Record.model_json_schema()))
        assert lets_through(prepare, guide, json.dumps(good | change)) == (not change)
    with pytest.raises(FieldError, match="uniqueItems"):
        guide_of(prepare, **described(Record.model_json_schema(), strict=True))


@pytest.mark.parametrize(
    ("fields", "begun", "rest", "afresh"),
    [
        (described(CITY), '{"city": "', 'Rome"}', '{"city": "Rome"}'),
        (described(CITY), '<think>{</think>\n\n{"city"', ': "é"}', '{"city": "Rome"}'),
        (described(CITY), 'Here:\n{"ci', 'ty": "Rome"}', '{"city": "Rome"}'),
        (described({"type": "array"}), '```json\n[{"a": 1},', " 2]", "[2]"),
        (described(CITY), "See [1]: ", '{"city": "Rome"}', "Rome"),
        (described(CITY), "Here it is: ", '{"city": "Rome"}', "Rome"),
        ({"guided_choice": ["Rome", "Oslo"]}, "Ro", "me", "Rome"),
        ({"tools": [tool(CITY)], "tool_choice": "required"}, CALL[:20], CALL[20:], CALL),
    ],
)
def test_a_grammar_goes_on_from_the_begun_answer(prepare, fields, begun, rest, afresh):
    fields = fields | {"messages": [*HI, {"role": "assistant", "content": begun}], "continue_final_message": True}
    assert [lets_through(prepare, guide_of(prepare, **fields), text) for text in (rest, afresh)] == [True, False]


def test_a_begun_answer_that_breaks_the_schema_is_refused(prepare):
    messages = [*HI, {"role": "assistant", "content": '{"city": 1'}]
    with pytest.raises(FieldError, match="does not fit"):
        guide_of(prepare, messages=messages, continue_final_message=True, **described(CITY))


@pytest.mark.parametrize(
    ("thoughts", "may_end"),
    [
        (f"So. {CALL}", True),
        (f"So. {CALL}\n", True),
        (f"{CALL} or {CALL}", True),
        (f"{CALL} or", False),
        (f"{CALL}\n{CALL}", False),
        (CALL.replace('"A"', "1"), False),
        (CALL.replace('"A"', "1") + CALL, False),
        (CALL[:-1], False),
        ("So.", False),
    ],
)
def test_unclosed_thinking_may_end_only_on_a_call_that_fits(prepare, thoughts, may_end):
    fields = {"tools": [tool(CITY)], "tool_choice": "required", "parallel_tool_calls": False}
    guide = guide_of(prepare, chat_template_kwargs={"opened": True}, **fields)
    assert lets_through(prepare, guide, thoughts) == may_end


def test_a_wish_to_end_inside_the_thinking_closes_it(prepare):
    lexicon = prepare.lexicon
    for thinking, best in ((Thinking.OPEN, lexicon.closing[0]), (Thinking.OVER, tiny.END)):
        logits = np.eye(lexicon.tokenizer.vocab_size, dtype=np.float32)[tiny.END]
        Guide(lexicon, thinking, None, lexicon.compile('start: "a"')).steer(logits)
        assert logits.argmax() == best


@pytest.mark.parametrize(("mode", "text_fits"), [("auto", True), ("required", False)])
def test_only_allowed_tools_are_called_though_the_model_is_told_of_all(prepare, mode, text_fits):
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool({}, "f")]}}
    fields = {"tools": [tool(CITY), tool(CITY, "g")], "tool_choice": subset}
    texts = (CALL, CALL.replace('"f"', '"g"'), "No.")
    assert [lets_through(prepare, guide_of(prepare, **fields), text) for text in texts] == [True, False, text_fits]
    assert prepare(task_of(**fields)).submissions[0][0] == prepare(task_of(tools=fields["tools"])).submissions[0][0]


@pytest.mark.parametrize("grammar", ['root ::= "a" | "(" root ")"', 'start: "a" | "(" start ")"'])
@pytest.mark.parametrize("tools", [[], [tool(CITY)]])
def test_a_grammar_may_be_llama_cpps_or_larks(prepare, grammar, tools):
    fits = [lets_through(prepare, guide_of(prepare, grammar=grammar, tools=tools), each) for each in ("((a))", "((a)")]
    assert fits == [True, False]


def many_tools(count):
    tools = [tool({"properties": {f"a{n}": {"type": "string", "pattern": "(?!x)"}}}, f"f{n}") for n in range(count)]
    return task_of(tools=tools, tool_choice="required")


def test_a_prompt_that_is_too_long_is_refused_before_any_grammar_is_compiled(prepare, monkeypatch):
    monkeypatch.setattr(prepare.lexicon, "compile", pytest.fail)
    with pytest.raises(FieldError, match="too long"):
        prepare(many_tools(600))


def test_no_grammar_is_compiled_once_the_client_has_left(prepare, monkeypatch):
    left, compiled, compile = threading.Event(), [], prepare.lexicon.compile

    def watched(grammar):
        compiled.append(grammar)
        if len(compiled) == 3:
            left.set()
        return compile(grammar)

    monkeypatch.setattr(prepare.lexicon, "compile", watched)
    with pytest.raises(CancelledError):
        prepare(many_tools(20), left)
    assert len(compiled) == 3
