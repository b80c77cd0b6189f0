"""N-gram lookup, and a small language model as the drafter."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft.drafters.ngram import NgramDrafter
from foredraft.drafters.protocol import DraftQuery
from tests.support import tiny
from tests.support.proposals import ragged_run


def look_up(tokens, count):
    for length in (4, 3, 2):
        for start in range(len(tokens) - 1, length - 1, -1):
            if tokens[start - length : start] == tokens[-length:]:
                return (tokens[start:] * count)[:count]
    return []


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=6), min_size=1, max_size=12), st.integers(1, 7))
def test_lookup_continues_the_latest_longest_match_as_the_text_grows(pieces, count):
    drafter, tokens = NgramDrafter(), []
    for piece in pieces:
        tokens += piece
        queries = [DraftQuery(0, tokens, [], count, None), DraftQuery(1, [t + 9 for t in tokens], [], count, None)]
        first, second = drafter.propose(queries, None, None)
        assert list(first.tokens) == [token - 9 for token in second.tokens] == look_up(tokens, count)


@pytest.mark.parametrize("same_model", [False, True])
@torch.no_grad()
def test_a_small_model_drafts_what_transformers_gives(tiny_llama, tmp_path, same_model):
    # The target's own guesses are all right, which takes the path that reuses them from the cache.
    model = tiny.target() if same_model else tiny.target("qwen3", num_hidden_layers=2, hidden_size=48)
    for tokens, logits, proposal in ragged_run(tiny_llama, tiny.save_target(tmp_path, model), 4):
        expected = model(torch.tensor([tokens + proposal[:-1]])).logits[0, len(tokens) - 1 :]
        torch.testing.assert_close(logits, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize("verify", ["coupled", "rejection"])
def test_the_target_as_its_own_drafter_is_always_right_under_every_option(tiny_llama, verify):
    options = {"top_k": 50, "top_p": 0.9, "frequency_penalty": 1.0, "repetition_penalty": 1.3, "logit_bias": {7: 2.0}}
    params = [SamplingParams(seed=seed, max_tokens=1 + 5 * seed, ignore_eos=True, **options) for seed in range(1, 6)]
    llm = LLM(tiny_llama, drafter=tiny_llama, draft_tokens=4, draft_weights="fp32", verify=verify)
    completions = llm.generate(["abc"] * 5, params)
    assert [completion.accept_length for completion in completions] == [5] * 5


@pytest.mark.parametrize(("target_size", "drafter_size"), [(259, 300), (300, 259)])
def test_tables_may_be_padded_differently(tmp_path, target_size, drafter_size):
    target, drafter = (
        tiny.save_target(tmp_path / str(n), tiny.target(vocab_size=n)) for n in (target_size, drafter_size)
    )
    params = SamplingParams(seed=0, max_tokens=60, ignore_eos=True)
    plain, drafted = (LLM(target, drafter=name).generate(["abc"], params)[0] for name in ("none", drafter))
    assert drafted.token_ids == plain.token_ids


def test_another_vocabulary_is_refused(tiny_llama, tmp_path):
    path = tiny.edited_copy(tiny_llama, tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(content))
    with pytest.raises(ForedraftError, match=r"vocabulary differs: token \d+ is 'b', and the target's is 'a'"):
        LLM(tiny_llama, drafter=tmp_path)


def test_options_that_need_weights_are_refused(tiny_llama):
    with pytest.raises(ForedraftError, match="--draft-weights cannot be used with --drafter ngram"):
        LLM(tiny_llama, drafter="ngram", draft_weights="fp32")
    with pytest.raises(ForedraftError, match=r"--draft-rope cannot be used with .* a language model"):
        LLM(tiny_llama, drafter=tiny_llama, draft_rope="interleaved")
