import itertools
import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.chat.formats.llama import Llama
from foredraft.chat.formats.qwen_xml import QwenXml
from foredraft.chat.parsing import Call
from foredraft.chat.thinking import Thinking
from foredraft.chat.tools import Toolbox
from foredraft.server.api.openai.choices import ChatChoice
from foredraft.tasks.events import Narrator, Progress
from tests.support.front import output
from tests.support.json_values import json_values
from tests.support.work import fuzzing, work

QWEN, LLAMA = QwenXml(), Llama()
SCHEMA = {"properties": {"code": {"type": "string"}, "days": {"type": "integer"}, "hot": {"type": "boolean"}}}
TOOLBOX = Toolbox(functions=[{"name": "f", "parameters": SCHEMA}])
JSON_CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
TAGGED_CALL = (
    "<tool_call>\n<function=f>\n<parameter=code>\n 12\n3\n</parameter>\n<parameter=days>\n12\n</parameter>\n"
    "<parameter=hot>\nTrue\n</parameter>\n</function>\n</tool_call>"
)
SHORT_CALL = "<tool_call>\n<function=f>\n<parameter=a>\né\n</parameter>\n</function>\n</tool_call>"
BARE_CALL = '{"name": "f", "parameters": {"a": "é"}}'
CALLED = Call("f", '{"a": "é"}')


def parse(pieces, form=QWEN, thinking=Thinking.POSSIBLE):
    parser = (form or QWEN).parser(thinking, TOOLBOX if form else None)
    parts = [part for i, piece in enumerate(pieces, 1) for part in parser.feed(piece, last=i == len(pieces))]
    texts = [
        "".join(part.text for part in parts if part[0] == kind and not isinstance(part, Call))
        for kind in ("reasoning", "content")
    ]
    return (*texts, [part for part in parts if isinstance(part, Call)])


@pytest.mark.parametrize(
    ("text", "form", "expected"),
    [
        (" plain <think> text\n", None, ("", " plain <think> text\n", [])),
        ("<think>\nSo.\n</think>\n\nYes.\n", None, ("So.", "Yes.\n", [])),
        ("<think>cut off </thi", None, ("cut off </thi", "", [])),
        ("<thi", None, ("", "<thi", [])),
        (
            f"<think>{JSON_CALL}</think>Sure.\n\n{JSON_CALL}\n{JSON_CALL}\n",
            QWEN,
            (JSON_CALL, "Sure.", [CALLED] * 2),
        ),
        (f"<think>So.\n{JSON_CALL}\n{SHORT_CALL}\n", QWEN, ("So.", "", [CALLED] * 2)),
        (f"<think>{JSON_CALL} No.\n{SHORT_CALL}", QWEN, (f"{JSON_CALL} No.", "", [CALLED])),
        (f"<think>Say {JSON_CALL}, or", QWEN, (f"Say {JSON_CALL}, or", "", [])),
        (f"<think>Say {JSON_CALL}\n</think>\nNo.", QWEN, (f"Say {JSON_CALL}", "No.", [])),
        ('<think><tool_call>{"a</think>b"}', QWEN, ('<tool_call>{"a', 'b"}', [])),
        (f"<think>{JSON_CALL}", None, (JSON_CALL, "", [])),
        (TAGGED_CALL, QWEN, ("", "", [Call("f", '{"code": " 12\\n3", "days": 12, "hot": true}')])),
        (JSON_CALL.replace("é", "</tool_call>"), QWEN, ("", "", [Call("f", '{"a": "</tool_call>"}')])),
        (JSON_CALL.removesuffix("</tool_call>"), QWEN, ("", "", [CALLED])),
        (f"a {JSON_CALL[:30]}", QWEN, ("", f"a {JSON_CALL[:30]}", [])),
        (f"<tool_call>?</tool_call>{JSON_CALL}", QWEN, ("", "<tool_call>?</tool_call>", [CALLED])),
        (f'<tool_call>{{"a}}</tool_call>{JSON_CALL}', QWEN, ("", '<tool_call>{"a}</tool_call>', [CALLED])),
        (  # the next call's arguments are not this one's
            f"<tool_call><function=g></tool_call>\n{SHORT_CALL}",
            QWEN,
            ("", "<tool_call><function=g></tool_call>", [CALLED]),
        ),
        (SHORT_CALL.replace("</parameter>\n", ""), QWEN, ("", "", [CALLED])),
        (f"{BARE_CALL}; {BARE_CALL}", LLAMA, ("", "", [CALLED] * 2)),
        (f"Try {BARE_CALL}", LLAMA, ("", f"Try {BARE_CALL}", [])),
        ('{"name": "Ada"}', LLAMA, ("", '{"name": "Ada"}', [])),
    ],
)
def test_a_reply_is_parted_alike_whole_and_letter_by_letter(text, form, expected):
    assert parse([text], form) == parse([*text, ""], form) == expected


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/Year"}, "2024", "2024"),
        ({"enum": ["1.10", "1.2"]}, "1.10", "1.10"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": "string"}, "None", "None"),
        ({"anyOf": True, "$ref": "#/properties/a"}, "[1]", [1]),
        ({}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
    ],
)
def test_a_tagged_argument_gets_its_schemas_type(schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"Year": {"enum": ["2024"]}}}
    parser = QWEN.parser(Thinking.OVER, Toolbox(functions=[{"name": "f", "parameters": parameters}]))
    (call,) = parser.feed(
        f"<tool_call><function=f><parameter=a>{written}</parameter></function></tool_call>", last=True
    )
    assert json.loads(call.arguments) == {"a": value}


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", JSON_CALL, TAGGED_CALL, BARE_CALL, *"<{a; \n"]
FRAGMENTS += ["<function=f>", "</function>", "<parameter=a>", "</parameter>", '{"name": "', '"}', "</", *'"\\>\u2028']
REPLIES = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


@fuzzing(400)
@given(
    REPLIES,
    st.sampled_from([None, QWEN, LLAMA]),
    st.sampled_from(Thinking),
    st.lists(st.floats(0, 1), max_size=12),
)
def test_where_the_steps_are_cut_makes_no_difference(text, form, thinking, shares):
    cuts = [0, *sorted(round(share * len(text)) for share in shares), len(text)]
    pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
    assert parse(pieces, form, thinking) == parse([text], form, thinking) == parse([*text, ""], form, thinking)


@fuzzing(100)
@given(st.dictionaries(REPLIES, REPLIES | st.integers(), max_size=2), st.sampled_from([QWEN, LLAMA]), st.booleans())
def test_a_json_call_keeps_any_arguments(arguments, form, escaped):
    text = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=escaped)
    _, content, (call,) = parse(in_pieces(f"<tool_call>{text}</tool_call>" if form is QWEN else text), form)
    assert (content, json.loads(call.arguments)) == ("", arguments)


SCHEMAS = json_values({"type", "enum", "const", "anyOf", "$ref", "string", "null", "#", "#/properties/a"})


@fuzzing(50)
@given(SCHEMAS, SCHEMAS.map(json.dumps) | st.text(max_size=4))
def test_any_schema_and_tagged_argument_give_a_call(schema, written):
    toolbox = Toolbox(functions=[{"name": "f", "parameters": {"properties": {"a": schema}}}])
    (call,) = QWEN.parser(Thinking.OVER, toolbox).feed(SHORT_CALL.replace("é", written), last=True)
    assert list(json.loads(call.arguments, parse_constant=pytest.fail)) == ["a"]


def in_pieces(text, size=4):
    return [text[start : start + size] for start in range(0, len(text), size)]


LONG_REPLIES = {
    "JSON argument": lambda count: JSON_CALL.replace("é", "a few words, and more " * count),
    "tagged argument": lambda count: TAGGED_CALL.replace(" 12\n3", "a few words, and more " * count),
    "markers in an argument": lambda count: JSON_CALL.replace("é", "</tool_call>" * count),
    "broken calls": lambda count: "<tool_call>{?}</tool_call>" * count,
    "open strings": lambda count: '<tool_call>{\\"' * count,
    "open parameters": lambda count: "<tool_call><function=f><parameter=a>" * count,
    "calls in the reasoning": lambda count: "<think>" + f"{JSON_CALL}\n" * count + "or not",
    "whitespace": lambda count: "a" + "\n" * 20 * count,
    "bare argument": lambda count: BARE_CALL.replace("é", "a few words, and more " * count),
}


@pytest.mark.parametrize("name", LONG_REPLIES)
def test_a_longer_reply_costs_only_as_much_more_work(name):
    form = LLAMA if name == "bare argument" else QWEN
    short, long = (work(partial(parse, in_pieces(LONG_REPLIES[name](count), 16), form)) for count in (30, 300))
    assert long < 13 * short


def test_continued_reasoning_keeps_its_first_space():
    parser = QWEN.parser(Thinking.OPEN, None, continued=True)
    assert parser.feed(" on", last=True) == [("reasoning", " on")]


def test_a_step_with_many_calls_and_texts_costs_only_as_much_more_work():
    def add(count):
        step = output(f"{'word' * 500}{JSON_CALL}" * count)
        narrator = Narrator(QWEN.parser(Thinking.OVER, TOOLBOX), None)
        choice = ChatChoice(with_logprobs=False)
        return work(lambda: (choice.add(Progress(narrator.events(step), step)), choice.whole()))

    assert add(200) < 13 * add(20)


def test_what_cannot_be_a_call_does_not_hold_up_the_stream():
    parser = QWEN.parser(Thinking.OVER, TOOLBOX)
    assert parser.feed("Write <tool_call> first", last=False) == [("content", "Write <tool_call> first")]
