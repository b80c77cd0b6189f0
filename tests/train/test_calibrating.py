"""Runs that start from the bundled drafter, fitted to their target."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from foredraft import LLM
from foredraft.adapt.descent import evaluation
from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.samples import SampleStore, load_group
from foredraft.core.config import EngineConfig
from foredraft.drafters.vocabulary import EMBEDDING
from foredraft.engine.loading import load
from foredraft.target.spec import HEAD
from foredraft.train.folder import beside
from foredraft.train.prompt_pool import PromptPool
from tests.support.engines import greedy
from tests.support.fitting import NUM_PASSAGES, tiny_bundle, twin
from tests.support.training import PROMPTS, RECIPE, counted_time, new_run, parameters_of, train

__all__ = ["counted_time", "tiny_bundle", "twin"]

pytestmark = pytest.mark.usefixtures("tiny_bundle", "counted_time")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.slow
def test_it_learns_on_from_the_fit_and_serves_as_the_trainer_computes(twin, tmp_path, monkeypatch):
    monkeypatch.setattr("foredraft.train.blending.USUAL_SHARE_FOR_A_FIT", 1.0)  # or the export has other weights
    out, options = tmp_path / "out", {"init": "auto", "pool": PromptPool(PROMPTS[1:3], PROMPTS[1:3])}
    options["recipe"] = replace(RECIPE, reading_share=0, head_share=2, fitted_rate_share=1, blocks_per_batch=((3, 64),))
    train(twin, out, 140, **options)
    samples = SampleStore(beside(out), "held-out").samples
    computed = evaluation.measure(parameters_of(twin, out, **options), samples, 3).accept_length
    llm = LLM(twin, drafter=out, draft_tokens=3, draft_weights="fp32")
    prompts = [sample.tokens[: sample.num_prompt_tokens].tolist() for sample in samples]
    completions = llm.generate(prompts, [greedy(len(sample.anchors) + 1) for sample in samples])
    served = sum(len(each.token_ids) - 1 for each in completions) / sum(each.steps for each in completions)
    assert (served, computed > 1.5) == (pytest.approx(computed, rel=0.05), True)
    bases, exported = load_group(beside(out) / "start.safetensors", "bases"), load_file(out / "model.safetensors")
    assert not any(torch.equal(bases[name], exported[name]) for name in (EMBEDDING, HEAD))
    assert train(twin, tmp_path / "next", 9, init=str(out))


def test_an_interrupted_fit_keeps_its_passages_and_a_slow_target_reads_only_some(twin, tmp_path, monkeypatch):
    def interrupt(share, activity):
        if activity.endswith("fit on: 2"):
            raise KeyboardInterrupt

    options = {"init": "auto", "recipe": replace(RECIPE, reply_share=0.8)}
    monkeypatch.setattr("foredraft.adapt.reading._SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(twin, tmp_path, 14, interrupt, **options)
    activities = []
    train(twin, tmp_path, 14, lambda share, activity: activities.append(activity), **options)
    assert activities[0].endswith("fit on: 2")
    assert 2 < config_of(tmp_path)["foredraft"]["training"]["passages"] < NUM_PASSAGES


@pytest.mark.parametrize(
    ("weights", "work", "reading", "seconds"),
    [
        (4e8, 1000, 0, 450),
        (3e9, 3600, 100, 2300),
        (3e9, 300, 120, 81),  # the passages are most of what so short a run can learn
        (7e10, 1000, 100, 700),
        (3e9, 100, 100, 0),  # it has resumed with less time
    ],
)
def test_the_larger_the_target_the_longer_it_writes(weights, work, reading, seconds):
    assert Recipe().reply_share_for_a_fit(weights, work, reading) * (work - reading) == pytest.approx(seconds)


@pytest.mark.parametrize(("init", "share"), [("auto", 0.8), (None, RECIPE.reply_share)])
def test_only_a_fitted_drafters_run_writes_longer_for_a_large_target(twin, tmp_path, init, share):
    train(twin, tmp_path, 40, init=init, recipe=replace(RECIPE, even_weights=1, reading_share=0))
    written = SampleStore(beside(tmp_path), "replies").note["seconds"]
    assert written / 40 == pytest.approx(share, abs=0.15)


@pytest.mark.parametrize(
    ("model", "options", "init", "is_fitted"),
    [
        ("tiny_llama", {}, "bundled", False),
        ("twin", {}, "bundled", True),
        ("twin", {"method": "dflash"}, None, False),
        ("twin", {"format": "speculators"}, None, False),
    ],
)
def test_the_default_start(request, tmp_path, model, options, init, is_fitted):
    run = new_run(request.getfixturevalue(model), tmp_path, init="auto", **options)
    assert (run._job.init, run._design.is_fitted) == (init, is_fitted)


def test_a_run_from_scratch_resumes_as_one(twin, tmp_path):
    train(twin, tmp_path, 6)
    assert not new_run(twin, tmp_path, init="auto")._design.is_fitted


@pytest.mark.slow
def test_auto_finds_what_the_command_made_with_and_without_out(foredraft, twin, tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\nthree\n")
    command = ["train", "--model", twin, "--prompts", tmp_path / "p.txt", "--minutes", 0.5]
    outcome = foredraft(*command)
    assert outcome.status == 0, outcome.err
    folder = load(EngineConfig(model=twin, weights="int8")).selected.features.checkpoint.folder
    assert f"The drafter is in {folder}," in outcome.out
    assert outcome.out.endswith(f"foredraft serve {twin}\n")
    steps = config_of(folder)["foredraft"]["training"]["steps"]
    assert foredraft(*command[:-1], 0.7).status == 0
    assert config_of(folder)["foredraft"]["training"]["steps"] > steps
    assert foredraft(*command, "--out", tmp_path / "out", "--init", "none", "--minutes", 0.2).status == 0
    assert load(EngineConfig(model=twin)).selected.features.checkpoint.folder == tmp_path / "out"
