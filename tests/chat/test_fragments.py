"""A call's arguments while they are being written, in every format."""

import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json

from foredraft.chat.parsing import Call
from foredraft.chat.thinking import Thinking
from foredraft.chat.tools import Toolbox
from foredraft.tasks.events import Arguments, CallBegun, CallEnded, Narrator, Text
from tests.support.formats import SAMPLES
from tests.support.front import output
from tests.support.work import fuzzing, work

TOOLBOX = Toolbox(functions=[{"name": "f", "parameters": {"properties": {"text": {"type": "string"}}}}])
HERMES = SAMPLES["Hermes"]
STREAMING = [name for name in SAMPLES if name != "Llama"]
TEXT = 'A "line" \\ of é😀\n\nand one more.\n'


def narrated(sample, pieces, ending=("stop",)):
    """The content, and each call as [name, arguments, whether it is whole]."""
    narrator = Narrator(sample.format.parser(Thinking.POSSIBLE, TOOLBOX, fragments=True), None)
    content, calls = [], []
    for event in (event for piece in [*pieces, *ending] for event in narrator.events(output(piece))):
        is_in_call = bool(calls) and calls[-1][2] is None
        assert is_in_call == isinstance(event, Arguments | CallEnded)
        match event:
            case Text("content", text):
                content.append(text)
            case CallBegun(name=name):
                calls.append([name, [], None])
            case Arguments(text):
                calls[-1][1].append(text)
            case CallEnded(is_whole):
                calls[-1][2] = is_whole
    return "".join(content), [[name, "".join(pieces), is_whole] for name, pieces, is_whole in calls]


@pytest.mark.parametrize("name", STREAMING)
def test_a_string_comes_as_it_is_written(name):
    written = SAMPLES[name].call("f", {"a": [1, {"b": None}], "text": TEXT + "THE END"})
    begun = written[: written.index("END")]
    sent = json.dumps({"a": [1, {"b": None}], "text": TEXT + "THE "}, ensure_ascii=False).removesuffix('"}')
    assert narrated(SAMPLES[name], begun, ending=()) == ("", [["f", sent, None]])
    assert narrated(SAMPLES[name], begun, ending=["length"]) == ("", [["f", sent, False]])
    assert narrated(SAMPLES[name], written) == ("", [["f", sent + 'END"}', True]])


@pytest.mark.parametrize(
    "text",
    [
        SAMPLES["Llama"].call("f", {"text": TEXT}),
        HERMES.call("unknown", {"text": TEXT}),
        "<think>" + HERMES.call("f", {"text": TEXT}),
    ],
)
def test_nothing_comes_early_of_what_may_be_no_call(text):
    sample = SAMPLES["Llama"] if text.startswith("{") else HERMES
    assert narrated(sample, text[: text.index("more")], ending=())[1] == []
    assert [is_whole for _, _, is_whole in narrated(sample, text)[1]] == [True]


def test_a_call_that_breaks_is_left_unfinished_and_hides_no_later_one():
    broken = '<tool_call>{"name": "f", "arguments": {"a": "1", "text": "say "hi" now"}}</tool_call>'
    content, calls = narrated(HERMES, broken + HERMES.call("f", {}))
    assert (content, calls) == (broken, [["f", '{"a": "1", "text": "say ', False], ["f", "{}", True]])


def test_a_key_that_comes_twice_has_its_last_value():
    _, calls = narrated(HERMES, '<tool_call>{"name": "f", "arguments": {"a": "1", "a": "2"}}</tool_call>')
    assert [arguments for _, arguments, is_whole in calls if is_whole] == ['{"a": "2"}']


STRINGS = st.text("aé😀\"'\\\n {:,<)=", max_size=9)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | STRINGS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("kl"), inner),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries({"a": VALUES, "text": STRINGS, "z": VALUES})


@fuzzing(150)
@given(st.sampled_from(STREAMING), ARGUMENTS, st.data())
def test_fragments_change_no_call_and_do_not_depend_on_the_steps(name, arguments, data):
    sample = SAMPLES[name]
    text = intact = sample.call("f", arguments)
    if data.draw(st.booleans()):
        place = data.draw(st.integers(0, len(text)))
        text = text[:place] + data.draw(STRINGS) + data.draw(st.sampled_from(["", text[place + 1 :], intact]))
    content, calls = narrated(sample, [text])
    assert narrated(sample, text) == (content, calls)
    plain = sample.format.parser(Thinking.POSSIBLE, TOOLBOX).feed(text, last=True)
    whole = [Call(name, written) for name, written, is_whole in calls if is_whole]
    assert whole == [part for part in plain if isinstance(part, Call)]
    assert text != intact or len(calls) == 1
    for _, written, is_whole in calls:
        assert isinstance(from_json(written, allow_partial=True), dict)
        if not is_whole:
            with pytest.raises(ValueError, match="Unterminated string"):
                json.loads(written)


def test_escapes_may_be_cut_anywhere():
    text = "<tool_call>" + json.dumps({"name": "f", "arguments": {"text": TEXT}})
    assert narrated(HERMES, text[:-3], ending=())[1] == [
        ["f", json.dumps({"text": TEXT}, ensure_ascii=False)[:-2], None]
    ]


@pytest.mark.parametrize("name", ["Hermes", "Qwen's XML"])
def test_longer_arguments_cost_only_as_much_more_work(name):
    def cost(count):
        text = SAMPLES[name].call("f", {"a": ["word"] * count, "text": "some words\n" * count})
        return work(partial(narrated, SAMPLES[name], [text[start : start + 16] for start in range(0, len(text), 16)]))

    assert cost(100) < 13 * cost(10)
