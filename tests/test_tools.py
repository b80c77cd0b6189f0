"""Tool calls in a prompt file reach the model whole, whatever its template knows of them."""

import json

import pytest

from foredraft.engine.prompts import encode_prompts
from foredraft.errors import PromptError
from foredraft.prompt_files import read_prompts
from foredraft.tools import with_parsed_calls
from tests.support import scripted
from tests.support.engines import engine_with, loaded_target

LOG = [
    {"role": "developer", "content": "s", "tool_calls": None},
    {"role": "assistant", "tool_calls": [{"id": [1], "function": {"name": "f", "arguments": '{"city": "A"}'}}]},
    {"role": "tool", "tool_call_id": [1], "content": "a"},
    {"role": "assistant", "content": None, "tool_calls": [{"name": "g", "arguments": {"city": c}} for c in "BC"]},
    {"role": "tool", "content": "b"},
]


def as_text(name, city):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        ("<tool_call>", ["assistant:f(A)", "tool:a", "assistant:g(B)g(C)", "tool:b"]),
        ("ipython", ["assistant:f(A)", "tool:a", "assistant:g(B)", "tool:b", "assistant:g(C)"]),
        (
            None,
            [
                f"assistant:{as_text('f', 'A')}",
                "user:<tool_response>\na\n</tool_response>",
                f"assistant:{as_text('g', 'B')}\n{as_text('g', 'C')}",
                "user:<tool_response>\nb\n</tool_response>",
            ],
        ),
    ],
)
def test_a_logged_conversation_keeps_its_calls(tmp_path, marker, expected):
    plain = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>"
    template = scripted.TEMPLATE.replace("<tool_call>", marker) if marker else plain
    engine = engine_with(loaded_target(scripted.save(tmp_path / "model", template)))
    (path := tmp_path / "log.jsonl").write_text(json.dumps({"messages": LOG}))
    [prompt] = encode_prompts(engine, read_prompts(path))
    text = engine.tokenizer.decode(prompt.tokens, shown=prompt.tokens)
    assert text.split("</s><s>")[:-1] == ["<s>system:s", *expected]


@pytest.mark.parametrize(
    ("given", "parsed"), [(None, {}), ("", {}), ("null", {}), ("{", {"arguments": "{"}), ("[1]", {"arguments": "[1]"})]
)
def test_arguments_become_an_object(given, parsed):
    turn = with_parsed_calls({"role": "assistant", "tool_calls": [{"name": "f", "arguments": given}]})
    assert turn["tool_calls"][0]["function"] == {"name": "f", "arguments": parsed}


@pytest.mark.parametrize("calls", ["f()", [None], [{"function": "f"}], [{"function": {"arguments": "{}"}}]])
def test_a_call_without_a_name_is_refused(calls):
    with pytest.raises(PromptError, match='each of "tool_calls" must be'):
        with_parsed_calls({"role": "assistant", "tool_calls": calls})
