"""The table drafter: what it learns, from whom, and where that is kept."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft import SamplingParams
from foredraft.core.batch import CONTEXT, Draft
from foredraft.core.cache_entries import Kind, listed_entries
from foredraft.drafters.contexts import NUM_GUESSES, Contexts, empty_memory
from foredraft.drafters.protocol import DraftQuery, Lesson
from foredraft.drafters.table import TableDrafter
from foredraft.sampling.draw import Rules
from foredraft.sampling.verify import Walk
from tests.support import tiny
from tests.support.engines import (
    OracleDrafter,
    complete,
    drain,
    engine_with,
    greedy,
    loaded_target,
    logits_in_chunks,
    with_free_rows,
)
from tests.support.work import fuzzing

PROMPT = tiny.random_tokens(9, 0)
PARAMS = greedy(40, ignore_eos=True)
CACHING = {"prefix_cache_bytes": 1 << 20}


@pytest.fixture
def loaded(tiny_llama):
    return loaded_target(tiny_llama)


def answer(engine, salt=b"", params=PARAMS):
    reply = engine.submit(PROMPT, params, cache_salt=salt)
    drain(engine)
    return reply.completion(0)


def tree_after(engine, table, tokens, *, depth=1, least=1e-9, **fields):
    query = DraftQuery(-1, tokens, [], depth, None, least_chance=least, **fields)
    (draft,) = table.propose([query], None, engine.sampler)
    table.release(-1)
    return draft


def filled(tokens, chances):
    padding = [0] * (NUM_GUESSES - len(tokens))
    return [*tokens, *padding], [*chances, *padding]


@fuzzing(50)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, NUM_GUESSES - 1)), max_size=30))
def test_a_context_keeps_the_mean_of_what_followed_it(events):
    contexts = Contexts(empty_memory(4096))
    for key, token in events:
        contexts.add(key, *filled([token], [1.0]))
    for key in range(1, 5):
        followers = [token for own, token in events if own == key]
        count, tokens, chances = contexts.get(key) or (0, [], [])
        assert count == len(followers)
        found = {token: chance for token, chance in zip(tokens, chances, strict=True) if chance}
        assert found == pytest.approx({token: followers.count(token) / count for token in followers})


def test_a_full_table_keeps_what_is_used_and_lets_go_of_what_no_longer_is():
    contexts = Contexts(empty_memory(128))
    for passing in range(100, 140):
        contexts.add(1, *filled([7], [1.0]))
        contexts.add(1, *filled([7], [1.0]))
        contexts.add(passing, *filled([8], [1.0]))
        assert contexts.get(1)[1][0] == 7
        assert contexts.get(passing)[1][0] == 8
    for passing in range(200, 240):
        contexts.add(passing, *filled([8], [1.0]))
    assert contexts.get(1) is None


def test_a_rejected_row_leaves_the_targets_best_tokens(loaded):
    table = TableDrafter(loaded.target)
    sequence = PROMPT + answer(engine_with(loaded)).token_ids
    unseen = next(token for token in range(3, 200) if token not in sequence)
    wrong = OracleDrafter([sequence], lambda truth: Draft.chain([unseen]))
    engine = engine_with(loaded, [wrong, table], 1, **CACHING)
    answer(engine, params=greedy(3, ignore_eos=True))  # one step has a draft

    logits, _ = logits_in_chunks(loaded.target, [*sequence[: len(PROMPT) + 1], unseen], 64)
    chances, tokens = logits[-1].softmax(0).topk(NUM_GUESSES)
    draft = tree_after(engine, table, [0, unseen])
    assert draft.tokens == tokens.tolist()
    assert [chance / draft.chances[0] for chance in draft.chances] == pytest.approx(chances / chances[0], rel=1e-3)


def test_rejected_rows_hint_at_what_follows_the_token_that_came_instead(loaded):
    """The target chose 10 over the guesses 11 and 12. The child of 11 says nothing about that place."""
    table = TableDrafter(loaded.target)
    rows = [{10: 0.6, 11: 0.35, 13: 0.05}, {20: 0.8, 21: 0.2}, {21: 1.0}, {30: 1.0}]
    logits = np.full((len(rows), tiny.VOCAB_SIZE), -np.inf, np.float32)
    for row, chances in zip(logits, rows, strict=True):
        row[list(chances)] = np.log(list(chances.values()))
    walk = Walk(Rules(PARAMS, 0), [1, 2, 3], Draft([11, 12, 20], [CONTEXT, CONTEXT, 0]), 0)
    walk.take(10)
    table.learn([Lesson(b"", walk)], logits)

    engine = engine_with(loaded)
    draft = tree_after(engine, table, [1, 2, 3, 10])
    shares = {20: 0.7 * 8 / 9 * 0.8, 21: 0.7 * (8 / 9 * 0.2 + 1 / 9), 11: 0.3 * 0.35, 13: 0.3 * 0.05}
    assert draft.tokens == list(shares)
    assert draft.chances == pytest.approx([0.6 * share for share in shares.values()], rel=1e-3)
    assert not tree_after(engine, table, [1, 2, 3, 10], salt=b"another").tokens


def test_a_reply_serves_later_requests_of_its_salt_alone(loaded):
    engine = engine_with(loaded, TableDrafter(loaded.target), 7, **CACHING)
    first, other, again = answer(engine, b"a"), answer(engine, b"b"), answer(engine, b"a")
    assert first.token_ids == other.token_ids == again.token_ids == answer(engine_with(loaded)).token_ids
    assert other.steps == first.steps > 25
    assert again.steps < first.steps / 2


@pytest.mark.parametrize("options", [{"prefix_cache_bytes": 0}, {"verify": "rejection"} | CACHING], ids=str)
def test_a_request_owes_nothing_to_earlier_ones(loaded, options):
    engine = engine_with(loaded, TableDrafter(loaded.target), 7, **options)
    params = SamplingParams(temperature=0.05, seed=1, max_tokens=40, ignore_eos=True)
    first, again = answer(engine, params=params), answer(engine, params=params)
    assert (again.token_ids, again.steps) == (first.token_ids, first.steps)


def test_a_request_that_does_not_speculate_teaches_nothing(loaded):
    table = TableDrafter(loaded.target)
    engine = engine_with(loaded, table, 7, **CACHING)
    answer(engine, params=greedy(5, speculate=False))
    assert not tree_after(engine, table, PROMPT[-1:]).tokens


def test_planned_trees_give_plain_decodings_tokens(loaded):
    engine = with_free_rows(engine_with(loaded, TableDrafter(loaded.target), "auto", **CACHING))
    prompts = [tiny.random_tokens(6, seed % 2) for seed in range(4)]
    for params in (PARAMS, SamplingParams(temperature=0.1, seed=3, max_tokens=30, ignore_eos=True)):
        expected = [each.token_ids for each in complete(engine_with(loaded), prompts, params)]
        for _ in range(2):
            completions = complete(engine, prompts, params)
            assert [each.token_ids for each in completions] == expected
        assert sum(each.steps for each in completions) < sum(map(len, expected)) - len(expected)


@pytest.mark.parametrize("where", ["prompt", "quotable"])
def test_a_long_match_is_followed_past_a_later_and_shorter_one(loaded, where):
    table = TableDrafter(loaded.target)
    text = random.Random(0).sample(range(3, 200), 80)
    decoy = [*text[32:40], 1]
    own = [*(text if where == "prompt" else []), *decoy, *text[:40]]
    quotable = text if where == "quotable" else ()
    draft = tree_after(engine_with(loaded), table, own, depth=31, least=0.2, quotable=quotable)
    assert draft.tokens == text[40:71]
    assert list(draft.parents) == list(range(CONTEXT, 30))


def test_a_table_reaches_the_disk_only_when_it_is_kept(loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path))

    def steps(*, kept, salt=b""):
        table = TableDrafter(loaded.target)
        if kept:
            table.keep()
        completion = answer(engine_with(loaded, table, 7, **CACHING), salt)
        assert completion.token_ids == expected
        return completion.steps

    expected = answer(engine_with(loaded)).token_ids
    cold = steps(kept=False)
    assert not listed_entries()
    assert steps(kept=True) == cold == steps(kept=False) == steps(kept=True, salt=b"other")
    assert steps(kept=True) < cold / 2
    (entry,) = listed_entries()
    file = entry.path / "table"
    assert entry.kind is Kind.TABLE
    assert not (entry.path.stat().st_mode | file.stat().st_mode) & 0o077

    damaged = bytearray(file.read_bytes())
    for offset in range(12, 60):  # all but the keys and counts
        damaged[offset::64] = b"\x7f" * (len(damaged) // 64)
    file.write_bytes(damaged[:-1000])
    assert steps(kept=True) >= cold
