"""A custom tool's Lark grammar holds its input, in each chat format's quoting."""

import itertools
import json
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from foredraft.core.errors import OptionError
from foredraft.core.request import SamplingParams
from foredraft.server.api.responses import schema
from foredraft.server.api.responses.tools import Tools
from foredraft.tasks.errors import FieldError
from foredraft.tasks.lark_patterns import lark_pattern
from foredraft.tasks.task import Chat, Generate
from tests.support.formats import SAMPLES
from tests.support.guided import HI, Model

# In the manner of Codex's apply_patch.
EDITS = r"""start: opening edit+ "*** End" LF?
opening: "*** Begin" LF

edit: "*** Delete: " /(.+)/ LF
    | "*** Add: " /(.+)/ LF added+  // each line has a sign
added: ("+" | " ") /(.*)/ LF -> line
%import common.LF
"""
PATCH = '*** Begin\n*** Add: a/é.py\n+\tprint("it\'s\\n")\n+\n*** Delete: b\n*** End'


class Responding(Model):
    def guide(self, definition):
        tool = {
            "type": "custom",
            "name": "f",
            "format": {"type": "grammar", "syntax": "lark", "definition": definition},
        }
        body = schema.CountRequest.model_validate({"tools": [tool]})
        chat = Chat(messages=HI, toolbox=Tools(body.tools).toolbox(body))
        return self.prepare(Generate(prompts=chat, params=SamplingParams())).submissions[0][3].guide


@pytest.mark.parametrize("name", ["Hermes", "Qwen's XML", "Gemma", "LFM2", "Harmony"])
def test_the_input_is_held_to_the_grammar(tmp_path, name):
    sample = SAMPLES[name]
    model = Responding(tmp_path, sample)

    def takes(text):
        call = sample.call("f", {"input": text}).replace(repr(text), json.dumps(text, ensure_ascii=False))
        return model.takes(call, definition=EDITS)

    assert list(map(takes, [PATCH, PATCH.replace("+\t", "\t"), PATCH[:-1], ""])) == [True, False, False, False]
    if name == "LFM2":
        assert not model.takes(
            sample.call("f", {"input": "?"}).replace("?", "*** Begin\n*** Delete: b\n*** End"), definition=EDITS
        )
    assert model.takes(f"{sample.header}No.", definition=EDITS)
    with pytest.raises(FieldError, match="the grammar of f cannot be enforced: start refers to itself"):
        model.guide('start: "(" start? ")"')


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "a" ["b" | "1"] " "?',
        'start: "A"i~2 | "b"~2..3 | "1"{3,} | " "{,2}',
        '?start: (X | y)+\r\n\r\n# none\r\nX: "a".."b" "1"\r\n!y: /A\\/?/i "\\x20"',
        'start: WORD ("1" WORD)*\n%import common (WORD, WS)\n%ignore WS',
        "start: INT /a|b/\n%import common.INT",
    ],
)
def test_the_pattern_takes_what_llguidance_takes(grammar):
    pattern = re.compile(lark_pattern(grammar, 10_000))
    texts = ["".join(each) for size in range(1, 5) for each in itertools.product("ab1 ", repeat=size)]
    texts = [text for text in texts if "%ignore" not in grammar or text == text.strip()]
    reference = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    assert not reference.is_error(), reference.get_error()

    def is_taken(text):
        matcher = reference.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    assert list(filter(pattern.fullmatch, texts)) == list(filter(is_taken, texts)) != []


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("", "start is not defined"),
        ('start: ("a"', "out of place"),
        ('start: "a"..', "out of place"),
        ('start: "a"~', "out of place"),
        ("start: %json {}", "%json"),
        ('start[lazy]: "a"', "lazy"),
        ('start: "a"\nstart: "b"', "twice"),
        ("%import python.NAME", "python.NAME"),
        (f"start: {'(' * 5000}", "too deep"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"', "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_what_no_pattern_can_hold_is_refused(grammar, words):
    with pytest.raises(OptionError, match=words):
        lark_pattern(grammar, 10_000)
