"""The prefix cache and preemption: neither may change a token, a logprob or a proposal."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft import LLM, SamplingParams
from foredraft.cache.window import frames_for
from foredraft.chat.thinking import Thinking
from foredraft.core.config import EngineConfig
from foredraft.core.sequence import Share
from foredraft.engine.core import Engine
from foredraft.engine.loading import load
from foredraft.engine.pace import Pace
from foredraft.engine.reply import Extras
from foredraft.sampling.guide import Guide, Lexicon
from tests.support import families, mtp, tiny, vision
from tests.support.engines import charge_for_rows, complete, drain, engine_with, greedy, loaded_target
from tests.support.tiers import quick_only

MUCH = 10**8
PAIRS = [*families.METHODS, "windowed", "hybrid with mtp", "hybrid with hybrid", "llama with hybrid"]
PAIRS += ["sliding with windowed", "sliding with sliding"]
STORY = tiny.random_tokens(230, seed=1)


@pytest.fixture(autouse=True)
def windows_end_early(monkeypatch):
    monkeypatch.setattr("foredraft.cache.prefix.KEPT_PROMPT_TOKENS", 0)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, tiny_llama, tiny_family):
    folder, model = tmp_path_factory.mktemp("pairs"), tiny.target("qwen3_5_text", **tiny.HYBRID)
    hybrid = vision.add_tensors(tiny.save_target(folder / "hybrid", model), mtp.Head(model.model).tensors())
    windows = {"use_sliding_window": True, "sliding_window": 20, "layer_types": ["sliding_attention"] * 2}
    windowed = tiny.save_drafter(folder / "windowed", tiny.drafter(**windows))
    sliding = tiny.save_target(folder / "sliding", tiny.target("qwen3", **tiny.SLIDING))
    names = {method: (tiny_llama, drafter) for method, drafter in tiny_family.items()} | {
        "windowed": (tiny_llama, windowed),
        "sliding with windowed": (sliding, windowed),
        "sliding with sliding": (sliding, sliding),
        "hybrid with mtp": (hybrid, "mtp"),
        "hybrid with hybrid": (hybrid, hybrid),
        "llama with hybrid": (tiny_llama, hybrid),
    }
    return cache(lambda name: load(EngineConfig(*names[name])))


def traced(engine, prompt, params, **options):
    """The reply, and every draft that it got."""
    reply, drafts = engine.submit(prompt, params, **options), []
    while not reply.finish_reason:
        engine.step()
        drafts += [list(reply.last_step.draft.tokens)] if reply.steps else []
    return reply, drafts


@pytest.mark.parametrize("name", quick_only(PAIRS, "sliding with windowed", "hybrid with mtp"))
def test_a_warm_request_gets_a_cold_ones_proposals(pairs, name):
    loaded, params = pairs(name), greedy(40, ignore_eos=True)
    first, branch = STORY[:170], STORY[:100] + STORY[:30]
    follow_up = first + complete(engine_with(loaded), [first], params)[0].token_ids + [1, 2]
    prompts = [first, first, branch, first, STORY[:100] + [5] * 9, follow_up]
    cold_run = cache(lambda prompt: traced(engine_with(loaded, loaded.drafters[0], 4), prompt, params))
    cold = [cold_run(tuple(prompt)) for prompt in prompts]
    engine = engine_with(loaded, loaded.drafters[0], 4, prefix_cache_bytes=MUCH)
    warm = [traced(engine, prompt, params) for prompt in prompts]
    assert [(reply.token_ids, drafts) for reply, drafts in warm] == [
        (reply.token_ids, drafts) for reply, drafts in cold
    ]
    hits = [reply.cached_tokens for reply, _ in warm]
    if "hybrid" in name:  # a state is kept where a prompt ends, and where a second one leaves it
        assert hits == [0, 160, 0, 160, 96, 160]
    else:  # so is a window, and also where a reply ends
        first_branch = 0 if "windowed" in name or "sliding" in name else 96
        assert hits == [0, 160, first_branch, 160, 96, 192]


@pytest.mark.parametrize("name", ["dflash", "hybrid with hybrid"])
def test_two_salts_share_no_page_no_state_and_no_prefill(pairs, name):
    loaded, prompt = pairs(name), STORY[:100]
    engine = engine_with(loaded, loaded.drafters[0], 4, prefix_cache_bytes=MUCH)
    salts = [b"", b"a", b"a\0", b"a", b""]
    assert [traced(engine, prompt, greedy(2), cache_salt=salt)[0].cached_tokens for salt in salts] == [0, 0, 0, 96, 96]
    together = [engine.submit(prompt, greedy(2), cache_salt=salt) for salt in (b"b", b"c", b"b")]
    engine.step()
    assert [reply.started_at is not None for reply in together] == [True, True, False]


def test_the_cache_keeps_within_its_bytes_and_drops_the_oldest_first(tiny_llama):
    loaded = loaded_target(tiny_llama)
    engine = engine_with(loaded, prefix_cache_bytes=5 * loaded.target.cache_shape.page_bytes)
    prompts = [STORY[:100], STORY[1:101], STORY[:100], STORY[:100]]
    assert [complete(engine, [prompt], greedy(1))[0].cached_tokens for prompt in prompts] == [0, 0, 64, 96]
    assert engine.scheduler.pages.num_idle == 5


def test_a_conversation_reuses_its_earlier_turns_but_not_another_image(tmp_path):
    llm = LLM(vision.save(tmp_path, vision.model("qwen2_5_vl")), drafter="ngram")
    replies = [llm.chat([vision.user(vision.picture(64, 64, seed), "What?")], greedy(8)) for seed in (1, 2, 1)]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 64]
    assert replies[0].token_ids == replies[2].token_ids != replies[1].token_ids


@pytest.mark.parametrize("verify", quick_only(["coupled", "rejection"], "rejection"))
@pytest.mark.parametrize("name", quick_only(["dflash", "eagle3", "hybrid with hybrid"], "hybrid with hybrid"))
def test_preemption_changes_neither_tokens_nor_steps(pairs, name, verify):
    loaded, params = pairs(name), SamplingParams(seed=1, max_tokens=90, ignore_eos=True)
    prompts, engine = [STORY[i : i + 25] for i in range(4)], engine_with(loaded, loaded.drafters[0], 4, verify=verify)
    roomy = complete(engine, prompts, params)
    tight = Engine(
        loaded.target,
        loaded.tokenizer,
        loaded.drafters,
        replace(engine.limits, num_pages=5),
        coupled=verify == "coupled",
    )
    assert [(c.token_ids, c.steps) for c in complete(tight, prompts, params)] == [(c.token_ids, c.steps) for c in roomy]
    assert (tight.scheduler.num_preemptions > 2, tight.scheduler.pages.pool.num_used) == (True, 0)


@pytest.mark.parametrize("name", quick_only(["dflash", "hybrid with mtp"], "hybrid with mtp"))
def test_giving_up_a_seat_and_sitting_out_passes_change_neither_tokens_nor_steps(pairs, name):
    loaded, params = pairs(name), SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    prompts = [STORY[i : i + 40] for i in range(7)]
    alone = complete(engine_with(loaded, loaded.drafters[0], 4), prompts, params)
    engine = engine_with(loaded, loaded.drafters[0], 4, max_num_seqs=6, prefix_cache_bytes=MUCH)
    engine.scheduler.pace = Pace()
    charge_for_rows(engine)
    replies = [engine.submit(prompt, params) for prompt in prompts[:6]]
    while not replies[-1].steps:
        engine.step()
    replies.append(engine.submit(prompts[6], params, share=Share("other")))
    steps = replies[0].steps
    for _ in range(6):
        engine.step()
    assert (engine.scheduler.num_preemptions, replies[0].steps < steps + 6) == (1, True)
    drain(engine)
    assert [(reply.token_ids, reply.steps) for reply in replies] == [(each.token_ids, each.steps) for each in alone]


OPTIONS = [
    {"temperature": 0},
    {"temperature": 2, "top_k": 20, "speculate": False},
    {"temperature": 0.8, "top_p": 0.9, "min_p": 0.02, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"temperature": 0, "logit_bias": {tiny.END: 3, 7: 2}, "min_tokens": 5, "stop": ["ab", "q"]},
    {"temperature": 4},
]
REQUESTS = st.fixed_dictionaries(
    {
        "shared": st.sampled_from([0, 31, 32, 33, 64, 65, 100]),
        "own": st.lists(st.integers(0, 1), min_size=1, max_size=3),
        "max_tokens": st.sampled_from([70, 100, 5]),
        "options": st.sampled_from(OPTIONS),
        "extra": st.sampled_from([None, None, "logprobs", "echo", "grammar", "budget", "prediction"]),
        "share": st.sampled_from([Share("a"), Share("a"), Share("a", job=1), Share("b", job=2)]),
        "arrives": st.sampled_from([0, 0, 2, 20, 90]),
        "stays": st.sampled_from([999, 998, 997, 1, 40]),
    }
)


@cache
def lexicon_of(tokenizer):
    return Lexicon(tokenizer, tiny.VOCAB_SIZE)


def submit(engine, wish, prediction=()):
    lexicon, kind = lexicon_of(engine.tokenizer), wish["extra"]
    thinking, grammar = Thinking.OPEN if kind == "budget" else Thinking.OVER, lexicon.compile("start: /([a-f]{2}-){9}/")
    extras = Extras(
        guide=Guide(lexicon, thinking, 6, grammar) if kind in ("grammar", "budget") else None,
        prediction=prediction if kind == "prediction" else (),
        num_logprobs=2 if kind in ("logprobs", "echo") else None,
        prompt_logprobs=kind == "echo",
    )
    params = SamplingParams(seed=3, max_tokens=wish["max_tokens"], **wish["options"])
    return engine.submit(STORY[: wish["shared"]] + wish["own"], params, extras=extras, share=wish["share"])


@pytest.mark.slow
def test_any_mix_gives_each_request_its_plain_reply_and_returns_every_page(pairs):
    seen = Counter()

    @settings(max_examples=50)
    @given(
        st.sampled_from(PAIRS),
        st.lists(REQUESTS, min_size=3, max_size=7),
        st.integers(5, 7),
        st.sampled_from([6, 40, 200]),
        st.sampled_from([0, 10**5, MUCH]),
        st.sampled_from([3, 32]),
        st.booleans(),
    )
    def check(name, wishes, num_pages, max_rows, prefix_bytes, seats, paced):
        loaded, expected = pairs(name), []
        for wish in wishes:
            expected.append(submit(alone := engine_with(loaded, max_model_len=160), wish))
            drain(alone)
        limits = replace(
            alone.limits,
            num_pages=num_pages,
            max_rows=max_rows,
            draft_tokens=3,
            prefix_cache_bytes=prefix_bytes,
            frames={20: frames_for(20, max_rows) + 2},
        )
        engine = Engine(loaded.target, loaded.tokenizer, loaded.drafters, replace(limits, max_num_seqs=seats))
        replies, step = {}, 0
        if paced:
            engine.scheduler.pace = Pace()
            charge_for_rows(engine)
        while len(replies) < len(wishes) or not engine.scheduler.idle:
            for index, wish in enumerate(wishes):
                if step == wish["arrives"]:
                    replies[index] = submit(
                        engine, wish, expected[index].token_ids[:9] + expected[index].token_ids[11:]
                    )
                if step == wish["arrives"] + wish["stays"]:
                    engine.release(replies[index])
            engine.step()
            step += 1
        for index, reply in replies.items():
            plain, count = expected[index], None if reply.finish_reason else len(reply.token_ids)
            assert (reply.token_ids, reply.logprobs) == (plain.token_ids[:count], plain.logprobs[:count])
            if reply.finish_reason:
                assert (reply.text.text, reply.finish_reason, reply.prompt_logprobs) == (
                    plain.text.text,
                    plain.finish_reason,
                    plain.prompt_logprobs,
                )
            seen.update(hits=reply.cached_tokens > 0, cancelled=not reply.finish_reason, accepted=bool(reply.accepted))
        seen.update(preempted=engine.scheduler.num_preemptions)
        pages = engine.scheduler.pages
        assert (pages.num_used, pages.idle_bytes <= prefix_bytes) == (0, True)
        assert not any(
            each.recurrent and each.recurrent.lengths
            for each in (engine.cache, *(f.cache for f in engine.drafting.followers))
        )

    check()
    assert min(seen.values()) >= 10, seen


def test_logprobs_match_plain_up_to_a_full_context(tiny_llama):
    loaded, extras = loaded_target(tiny_llama), Extras(num_logprobs=3)
    for length in range(55, 64):
        plain = (engine := engine_with(loaded, max_model_len=64)).submit(
            STORY[:length], greedy(99, ignore_eos=True), extras=extras
        )
        drain(engine)
        drafted = engine.submit(
            STORY[:length], greedy(99, ignore_eos=True), extras=replace(extras, prediction=plain.token_ids * 2)
        )
        drain(engine)
        assert (drafted.logprobs, drafted.finish_reason, len(drafted.logprobs)) == (
            plain.logprobs,
            "length",
            64 - length,
        )
        assert drafted.steps <= 1


def test_a_windowed_drafter_shares_any_beginning_of_a_short_prompt(pairs, monkeypatch):
    loaded, hits = pairs("windowed"), []
    for kept in (0, 64):
        monkeypatch.setattr("foredraft.cache.prefix.KEPT_PROMPT_TOKENS", kept)
        engine = engine_with(loaded, loaded.drafters[0], 4, prefix_cache_bytes=MUCH)
        complete(engine, [tiny.random_tokens(200, 0)], greedy(2))
        hits.append(complete(engine, [[*tiny.random_tokens(200, 0)[:70], 1, 2]], greedy(2))[0].cached_tokens)
    assert hits == [0, 64]


@pytest.mark.parametrize("name", ["ngram", "hybrid with mtp", "sliding with windowed"])
def test_the_default_cache_grows_to_hold_a_long_conversation(pairs, name, monkeypatch):
    loaded = pairs(name)
    least = max(1, loaded.target.cache_shape.seat_bytes) + loaded.target.cache_shape.page_bytes
    monkeypatch.setattr("foredraft.engine.limits._PREFIX_SHARE_OF_WEIGHTS", 0)
    monkeypatch.setattr("foredraft.engine.limits._LEAST_PREFIX_BYTES", 3 * least)
    # The template takes back the last tokens of the first prompt, and another conversation comes in between.
    prompts = [STORY[:226], STORY[1:200], STORY[:222] + STORY[:20]]

    def last_hit(size):
        engine = engine_with(loaded, loaded.drafters[0], 4, prefix_cache_bytes=size)
        return [complete(engine, [prompt], greedy(2))[0].cached_tokens for prompt in prompts][-1]

    assert last_hit(None) == 192
    assert last_hit(3 * least) < 192


@pytest.mark.parametrize("name", ["ngram", "hybrid with mtp", "sliding with windowed"])
def test_a_client_that_gives_up_on_a_long_prompt_goes_on_from_there(pairs, name, monkeypatch):
    monkeypatch.setattr("foredraft.engine.admission._WAYPOINT_TOKENS", 64)
    loaded = pairs(name)
    engine = engine_with(loaded, loaded.drafters[0], 4, prefix_cache_bytes=MUCH, max_num_batched_tokens=25)
    abandoned = engine.submit(STORY, greedy(5))
    while abandoned.request.num_cached < 135:
        engine.step()
    engine.release(abandoned)
    (retried,) = complete(engine, [STORY], greedy(5))
    assert retried.cached_tokens == 128
    assert retried.token_ids == complete(engine_with(loaded), [STORY], greedy(5))[0].token_ids
