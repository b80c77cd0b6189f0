"""What a run with --init keeps of its change."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from foredraft.train import blending, evaluation
from foredraft.train.prompt_pool import PromptPool
from foredraft.train.samples import SampleStore, load_groups, save_groups
from tests.support.training import PROMPTS, RECIPE, counted_time, parameters_of, train

__all__ = ["counted_time"]

KNOWN = PromptPool(PROMPTS[:3], PROMPTS[:3])  # a tiny random model can be learned only by heart
FORGETTING = {"pool": PromptPool(PROMPTS[3:], PROMPTS[:3]), "precision": "fp32"}


@pytest.fixture(scope="module")
def first(tiny_llama, tmp_path_factory, counted_time):
    folder = tmp_path_factory.mktemp("first")
    train(tiny_llama, folder, 200, pool=KNOWN, precision="fp32")
    return folder


@pytest.fixture(scope="module")
def forgetful(tiny_llama, first, tmp_path_factory, counted_time):
    """It learned other replies than those that it holds out, which `first` knows."""
    folder = tmp_path_factory.mktemp("forgetful")
    return folder, train(tiny_llama, folder, 150, init=str(first), **FORGETTING)


def record_of(folder):
    return json.loads((folder / "config.json").read_text())["foredraft"]["training"]


def held_out_of(folder):
    return SampleStore(folder / "training", "held-out").samples


def test_a_run_that_forgets_exports_weights_nearer_to_its_start(tiny_llama, first, forgetful):
    folder, results = forgetful
    learned = parameters_of(tiny_llama, folder, init=str(first), **FORGETTING)
    record = record_of(folder)
    assert record["kept_share"] == 0.25
    assert any(line.startswith("Kept 25% of the change") for line in results)
    assert record["held_out_accept_length"] > 1.3 * evaluation.measure(learned, held_out_of(folder), 5).accept_length
    before, after = load_file(first / "model.safetensors"), load_file(folder / "model.safetensors")
    for name, tensor in learned.checkpoint().items():
        torch.testing.assert_close(after[name], 0.75 * before[name] + 0.25 * tensor, rtol=1e-4, atol=1e-5)


def test_exporting_again_gives_the_same_blend(tiny_llama, first, forgetful, tmp_path):
    again = shutil.copytree(forgetful[0], tmp_path / "again")
    (again / "model.safetensors").unlink()
    train(tiny_llama, again, 150, init=str(first), **FORGETTING)
    assert (again / "model.safetensors").read_bytes() == (forgetful[0] / "model.safetensors").read_bytes()


def test_a_run_that_finished_without_a_share_exports_all_that_it_learned(tiny_llama, first, forgetful, tmp_path):
    old = shutil.copytree(forgetful[0], tmp_path / "old")
    groups, note = load_groups(path := old / "training" / "progress.safetensors")
    save_groups(path, groups, json.dumps({key: each for key, each in json.loads(note).items() if key != "kept_share"}))
    train(tiny_llama, old, 150, init=str(first), **FORGETTING)
    exported = load_file(old / "model.safetensors")
    for name, tensor in parameters_of(tiny_llama, old, init=str(first), **FORGETTING).checkpoint().items():
        assert torch.equal(exported[name], tensor)


def test_a_run_that_needs_all_of_its_change_keeps_it(tiny_llama, first, tmp_path):
    results = train(tiny_llama, tmp_path, 60, init=str(first), pool=PromptPool(PROMPTS[4:7], PROMPTS[4:7]))
    assert record_of(tmp_path)["kept_share"] == 1
    assert not any("Kept" in line for line in results)


def test_a_new_drafter_is_not_blended_with_its_random_start(tiny_llama, tmp_path, monkeypatch, counted_time):
    monkeypatch.setattr(blending, "best_share", lambda *arguments: 0.25)
    train(tiny_llama, tmp_path, 20)
    assert record_of(tmp_path)["kept_share"] == 1


def test_the_choice_of_a_share_comes_out_of_the_time_given(tiny_llama, first, tmp_path):
    still = replace(RECIPE, matrix_rate=0, vector_rate=0, table_rate=0)
    train(tiny_llama, tmp_path / "blended", 120, init=str(first), recipe=still, pool=KNOWN)
    train(tiny_llama, tmp_path / "new", 120, recipe=still, pool=KNOWN)
    assert record_of(tmp_path / "blended")["steps"] < record_of(tmp_path / "new")["steps"]
    assert record_of(tmp_path / "blended")["kept_share"] == 1  # all shares are equal here


@pytest.mark.parametrize(("seconds", "num_replies"), [(0, 1), (1, 2), (99, 3)])
def test_every_share_is_tried_on_the_same_replies_and_the_parameters_are_put_back(
    tiny_llama, first, forgetful, monkeypatch, seconds, num_replies
):
    folder, tried, measure = forgetful[0], [], evaluation.measure
    parameters, held_out = parameters_of(tiny_llama, folder, init=str(first), **FORGETTING), held_out_of(folder)
    before = {name: values.detach().clone() for name, values in parameters.values.items()}
    monkeypatch.setattr(evaluation, "measure", lambda *given: tried.extend(map(id, given[1])) or measure(*given))
    blending.best_share(parameters, folder / "training" / "start.safetensors", held_out, 5, seconds)
    assert tried == [id(sample) for sample in held_out[:num_replies] for _ in blending.KEPT_SHARES]
    assert all(torch.equal(parameters.values[name], values) for name, values in before.items())
