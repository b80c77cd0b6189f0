import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.markers import Thinking
from foredraft.server.parsing import Call, ReplyParser
from foredraft.server.tools import Toolbox, ToolFormat

SCHEMA = {"properties": {"code": {"type": "string"}, "days": {"type": "integer"}, "hot": {"type": "boolean"}}}
TOOLBOX = Toolbox(functions=[{"name": "f", "parameters": SCHEMA}])
JSON_CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
TAGGED_CALL = (
    "<tool_call>\n<function=f>\n<parameter=code>\n 12\n3\n</parameter>\n<parameter=days>\n12\n</parameter>\n"
    "<parameter=hot>\nTrue\n</parameter>\n</function>\n</tool_call>"
)
BARE_CALL = '{"name": "f", "parameters": {"a": "é"}}'
CALLED = Call("f", '{"a": "é"}')


def parse(pieces, form=ToolFormat.QWEN, thinking=Thinking.POSSIBLE):
    parser = ReplyParser(thinking, TOOLBOX if form else None, form)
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
            ToolFormat.QWEN,
            (JSON_CALL, "Sure.", [CALLED] * 2),
        ),
        (TAGGED_CALL, ToolFormat.QWEN, ("", "", [Call("f", '{"code": " 12\\n3", "days": 12, "hot": true}')])),
        (JSON_CALL.replace("é", "</tool_call>"), ToolFormat.QWEN, ("", "", [Call("f", '{"a": "</tool_call>"}')])),
        (JSON_CALL.removesuffix("</tool_call>"), ToolFormat.QWEN, ("", "", [CALLED])),
        (f"a {JSON_CALL[:30]}", ToolFormat.QWEN, ("", f"a {JSON_CALL[:30]}", [])),
        (f"<tool_call>?</tool_call>{JSON_CALL}", ToolFormat.QWEN, ("", "<tool_call>?</tool_call>", [CALLED])),
        (f"{BARE_CALL}; {BARE_CALL}", ToolFormat.LLAMA, ("", "", [CALLED] * 2)),
        (f"Try {BARE_CALL}", ToolFormat.LLAMA, ("", f"Try {BARE_CALL}", [])),
        ('{"name": "Ada"}', ToolFormat.LLAMA, ("", '{"name": "Ada"}', [])),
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
    ],
)
def test_a_tagged_argument_gets_its_schemas_type(schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"Year": {"enum": ["2024"]}}}
    parser = ReplyParser(Thinking.OVER, Toolbox(functions=[{"name": "f", "parameters": parameters}]), ToolFormat.QWEN)
    (call,) = parser.feed(
        f"<tool_call><function=f><parameter=a>{written}</parameter></function></tool_call>", last=True
    )
    assert json.loads(call.arguments) == {"a": value}


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", JSON_CALL, TAGGED_CALL, BARE_CALL, *"<{a; \n"]


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join),
    st.sampled_from([None, *ToolFormat]),
    st.sampled_from(Thinking),
    st.lists(st.floats(0, 1), max_size=12),
)
def test_where_the_steps_are_cut_makes_no_difference(text, form, thinking, shares):
    cuts = [0, *sorted(round(share * len(text)) for share in shares), len(text)]
    pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
    assert parse(pieces, form, thinking) == parse([text], form, thinking) == parse([*text, ""], form, thinking)
