"""Drafts under a grammar."""

import json
from unittest.mock import Mock

import pytest
from llguidance import LLMatcher

from foredraft import SamplingParams
from foredraft.chat.thinking import Thinking
from foredraft.core.batch import CONTEXT, Draft
from foredraft.drafters.ngram import NgramDrafter
from foredraft.engine.planning.candidates import merge, obey, to_draft
from foredraft.engine.reply import Extras
from foredraft.sampling.guide import Guide, Lexicon
from tests.support.engines import drain, engine_with, loaded_target

KEYS = ["the_first_long_key", "quite_another_name", "what_comes_at_last"]
SCHEMA = {
    "type": "object",
    "properties": {key: {"enum": ["yes", "no"]} for key in KEYS},
    "required": KEYS,
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def loaded(tiny_llama):
    return loaded_target(tiny_llama)


@pytest.fixture(scope="module")
def guide_of(loaded):
    lexicon = Lexicon(loaded.tokenizer, loaded.target.spec.vocab_size)
    return lambda grammar: Guide(lexicon, Thinking.OVER, None, lexicon.compile(grammar))


def test_a_tree_loses_what_is_forbidden_and_gains_what_is_forced(loaded, guide_of):
    guide = guide_of(LLMatcher.grammar_from_regex("[ab]xyz[cd]"))
    a, b, c, e, x, y, z = loaded.tokenizer.encode("abcexyz")[-7:]
    before = guide.allowed()
    for max_depth, expected in (9, [a, x, y, z, c, b, x, y, z]), (2, [a, x, b, x]):
        guesses = Draft([a, x, y, z, c, e, b, e, e], [CONTEXT, 0, 1, 2, 3, 3, CONTEXT, 6, CONTEXT])
        root = merge([Draft(*cut(guesses, max_depth))])
        obey(root, guide.scout(), max_depth)
        waiting = [root]
        for node in waiting:
            node.verified = True
            waiting += node.children.values()
        assert to_draft(root).tokens == expected
    assert (guide.allowed() == before).all()


def cut(draft, max_depth):
    kept = [node for node, depth in enumerate(draft.depths) if depth <= max_depth]
    places = {CONTEXT: CONTEXT} | {node: place for place, node in enumerate(kept)}
    return [draft.tokens[node] for node in kept], [places[draft.parents[node]] for node in kept]


@pytest.mark.parametrize("temperature", [0, 1])
def test_forced_tokens_take_no_steps_of_their_own(loaded, guide_of, temperature):
    grammar = LLMatcher.grammar_from_json_schema(SCHEMA, defaults={"whitespace_flexible": False})
    replies = []
    for engine in engine_with(loaded), engine_with(loaded, NgramDrafter(), "auto"):
        if planner := engine.drafting.planner:
            planner.costs.slowness = 1
            planner.costs.record = Mock()  # the machine's load must not decide
        params = SamplingParams(temperature=temperature, seed=0, max_tokens=200)
        replies.append(engine.submit([5, 6], params, extras=Extras(guide=guide_of(grammar))))
        drain(engine)
    plain, drafted = replies
    assert drafted.token_ids == plain.token_ids
    assert list(json.loads(drafted.text.text)) == KEYS
    assert plain.steps > 70
    assert drafted.steps <= 2 * len(KEYS) + 2
