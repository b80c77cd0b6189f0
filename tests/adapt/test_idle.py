"""Fitting while idle: it gives way, goes on after a restart, and changes no reply."""

import fcntl
import itertools
import queue
import shutil
from contextlib import suppress
from dataclasses import replace
from unittest.mock import Mock

import pytest
from safetensors.torch import load_file

from foredraft.adapt import idle as idle_module
from foredraft.adapt import polishing, reading, rounds
from foredraft.adapt.idle import IdleWork
from foredraft.adapt.verdict import Win
from foredraft.core.config import EngineConfig
from foredraft.drafters import selection
from foredraft.drafters.shelf import Shelf
from foredraft.engine.loading import load
from foredraft.server.process.loop import EngineLoop
from foredraft.server.process.traffic import Ready
from foredraft.tasks.task import Generate
from tests.support import tiny
from tests.support.engines import complete, greedy, loaded_target
from tests.support.fitting import NUM_PASSAGES, tiny_bundle, twin

__all__ = ["tiny_bundle", "twin"]

pytestmark = pytest.mark.usefixtures("tiny_bundle", "short_polishing")

PROMPT = tiny.random_tokens(70, seed=0)


@pytest.fixture
def short_polishing(monkeypatch):
    monkeypatch.setattr(polishing, "_REPLY", greedy(8))
    monkeypatch.setattr(polishing, "_PASSES", 0.25)
    monkeypatch.setattr(rounds, "_KEPT_SHARES", (1.0,))
    monkeypatch.setattr(rounds, "_RECIPE", replace(rounds._RECIPE, blocks_per_batch=((7, 8), (3, 88))))


@pytest.fixture
def no_polishing(monkeypatch):
    monkeypatch.setattr(idle_module, "polish", lambda *given: (None for _ in ()))


def start(model, news=None, **options):
    config = EngineConfig(model=model, **{"idle_learning": True} | options)
    return IdleWork(load(config), 1, (news if news is not None else []).append)


def never(seconds):
    return False


def after(num_pieces):
    looks = itertools.count()
    return lambda seconds: next(looks) >= num_pieces


def killed_after(model, num_pieces):
    idle = start(model)
    if idle.work(after(num_pieces)):
        idle._pieces.close()  # its lock goes, as with its process


def shelf_of(model):
    loaded = loaded_target(model)
    return Shelf.of(loaded.target, loaded.tokenizer)


def count_passes(idle, monkeypatch):
    passes, forward = [], idle.engine.target.forward
    monkeypatch.setattr(
        idle.engine.target, "forward", lambda batch, *rest: passes.append(batch) or forward(batch, *rest)
    )
    return passes


@pytest.mark.usefixtures("no_polishing")
def test_the_next_start_knows_what_the_planner_has_learned_since_the_swap(twin, monkeypatch):
    monkeypatch.setattr("foredraft.engine.loading.LEAST_REMEMBERED_BYTES", 0)
    idle = start(twin)
    idle.work(never)
    unlearned = start(twin).engine.drafting.planner.as_json()
    complete(idle.engine, [PROMPT], greedy(30, ignore_eos=True))
    assert start(twin).engine.drafting.planner.as_json() != unlearned


def test_requests_between_the_pieces_get_plain_decodings_tokens_and_at_last_the_fitted_drafter(twin, monkeypatch):
    news = []
    idle = start(twin, news)
    (plain,) = complete(loaded_target(twin).engine(), [PROMPT], greedy(12))
    passes, lookup = count_passes(idle, monkeypatch), idle.engine.drafters[0]
    assert idle.work(after(0))
    assert (passes, news, shelf_of(twin).path.exists()) == ([], [], False)
    rounds_begun, run = [], rounds.Round.run
    monkeypatch.setattr(rounds.Round, "run", lambda *given: rounds_begun.append(True) or run(*given))
    for number in itertools.count():
        passes.clear()
        if not idle.work(after(300 if rounds_begun else 1)):  # a batch that is broken off begins again
            break
        assert len(passes) <= 1
        if number % 16 == 0:
            assert complete(idle.engine, [PROMPT], greedy(12))[0].token_ids == plain.token_ids
    assert (idle.drafter_name.split(" + ")[0], idle.engine.drafters[1]) == ("fitted", lookup)
    assert complete(idle.engine, [PROMPT], greedy(12))[0].token_ids == plain.token_ids
    assert ("0%" in news[0], "80%" in news[-3], "in use" in news[-1]) == (True, True, True)
    assert not (shelf_of(twin).path / "passages").exists()
    restarted = start(twin, weights="int8")
    assert (restarted.is_done, restarted.drafter_name) == (True, idle.drafter_name)


def test_a_restart_reads_only_what_was_not_saved(twin, monkeypatch):
    monkeypatch.setattr(reading, "_SAVE_SECONDS", 0)
    killed_after(twin, 8)
    num_saved = len(list(shelf_of(twin).path.glob("passages/*")))
    assert 0 < num_saved < NUM_PASSAGES
    idle = start(twin)
    passes = count_passes(idle, monkeypatch)
    monkeypatch.setattr("foredraft.adapt.rounds.available_bytes", lambda: 0)  # no steps, so no replies to judge them
    idle.work(never)
    assert (len(passes), shelf_of(twin).has_fitted) == (1 + NUM_PASSAGES - num_saved, True)


@pytest.mark.parametrize("damaged", ["passages/passages-0000000.safetensors", "fitted/model.safetensors"])
def test_what_is_damaged_is_made_again(twin, no_polishing, monkeypatch, damaged):
    monkeypatch.setattr(reading, "_SAVE_SECONDS", 0)
    killed_after(twin, 8 if damaged.startswith("passages") else 10_000)
    (shelf_of(twin).path / damaged).write_bytes(b"no tensors")
    idle = start(twin)
    assert not idle.drafter_name.startswith("fitted")
    idle.work(never)
    assert idle.drafter_name.startswith("fitted")


def fitted_weights(model):
    return load_file(shelf_of(model).fitted / "model.safetensors")


@pytest.mark.slow
def test_the_fits_gradient_steps_are_kept_if_they_win_and_go_on_after_a_restart(twin, monkeypatch):
    monkeypatch.setattr(rounds, "judge", lambda before, by_share: None)
    start(twin).work(never)
    plain = fitted_weights(twin)
    shutil.rmtree(shelf_of(twin).fitted)

    monkeypatch.setattr(rounds, "judge", lambda before, by_share: Win(1, 1))
    monkeypatch.setattr(rounds, "_SAVE_SECONDS", 0)
    idle = start(twin)
    checkpoint = shelf_of(twin).path / "passages" / "round.safetensors"
    assert idle.work(lambda seconds: checkpoint.exists())
    idle._pieces.close()
    steps, gradients = [], rounds.Round._gradients
    monkeypatch.setattr(rounds.Round, "_gradients", lambda *given: steps.append(given[-1]) or gradients(*given))
    idle = start(twin)
    passes = count_passes(idle, monkeypatch)
    idle.work(never)
    assert (steps[0], len(passes)) == (1, 1)  # that pass is the fingerprint's
    changed = {name for name, tensor in fitted_weights(twin).items() if not tensor.equal(plain[name])}
    assert changed >= {"fc.weight", "lm_head.weight", "embed_tokens.weight", "layers.1.mlp.up_proj.weight"}


@pytest.mark.parametrize("state", ["sound", "damaged", "of another bundle"])
def test_a_restart_takes_up_the_saved_regression(twin, no_polishing, monkeypatch, state):
    start(twin).work(never)
    uninterrupted = fitted_weights(twin)
    shutil.rmtree(shelf_of(twin).fitted)
    saved = shelf_of(twin).path / "passages" / "regression.safetensors"
    idle = start(twin)
    assert idle.work(lambda seconds: saved.exists())
    idle._pieces.close()
    if state == "damaged":
        saved.write_bytes(b"no tensors")
    elif state == "of another bundle":
        (selection.BUNDLED_FOLDER / "model.safetensors").touch()
    fits, fit = [], idle_module.fit
    monkeypatch.setattr(idle_module, "fit", lambda *given: fits.append(given) or fit(*given))
    start(twin).work(never)
    assert len(fits) == (state != "sound")
    assert all(tensor.equal(uninterrupted[name]) for name, tensor in fitted_weights(twin).items())


def test_a_restart_writes_only_the_replies_that_were_not_saved(twin, monkeypatch):
    asked, answer = [], polishing._answer
    monkeypatch.setattr(polishing, "_REPLIES_AT_ONCE", 2)
    monkeypatch.setattr(polishing, "_answer", lambda *given: asked.extend(given[-1]) or answer(*given))
    monkeypatch.setattr(rounds.Round, "run", lambda *given: (None for _ in ()))
    start(twin).work(never)
    uninterrupted = asked.copy()
    shutil.rmtree(shelf_of(twin).fitted)
    saved = shelf_of(twin).path / "passages" / "replies-0000000.safetensors"
    idle = start(twin)
    assert idle.work(lambda seconds: saved.exists())
    idle._pieces.close()
    asked.clear()
    start(twin).work(never)
    assert asked == uninterrupted[2:] != []


def test_it_waits_for_another_process_and_takes_that_ones_drafter(twin, no_polishing, monkeypatch):
    first, second = start(twin), start(twin)
    first.work(after(4))
    passes, pauses = count_passes(second, monkeypatch), []
    second.work(lambda seconds: pauses.append(seconds) or len(pauses) > 4)
    first.work(never)
    second.work(never)
    assert (pauses[-1] > 10, len(passes), second.drafter_name) == (True, 1, first.drafter_name)
    with (shelf_of(twin).path / "fitting.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_long_conversation_keeps_its_prefix_until_nobody_has_come_for_long(twin, no_polishing, monkeypatch):
    monkeypatch.setattr(idle_module, "_MOST_FORGOTTEN_TOKENS", len(PROMPT) // 4)
    idle = start(twin)
    complete(idle.engine, [PROMPT], greedy(2))
    for _ in range(2):
        assert idle.work(lambda seconds: seconds > 200)
        assert shelf_of(twin).has_fitted
        assert complete(idle.engine, [PROMPT], greedy(2))[0].cached_tokens
    pauses = []
    assert not idle.work(pauses.append)
    assert (sum(pauses), idle.drafter_name.split(" + ")[0]) == (300, "fitted")


@pytest.mark.parametrize("free", [[10**8], [10**10, 10**8]], ids=["from the start", "after the reading"])
def test_too_little_memory_costs_one_warning(twin, monkeypatch, caplog, free):
    monkeypatch.setattr("foredraft.adapt.fitting.available_bytes", iter(free).__next__)
    idle = start(twin)
    assert not idle.work(never)
    assert (caplog.text.count("100.0 MB is free"), shelf_of(twin).has_fitted) == (1, False)
    assert complete(idle.engine, [PROMPT], greedy(3))[0].token_ids


def test_an_interrupted_fit_lets_go_once_memory_runs_low(twin, monkeypatch):
    monkeypatch.setattr(idle_module, "available_bytes", lambda: 10**8)
    idle = start(twin)
    assert idle.work(after(4))
    assert not idle.is_done
    with (shelf_of(twin).path / "fitting.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_fit_that_only_waits_is_left_alone_when_memory_runs_low(twin, monkeypatch, caplog):
    first, second = start(twin), start(twin)
    first.work(after(4))
    monkeypatch.setattr(idle_module, "available_bytes", lambda: 10**8)
    assert second.work(lambda seconds: seconds > 10)
    assert "begins again" not in caplog.text


def test_a_cache_that_cannot_be_written_costs_one_warning(twin, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "file"))
    idle = start(twin)
    assert not idle.work(never)
    assert (caplog.text.count("no drafter was fitted"), "Traceback" in caplog.text) == (1, False)
    assert complete(idle.engine, [PROMPT], greedy(3))[0].token_ids


@pytest.mark.parametrize(
    "options", [{"idle_learning": False}, {"drafter": "ngram"}, {"verify": "rejection", "draft_tokens": 2}]
)
def test_nothing_is_fitted_unless_it_is_wanted(twin, options):
    assert start(twin, **options).is_done


def test_nothing_is_fitted_to_the_bundled_drafters_own_target(tiny_llama):
    assert start(tiny_llama).is_done


def test_a_server_fits_between_requests_and_tells_its_front(twin, no_polishing, monkeypatch):
    monkeypatch.setattr(idle_module, "_QUIET_SECONDS", 0)
    inbox, events = queue.SimpleQueue(), []

    def receive(message):
        events.append(message.drafter if isinstance(message, Ready) else None)
        if isinstance(message, Ready) and message.drafter.startswith("fitted"):
            raise KeyboardInterrupt
        if isinstance(message, tuple) and any(getattr(event, "finish_reason", None) for _, event in message[0]):
            events.append(("answered", shelf_of(twin).path.exists()))

    inbox.put((1, Generate(prompts=["a"], params=greedy(4))))
    with pytest.raises(KeyboardInterrupt):
        EngineLoop(load(EngineConfig(model=twin, idle_learning=True)), 1, inbox, receive).run()
    before, answered, later = filter(None, events)
    assert (answered, later) == (("answered", False), f"fitted + {before}")


def test_a_failure_in_handling_a_request_is_not_taken_for_the_idle_works(twin, monkeypatch):
    def work(idle, is_wanted):
        with suppress(Exception):
            is_wanted(0)

    monkeypatch.setattr(IdleWork, "work", work)
    monkeypatch.setattr(EngineLoop, "_open", Mock(side_effect=LookupError))
    inbox = queue.SimpleQueue()
    inbox.put((1, Generate(prompts=["a"], params=greedy(4))))
    inbox.put((1, None))
    with pytest.raises(LookupError):
        EngineLoop(load(EngineConfig(model=twin, idle_learning=True)), 1, inbox, Mock())._turn()


def test_chat_fits_while_it_waits_for_a_line(foredraft, twin, no_polishing, monkeypatch):
    works = []
    work = IdleWork.work

    def work_to_the_end(idle, is_wanted):
        works.append(work(idle, never))

    monkeypatch.setattr(IdleWork, "work", work_to_the_end)
    command = ["chat", twin, "--max-tokens", 8]
    plain = foredraft(*command, stdin="one\ntwo\n")
    assert not works
    outcome = foredraft(*command, "--idle-learning", stdin="one\ntwo\n")
    assert (outcome.out, works, "drafter is in use" in outcome.err) == (plain.out, [False], True)
