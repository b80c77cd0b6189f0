"""What a drafter that rests is spared, and that it misses nothing by it."""

import itertools
from dataclasses import replace
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.core.batch import PAGE_SIZE, Draft
from foredraft.core.config import EngineConfig
from foredraft.drafters.table import TableDrafter
from foredraft.engine import following
from foredraft.engine.loading import load
from tests.support import tiny
from tests.support.engines import OracleDrafter, complete, engine_with, greedy, loaded_target, with_free_rows

WINDOW = 40
TEXT = tiny.random_tokens(200, 0)


@pytest.fixture(scope="module", params=[WINDOW, None])
def loaded(request, tiny_llama, tmp_path_factory):
    sliding = {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": ["sliding_attention"] * 2}
    drafter = tiny.save_drafter(tmp_path_factory.mktemp("drafter"), tiny.drafter(**sliding if request.param else {}))
    loaded = load(EngineConfig(model=tiny_llama, drafter=drafter))
    assert loaded.drafters[0].cache_shape.window == request.param
    return loaded


def drafting_when(engine, awake):
    begin = with_free_rows(engine).drafting.planner.begin
    engine.drafting.planner.begin = lambda crowd: replace(begin(crowd), depths=[3 * next(awake)])
    return engine


def count_observed_rows(loaded, monkeypatch):
    (drafter,), rows = loaded.drafters, []
    observe = drafter.observe
    monkeypatch.setattr(
        drafter, "observe", lambda batch, *rest: rows.append(len(batch.tokens)) or observe(batch, *rest)
    )
    return rows


def test_a_drafter_that_is_never_asked_reads_nothing(loaded, monkeypatch):
    rows = count_observed_rows(loaded, monkeypatch)
    complete(drafting_when(loaded.engine(), itertools.repeat(False)), [TEXT, TEXT[:9]], greedy(40, ignore_eos=True))
    assert not rows


def test_of_a_long_prompt_it_reads_only_the_last_window(loaded, monkeypatch):
    rows = count_observed_rows(loaded, monkeypatch)
    complete(drafting_when(loaded.engine(), itertools.repeat(True)), [TEXT], greedy(3, ignore_eos=True))
    window = loaded.drafters[0].cache_shape.window
    assert window <= sum(rows) < window + PAGE_SIZE + 3 if window else sum(rows) >= len(TEXT)


@pytest.mark.parametrize("was_read", [False, True])
def test_the_price_of_waking_it_is_the_rows_that_it_then_reads(loaded, monkeypatch, was_read):
    awake = [was_read]
    engine = drafting_when(loaded.engine(), iter(lambda: awake[0], None))
    complete(engine, [TEXT], greedy(3, ignore_eos=True))
    awake[0] = False
    request = engine.submit(TEXT, greedy(9, ignore_eos=True)).request
    engine.step()
    (follower,), rows = engine.drafting.followers, count_observed_rows(loaded, monkeypatch)
    price = follower.num_unread([request])
    follower.prepare([request])
    assert price == sum(rows)
    assert (price < PAGE_SIZE) == was_read


@settings(max_examples=8)
@given(
    st.lists(st.booleans(), min_size=1, max_size=50),
    st.lists(st.integers(1, 170), min_size=2, max_size=4),
    st.sampled_from([0, 30_000, following.MOST_UNREAD_BYTES]),
    st.sampled_from([0, 200_000, None]),
)
def test_rows_that_were_put_off_give_the_same_drafts(loaded, pattern, lengths, most_bytes, prefix_bytes):
    """Later prompts part from earlier ones anywhere, while the prefix cache and the features' room run over."""
    loaded = replace(loaded, config=replace(loaded.config, prefix_cache_bytes=prefix_bytes, max_num_batched_tokens=70))

    def drafts(*, lazy):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loaded.drafters[0], "rows_stand_alone", lazy)
            patch.setattr(following, "MOST_UNREAD_BYTES", most_bytes)
            engine, seen = drafting_when(loaded.engine(), itertools.cycle(pattern)), []
            (follower,) = engine.drafting.followers
            for length in lengths:
                replies = [engine.submit(TEXT[:end], greedy(12, ignore_eos=True)) for end in (length, length + 25)]
                while not engine.scheduler.idle:
                    engine.step()
                    seen += [(reply.cached_tokens, reply.last_step and reply.last_step.draft) for reply in replies]
            engine.scheduler.pages.clear()
            assert not lazy or (follower._unread, follower._unread_bytes) == ({}, 0)
            return seen

    assert drafts(lazy=True) == drafts(lazy=False)


def test_features_that_wait_stay_within_their_room(loaded, monkeypatch):
    monkeypatch.setattr(following, "MOST_UNREAD_BYTES", 20_000)
    engine = drafting_when(loaded.engine(), itertools.repeat(False))
    engine.submit(TEXT, greedy(9))
    engine.step()
    assert 0 < engine.drafting.followers[0]._unread_bytes <= 20_000


def test_a_long_rest_makes_few_plans_and_teaches_little(tiny_llama):
    loaded, now = loaded_target(tiny_llama), itertools.count()
    table = TableDrafter(loaded.target)
    table.propose, table.learn = lambda queries, *_: [Draft() for _ in queries], Mock()
    engine = engine_with(loaded, table, "auto")
    engine.drafting.clock = lambda: next(now)
    begin = engine.drafting.planner.begin = Mock(wraps=engine.drafting.planner.begin)
    complete(engine, [TEXT[:5]], greedy(200, ignore_eos=True))
    assert 0 < table.learn.call_count <= begin.call_count < 30


def test_a_batch_whose_every_pass_is_recorded_is_learned_from(tiny_llama):
    loaded = loaded_target(tiny_llama)
    (plain,) = complete(engine_with(loaded), [TEXT[:5]], greedy(40, ignore_eos=True))
    engine = with_free_rows(engine_with(loaded, OracleDrafter([TEXT[:5] + plain.token_ids]), "auto"))
    learn = engine.drafting.planner.learn = Mock(wraps=engine.drafting.planner.learn)
    complete(engine, [TEXT[:5]] * 3, greedy(40, ignore_eos=True))
    times = learn.call_args_list[0].args[2]
    assert min(times.target, times.recording, *times.drafters) > 0
