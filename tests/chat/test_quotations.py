"""What a tool call may copy from the conversation."""

import pytest

from foredraft.chat.options import ChatOptions
from foredraft.chat.quotations import quotable
from foredraft.chat.tools import Toolbox
from foredraft.drafters.protocol import DraftQuery
from foredraft.drafters.table import TableDrafter
from foredraft.engine.prompts import encode_conversation
from tests.support import scripted
from tests.support.engines import engine_with, loaded_target

LINES = ["def greet(name):", '    print("Hi, é", name)', "", "    return name"]
ESCAPED = 'def greet(name):\\n    print(\\"Hi, é\\", name)\\n\\n    return name'


@pytest.mark.parametrize("prefix", ["", "{:6}\t", "{:6}→", "{}: ", "L{}: ", "{} | "])
def test_a_file_is_quoted_without_its_line_numbers(prefix):
    shown = "\n".join(prefix.format(number) + line for number, line in enumerate(LINES, 9))
    turns = [{"role": "system", "content": shown}, {"role": "tool", "content": shown}]
    assert quotable(turns, escaped=True) == ESCAPED
    assert quotable(turns, escaped=False) == ("\n".join(LINES) if prefix else "")


def test_only_the_newest_text_is_quoted():
    turns = [{"role": "tool", "content": f"{letter}\n" * 20_000} for letter in "abc"]
    quoted = quotable(turns, escaped=True)
    assert "a" not in quoted
    assert quoted.count("c") == 20_000 > quoted.count("b") > 0


def test_an_edit_is_drafted_across_its_escaped_line_ends(tmp_path):
    loaded = loaded_target(scripted.save(tmp_path))
    table = TableDrafter(loaded.target)
    engine = engine_with(loaded, table, "auto")
    options = ChatOptions(toolbox=Toolbox(functions=[{"name": "edit", "parameters": {}}]))
    prompt = encode_conversation(engine, [{"role": "user", "content": "\n".join(LINES)}], options)
    edit = engine.tokenizer.encode(ESCAPED, templated=True)
    query = DraftQuery(0, prompt.tokens + edit[:20], [], 31, None, quotable=prompt.extras.quotable)
    assert table.propose([query], None, engine.sampler)[0].tokens == edit[20:51]
