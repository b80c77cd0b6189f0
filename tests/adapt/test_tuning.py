"""Learning while idle: it pays, gives way, keeps to its salt and its budgets, and changes no reply."""

import gc
import itertools
import random
import shutil
import weakref
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from foredraft.adapt import capture, rounds, traffic, tuning
from foredraft.adapt import idle as idle_module
from foredraft.adapt.descent.optimizer import Soap
from foredraft.adapt.descent.yielding import YieldingOps
from foredraft.adapt.idle import IdleWork
from foredraft.adapt.verdict import Win, judge
from foredraft.core.batch import CONTEXT, Batch, Span
from foredraft.core.config import EngineConfig
from foredraft.core.request import SamplingParams
from foredraft.drafters.tuned import TunedDrafter
from foredraft.engine.loading import load
from tests.support import adapters, tiny
from tests.support.engines import complete, drain, greedy, loaded_target, logits_in_chunks
from tests.support.fitting import tiny_bundle

__all__ = ["tiny_bundle"]

OPENING = tiny.random_tokens(40, seed=99)
NUM_REPLIES = 20
SHORT = greedy(10, ignore_eos=True)
RECIPE = replace(rounds._RECIPE, blocks_per_batch=((7, 8), (3, 88)), matrix_rate=5e-3)


def prompt(number):
    return OPENING + tiny.random_tokens(4, seed=number)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(traffic, "_FIRST_TOKENS", NUM_REPLIES * SHORT.max_tokens)
    monkeypatch.setattr(rounds, "_RECIPE", RECIPE)
    return tmp_path / "cache"


@pytest.fixture
def start(tiny_llama, tiny_bundle):
    def started(news=None, **options):
        options = {"drafter": tiny_bundle, "draft_tokens": 3, "idle_learning": True} | options
        return IdleWork(load(EngineConfig(model=tiny_llama, **options)), 1, (news if news is not None else []).append)

    return started


@pytest.fixture
def always_wins(monkeypatch):
    monkeypatch.setattr(rounds, "_count_right", lambda parameters, sample: 0)
    monkeypatch.setattr(rounds, "judge", lambda before, by_share: Win(1, 1))


@pytest.fixture
def quick_win(always_wins, monkeypatch):
    """After one step, which is long enough to change the drafts."""
    monkeypatch.setattr(rounds, "_RECIPE", replace(RECIPE, matrix_rate=0.1))
    monkeypatch.setattr(tuning, "_PASSES", 0.1)


@pytest.fixture
def steps(monkeypatch):
    """The number of each batch that is begun."""
    begun, gradients = [], rounds.Round._gradients
    monkeypatch.setattr(rounds.Round, "_gradients", lambda *given: begun.append(given[-1]) or gradients(*given))
    return begun


def serve(idle, first=0, count=NUM_REPLIES, salt=b"", params=SHORT):
    for numbers in torch.arange(first, first + count).split(capture._MOST_AT_ONCE):
        for number in numbers.tolist():
            idle.engine.submit(prompt(number), params, cache_salt=salt)
        drain(idle.engine)


def never(seconds):
    return False


def rest(idle):
    assert not idle.work(never)
    assert idle.is_done


def is_tuned(idle):
    return any(isinstance(drafter, TunedDrafter) for drafter in idle.engine.drafters)


def replies_of(idle):
    return idle._tuning.capture.traffic.replies


def question_of(reply):
    return reply.tokens[: reply.num_prompt_tokens][-4:].tolist()


def drafts(idle, salts):
    """Of one batch, for each of its requests."""
    replies = [idle.engine.submit(tiny.random_tokens(9, seed=7), greedy(8), cache_salt=salt) for salt in salts]
    seen = []
    while idle.engine.num_requests:
        idle.engine.step()
        seen.append([None if reply.finish_reason else list(reply.last_step.draft.tokens) for reply in replies])
    return [list(filter(None, each)) for each in zip(*seen, strict=True)]


@pytest.mark.slow
def test_it_learns_to_guess_unseen_replies_and_lets_go_of_its_memory(start, tiny_llama, monkeypatch):
    made, make = [], Soap.__init__
    monkeypatch.setattr(Soap, "__init__", lambda soap, *rest: made.append(weakref.ref(soap)) or make(soap, *rest))
    monkeypatch.setattr(tuning, "_PASSES", 3)
    news = []
    idle = start(news)
    params = greedy(24, ignore_eos=True)

    def right_guesses():
        completions = complete(idle.engine, map(prompt, range(100, 104)), params)
        return [each.token_ids for each in completions], sum(23 - each.steps for each in completions)

    tokens, before = right_guesses()
    serve(idle, count=36, params=params)
    gc.disable()
    try:
        rest(idle)
        assert [each() for each in made] == [None]
    finally:
        gc.enable()
    assert "has learned from 30 replies" in news[-1]
    same, after = right_guesses()
    assert (same, after > before + 3) == (tokens, True)


@pytest.mark.parametrize("drafters", [lambda own: own, lambda own: ["table", own]], ids=["chains", "trees"])
def test_what_is_captured_is_the_targets_states_behind_a_prefix_hit_too(start, tiny_llama, tiny_bundle, drafters):
    named = drafters(str(tiny_bundle))
    idle = start(drafter=named, draft_tokens=3 if isinstance(named, str) else "auto", max_num_batched_tokens=16)
    completions = [complete(idle.engine, [prompt(number)], SHORT)[0] for number in (0, 1, 1)]
    assert [each.cached_tokens for each in completions] == [0, 32, 32]
    assert len(replies_of(idle)) == 2  # a prompt counts once
    taps = [*idle.engine.drafters[-1].taps, tiny.NUM_LAYERS]
    for number, reply in enumerate(replies_of(idle)):
        tokens = prompt(number) + completions[number].token_ids
        states = logits_in_chunks(loaded_target(tiny_llama).target, tokens[:-1], 99, taps)[1]
        assert (reply.tokens.tolist(), reply.num_prompt_tokens) == (tokens, len(prompt(number)))
        assert torch.equal(reply.states, states.bfloat16())


def test_a_request_that_is_preempted_or_dropped_leaves_whole_states(start, tiny_llama):
    idle = start()
    reply = idle.engine.submit(prompt(0), greedy(40, ignore_eos=True))
    for step in range(14):
        idle.engine.step()
        if step == 5:
            idle.engine.scheduler.preempt_all()
    idle.engine.release(reply)
    (served,) = replies_of(idle)
    taps = [*idle.engine.drafters[0].taps, tiny.NUM_LAYERS]
    states = logits_in_chunks(loaded_target(tiny_llama).target, reply.request.tokens[:-1], 99, taps)[1]
    assert torch.equal(served.states, states.bfloat16())


@pytest.mark.parametrize("draft_tokens", [3, "auto"])
def test_a_swap_in_mid_reply_changes_no_token_and_reads_nothing_again(start, tiny_llama, quick_win, draft_tokens):
    idle = start(draft_tokens=draft_tokens)
    serve(idle)
    each = [greedy(30, ignore_eos=True), SamplingParams(max_tokens=30, seed=1, ignore_eos=True)]
    replies = [idle.engine.submit(prompt(50), params) for params in each]
    for _ in range(4):
        idle.engine.step()
    num_read = [reply.request.num_cached for reply in replies]
    rest(idle)
    assert (is_tuned(idle), [reply.request.num_cached for reply in replies]) == (True, num_read)
    assert not any(reply.finish_reason for reply in replies)
    drain(idle.engine)
    plain = loaded_target(tiny_llama).engine()
    assert [reply.token_ids for reply in replies] == [complete(plain, [prompt(50)], p)[0].token_ids for p in each]
    assert complete(idle.engine, [prompt(0)], greedy(1))[0].cached_tokens == 32


def test_learned_weights_serve_their_own_salt_alone(start, quick_win):
    (base,) = drafts(start(), [b"a"])
    idle = start()
    serve(idle, salt=b"a")
    serve(idle, first=50, count=4, salt=b"b")
    assert sorted(map(question_of, replies_of(idle))) == sorted(prompt(number)[-4:] for number in range(NUM_REPLIES))
    rest(idle)
    (tuned,) = drafts(idle, [b"a"])
    assert tuned != base
    assert drafts(idle, [b"b", b"a", b"", b"a"]) == [base, tuned, base, tuned]


def test_rows_of_a_request_that_has_left_get_the_base_weights(start):
    engine = start().engine
    gone, running = (engine.submit(prompt(0), SHORT, cache_salt=b"a") for _ in range(2))
    engine.release(gone)
    base, tuned = Mock(), Mock()
    rows = Batch.of(Span(reply.request.id, [1], [CONTEXT], 0, [0]) for reply in (gone, running))
    TunedDrafter(base, tuned, b"a", engine.learning_salt_of).observe(rows, torch.tensor([[1], [2]]), None)
    assert [each.observe.call_args.args[1].tolist() for each in (base, tuned)] == [[[1]], [[2]]]


def test_a_far_busier_salt_takes_over_and_gets_nothing_of_the_first(start, quick_win, monkeypatch):
    monkeypatch.setattr(capture, "_COUNTED_REQUESTS", 6)
    (base,) = drafts(start(), [b"a"])
    idle = start()
    serve(idle, salt=b"a")
    rest(idle)
    serve(idle, first=50, count=8, salt=b"b")
    tuned, newcomers = drafts(idle, [b"a", b"b"])
    assert tuned != newcomers == base
    rest(idle)
    assert not is_tuned(idle)
    assert question_of(replies_of(idle)[0]) == prompt(54)[-4:]


def test_held_out_replies_are_never_learned_from(start, quick_win, monkeypatch):
    idle = start()
    serve(idle)
    drawn, draw = set(), rounds.examples.draw_batch
    monkeypatch.setattr(
        rounds.examples,
        "draw_batch",
        lambda samples, *rest: drawn.update(id(each.tokens) for each in samples) or draw(samples, *rest),
    )
    judged = set()
    monkeypatch.setattr(rounds, "_count_right", lambda own, sample: judged.add(id(sample.tokens)) or 0)
    rest(idle)
    assert (len(drawn), len(judged), drawn & judged) == (15, 5, set())


@pytest.mark.slow
def test_a_bad_candidate_is_refused_and_leaves_nothing_but_a_longer_wait(start, monkeypatch, steps):
    monkeypatch.setattr(tuning, "_PASSES", 0.2)
    idle = start()
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "_RECIPE", replace(RECIPE, matrix_rate=-0.1, table_rate=-1))
        serve(idle)
        rest(idle)
    assert (bool(steps), is_tuned(idle)) == (True, False)
    serve(idle, first=NUM_REPLIES)
    assert idle.is_done
    serve(idle, first=2 * NUM_REPLIES)
    monkeypatch.setattr(rounds, "_count_right", lambda parameters, sample: 0)
    monkeypatch.setattr(rounds, "judge", lambda before, by_share: Win(1, 1))
    rest(idle)
    fresh = start()
    serve(fresh, count=3 * NUM_REPLIES)
    rest(fresh)
    assert all(map(torch.equal, idle._tuning._tensors.values(), fresh._tuning._tensors.values()))


def test_a_win_must_be_beyond_noise_and_worth_having():
    before = [100] * 8
    assert judge(before, {0.5: [104, 106] * 4, 1: [108, 112] * 4}) == Win(1, 0.1)
    assert judge(before, {0.5: [104, 106] * 4, 1: [200, *before[1:]]}) == Win(0.5, 0.05)
    assert judge([1000] * 8, {1: [1001] * 8}) is None
    assert judge([100], {1: [200]}) is None
    generator = random.Random(0)
    lucky = [judge(before[:5], {1: [round(generator.gauss(100, 10)) for _ in range(5)]}) for _ in range(1000)]
    assert sum(map(bool, lucky)) < 40


def test_a_request_waits_for_one_product_and_costs_the_round_nothing_but_time(start, always_wins, monkeypatch):
    calm = start()
    serve(calm)
    rest(calm)
    idle = start()
    serve(idle)
    products, attempts, matmul = [], [], YieldingOps.__base__.matmul
    monkeypatch.setattr(
        YieldingOps.__base__, "matmul", lambda ops, *given: products.append(ops._is_wanted) or matmul(ops, *given)
    )
    for patience in itertools.cycle([3, 30, 60, 110, 140]):
        products.clear()
        if not idle.work(lambda seconds, patience=patience: len(products) >= patience):
            break
        attempts.append(bool(products[-1]))
        assert len(products) <= patience + (0 if products[-1] else 6)  # the optimiser's for one matrix
    assert set(attempts) == {True, False}
    assert all(map(torch.equal, idle._tuning._tensors.values(), calm._tuning._tensors.values()))


def test_the_work_follows_the_new_text_and_then_ends(start, always_wins, monkeypatch):
    steps = []
    monkeypatch.setattr(rounds.Round, "_gradients", lambda *given: steps.append(given[-1]) or 0)
    monkeypatch.setattr(Soap, "step_in_pieces", lambda soap, rate_share: ())
    idle = start()
    serve(idle, count=NUM_REPLIES - 1)
    assert idle.is_done
    serve(idle, first=NUM_REPLIES, count=1)
    rest(idle)
    assert steps == [0, 1, 2]  # two passes over 15 replies
    serve(idle)
    assert idle.is_done
    for first in (100, 200):
        steps.clear()
        serve(idle, first)
        rest(idle)
        assert len(steps) == 6  # over 30 replies, so none takes part in a third win


def test_a_round_that_outlasts_its_time_is_given_up(start, always_wins, monkeypatch, steps):
    monkeypatch.setattr(tuning, "_SECONDS_PER_TOKEN", 1e-12)
    idle = start()
    serve(idle)
    rest(idle)
    assert (steps, is_tuned(idle)) == ([], False)


def test_the_states_keep_to_their_room_in_a_round_too(start, monkeypatch):
    monkeypatch.setattr(traffic, "MOST_BYTES", 400_000)
    monkeypatch.setattr(traffic, "_FIRST_TOKENS", 1)
    idle = start()
    serve(idle, count=32)
    looks = itertools.count()
    assert idle.work(lambda seconds: next(looks) > 5)
    serve(idle, first=32, count=8)
    assert 300_000 < sum(reply.states.untyped_storage().nbytes() for reply in replies_of(idle)) <= 400_000
    assert not idle._tuning.capture._records


def test_too_little_memory_costs_one_warning_and_no_step(start, monkeypatch, caplog, steps):
    monkeypatch.setattr(rounds, "available_bytes", lambda: 10**6)
    idle = start()
    for first in (0, 100):
        serve(idle, first, count=2 * NUM_REPLIES)
        assert not idle.is_done
        rest(idle)
    assert (caplog.text.count("of the 1.0 MB that are free"), steps) == (1, [])


def test_an_interrupted_round_lets_go_of_its_memory_once_that_runs_low(start, always_wins, monkeypatch, caplog, steps):
    made, make = [], Soap.__init__
    monkeypatch.setattr(Soap, "__init__", lambda soap, *rest: made.append(weakref.ref(soap)) or make(soap, *rest))
    monkeypatch.setattr(idle_module, "_SECONDS_BETWEEN_CHECKS", 0)
    monkeypatch.setattr(idle_module, "available_bytes", iter([10**10, 10**10, 10**8]).__next__)
    idle = start()
    serve(idle)
    assert idle.work(lambda seconds: bool(steps))
    is_held = []
    for _ in range(3):
        idle.spare_memory()
        is_held.append(made[0]() is not None)
    assert (is_held, caplog.text.count("100.0 MB of memory was free")) == ([True, False, False], 1)
    assert (idle.is_done, idle._tuning.capture.traffic.is_in_use) == (False, False)


@pytest.mark.parametrize("method", ["see", "release"])
def test_a_failing_capture_ends_the_learning_and_no_request(start, monkeypatch, caplog, method):
    monkeypatch.setattr(capture.Capture, method, Mock(side_effect=MemoryError))
    idle = start()
    completions = complete(idle.engine, [prompt(0), prompt(1)], SHORT)
    assert [len(each.token_ids) for each in completions] == [SHORT.max_tokens] * 2
    assert (caplog.text.count("nothing more is learned"), idle.engine.witness, idle.is_done) == (1, None, True)


def test_a_drafter_that_is_replaced_on_disk_learns_no_more(start, tiny_bundle, tmp_path, caplog, steps):
    idle = start(drafter=shutil.copytree(tiny_bundle, tmp_path / "own"))
    serve(idle)
    tiny.edited_copy(tiny_bundle, tmp_path / "new", tensors={"norm.weight": torch.ones(tiny.HIDDEN_SIZE)})
    (tmp_path / "new" / "model.safetensors").replace(tmp_path / "own" / "model.safetensors")
    rest(idle)
    assert ("has changed since it was loaded" in caplog.text, steps, idle.engine.witness) == (True, [], None)


@pytest.mark.parametrize(
    "options", [{"idle_learning": False}, {"prefix_cache_bytes": 0}, {"verify": "rejection"}, {"drafter": "table"}]
)
def test_nothing_is_captured_unless_it_may_be_learned(start, options):
    assert start(**options).engine.witness is None


def test_nothing_is_captured_for_a_drafter_beyond_the_budget(start, monkeypatch):
    monkeypatch.setattr(rounds, "MOST_BYTES", 10**6)
    assert start().engine.witness is None


@pytest.mark.parametrize("method", [pytest.param("dflash", marks=pytest.mark.thorough), "dflash2", "interleaved"])
def test_weights_that_keep_no_change_draft_as_the_base_does(start, tmp_path, monkeypatch, method):
    model = tiny.dflash2() if method == "dflash2" else tiny.drafter()
    folder = tiny.save_drafter(tmp_path / "drafter", model.bfloat16())
    idle = start(drafter=folder, draft_rope="interleaved" if method == "interleaved" else "auto")
    before = drafts(idle, [b""])
    monkeypatch.setattr(rounds, "judge", lambda before, by_share: Win(0, 1))
    monkeypatch.setattr(rounds, "_KEPT_SHARES", ())
    monkeypatch.setattr(tuning, "_PASSES", 0.1)
    serve(idle)
    rest(idle)
    assert (is_tuned(idle), drafts(idle, [b""])) == (True, before)


def test_nothing_reaches_the_disk_unless_it_is_asked_for(start, quick_win, cache):
    idle = start()
    before = set(cache.rglob("*"))
    serve(idle)
    rest(idle)
    assert (is_tuned(idle), set(cache.rglob("*"))) == (True, before)
    assert start().is_done


def kill(idle):
    """Its lock goes, as with its process."""
    if idle._tuning._pieces:
        idle._tuning._pieces.close()
    idle._tuning._keeping = None


def test_a_kill_loses_only_the_steps_since_the_last_save(start, always_wins, monkeypatch, steps, cache):
    monkeypatch.setattr(rounds, "_SAVE_SECONDS", 0)
    idle = start(keep_learned=True)
    serve(idle, salt=b"a")
    assert idle.work(lambda seconds: len(steps) == 3)
    kill(idle)
    steps.clear()
    idle = start(keep_learned=True)
    rest(idle)
    assert steps == [2]
    base, tuned = drafts(idle, [b"b", b"a"])
    kill(idle)
    idle = start(keep_learned=True)
    rest(idle)
    assert (steps, base != tuned, len(replies_of(idle))) == ([2], True, 20)
    assert drafts(idle, [b"a", b"b"]) == [tuned, base]
    (entry,) = (cache / "tables").iterdir()
    assert (entry.stat().st_mode & 0o777, len(list(entry.glob("*/reply-*")))) == (0o700, 20)


@pytest.mark.thorough
def test_a_second_process_takes_the_weights_and_writes_nothing(start, quick_win, cache):
    first = start(keep_learned=True)
    serve(first)
    rest(first)
    (path,) = cache.glob("tables/*/*/weights.safetensors")
    files, weights = set(cache.rglob("*")), load_file(path)
    second = start(keep_learned=True)
    rest(second)
    assert drafts(second, [b""]) == drafts(first, [b""]) != drafts(start(), [b""])
    serve(second, first=100)
    rest(second)
    assert set(cache.rglob("*")) == files
    assert all(tensor.equal(weights[name]) for name, tensor in load_file(path).items())


@pytest.mark.slow
def test_damaged_files_count_as_missing(start, quick_win, cache, caplog):
    idle = start(keep_learned=True)
    serve(idle)
    rest(idle)
    kill(idle)
    (folder,) = cache.glob("tables/*/*/")
    for path in [*folder.iterdir(), folder / "round.safetensors"]:
        path.write_bytes(b"damaged")
    idle = start(keep_learned=True)
    serve(idle)
    rest(idle)
    kill(idle)
    idle = start(keep_learned=True)
    rest(idle)
    assert (is_tuned(idle), len(replies_of(idle)), "while idle" in caplog.text) == (True, 20, False)


@pytest.mark.slow
def test_what_is_kept_goes_by_the_models_adapter(start, tiny_llama, tmp_path):
    adapters.trained(tiny.target(), tmp_path / "adapter", tiny_llama)
    idle = start(keep_learned=True, lora=tmp_path / "adapter")
    serve(idle, count=1)
    rest(idle)
    assert start(keep_learned=True).is_done
    assert not start(keep_learned=True, lora=tmp_path / "adapter").is_done


def test_the_disk_keeps_only_the_latest_salts(start, monkeypatch, cache):
    monkeypatch.setattr(capture, "_COUNTED_REQUESTS", 1)
    idle = start(keep_learned=True)
    for number in range(6):
        serve(idle, count=1, salt=bytes([number]))
        rest(idle)
    assert len(list(cache.glob("tables/*/*/reply-*"))) == 4
