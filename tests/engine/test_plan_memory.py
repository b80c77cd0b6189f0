"""What a planner keeps between runs."""

import json
import re
from dataclasses import replace
from unittest.mock import Mock

import pytest

from foredraft.core.cache_entries import Kind, listed_entries
from foredraft.core.config import EngineConfig
from foredraft.engine import loading
from foredraft.engine.planning.build import build_of
from tests.support.engines import complete, greedy, loaded_target


@pytest.fixture(scope="module")
def loaded(tiny_llama, tiny_drafter):
    return loading.load(EngineConfig(model=tiny_llama, drafter=[tiny_drafter, "table"]))


@pytest.fixture(autouse=True)
def for_tiny_models_too(monkeypatch):
    monkeypatch.setattr(loading, "LEAST_REMEMBERED_BYTES", 0)


def run(engine, tokens=30):
    return complete(engine, [[5, 6, 7]], greedy(tokens, ignore_eos=True))[0].token_ids


def costs(loaded):
    return loaded.engine().drafting.planner.as_json()[0]


def files():
    return [entry.path / "plan.json" for entry in listed_entries() if entry.kind is Kind.PLAN]


def test_a_later_engine_starts_from_it_unless_anything_differs(loaded):
    usual, engine = costs(loaded), loaded.engine()
    run(engine)
    assert costs(loaded) == engine.drafting.planner.as_json()[0] != usual
    others = [replace(loaded, threads=99), replace(loaded, drafter_name="another"), loaded.uncached()]
    assert [costs(other) for other in others] == [usual] * 3


def test_a_benchmark_leaves_nothing(loaded):
    run(loaded.uncached().engine())
    assert not files()


def test_one_generate_leaves_numbers_and_no_text(foredraft, pair):
    assert foredraft("generate", *pair, "--max-tokens", 40, "--temperature", 0, "a secret").status == 0
    (path,) = files()
    kept, _ = json.loads(path.read_text())
    assert set(re.findall(r'"(.*?)"', json.dumps(kept))) <= {"wide"}


@pytest.mark.parametrize("spoil", [lambda text: text[:-40], lambda text: text.replace("0.", "9.", 3), lambda text: "7"])
def test_a_damaged_one_is_passed_over_and_replaced(loaded, spoil):
    usual, tokens = costs(loaded), run(loaded.engine())
    (path,) = files()
    path.write_text(spoil(path.read_text()))
    assert costs(loaded) == usual
    assert run(loaded.engine()) == tokens
    assert costs(loaded) != usual


def test_a_cache_that_cannot_be_written_costs_no_reply(loaded, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "file"))
    assert len(run(loaded.engine())) == 30


def test_it_is_written_less_and_less_often(loaded):
    engine = loaded.engine()
    planner, memory = engine.drafting.planner, engine.drafting.memory
    written = planner.as_json = Mock(wraps=planner.as_json)
    for planner.num_steps in range(0, 10_000, 10):
        memory.keep_if_due()
    assert 10 < written.call_count < 20


def test_a_models_shape_says_whether_rows_add_experts(tiny_llama, tiny_hybrid):
    dense, mixed = (loaded_target(folder).target for folder in (tiny_llama, tiny_hybrid))
    config = json.loads((tiny_hybrid / "config.json").read_text())
    config = config.get("text_config", config)
    assert build_of(dense).further_experts(8) == build_of(dense).experts == 0
    assert build_of(mixed).chosen_share == config["num_experts_per_tok"] / config["num_experts"]
    assert 0 < build_of(mixed).experts < 1
