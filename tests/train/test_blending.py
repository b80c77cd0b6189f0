"""What a run with --init keeps of its change."""

import json

import pytest
import torch
from safetensors.torch import load_file

from foredraft.adapt.descent import evaluation
from foredraft.adapt.samples import SampleStore, load_groups, read_note, save_groups
from foredraft.train import blending, learning, replies
from foredraft.train.folder import beside
from foredraft.train.prompt_pool import PromptPool
from tests.support.training import PROMPTS, copy_run, counted_time, parameters_of, train

__all__ = ["counted_time"]

KNOWN = PromptPool(PROMPTS[:3], PROMPTS[:3])  # a tiny random model can be learned only by heart
FORGETTING = {"pool": PromptPool(PROMPTS[4:], PROMPTS[:3]), "precision": "fp32"}


@pytest.fixture(scope="module", autouse=True)
def time_to_compare(counted_time):
    """One clock for learning and blending. A pass takes as long as a step on it, so the passes need a larger share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blending, "time", learning.time)
        patch.setattr(learning, "_BLENDING_SHARE", 0.2)
        patch.setattr(replies, "_HELD_OUT_EVERY", 2)
        yield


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


def progress_of(folder):
    return json.loads(read_note(beside(folder) / "progress.safetensors"))


def held_out_of(folder):
    return SampleStore(beside(folder), "held-out").samples


@pytest.mark.slow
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


@pytest.mark.slow
def test_exporting_again_gives_the_same_blend(tiny_llama, first, forgetful, tmp_path):
    again = copy_run(forgetful[0], tmp_path / "again")
    (again / "model.safetensors").unlink()
    train(tiny_llama, again, 150, init=str(first), **FORGETTING)
    assert (again / "model.safetensors").read_bytes() == (forgetful[0] / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_run_that_finished_without_a_share_exports_all_that_it_learned(tiny_llama, first, forgetful, tmp_path):
    old = copy_run(forgetful[0], tmp_path / "old")
    groups, note = load_groups(path := beside(old) / "progress.safetensors")
    save_groups(path, groups, json.dumps({key: each for key, each in json.loads(note).items() if key != "kept_share"}))
    train(tiny_llama, old, 150, init=str(first), **FORGETTING)
    exported = load_file(old / "model.safetensors")
    for name, tensor in parameters_of(tiny_llama, old, init=str(first), **FORGETTING).checkpoint().items():
        assert torch.equal(exported[name], tensor)


@pytest.mark.slow
def test_a_run_that_needs_all_of_its_change_keeps_it(tiny_llama, first, tmp_path, monkeypatch):
    compared, best_share = [], blending.best_share
    monkeypatch.setattr(blending, "best_share", lambda counts, usual: compared.extend(counts) or best_share(counts))
    results = train(tiny_llama, tmp_path, 110, init=str(first), pool=PromptPool(PROMPTS[4:7], PROMPTS[4:7]))
    assert (len(compared), record_of(tmp_path)["kept_share"]) == (3, 1)
    assert not any("Kept" in line for line in results)


@pytest.mark.slow
def test_a_new_drafter_is_not_blended_with_its_random_start(tiny_llama, tmp_path, monkeypatch, counted_time):
    monkeypatch.setattr(blending, "best_share", lambda *arguments: 0.25)
    train(tiny_llama, tmp_path, 20)
    assert record_of(tmp_path)["kept_share"] == 1


def choices_in(model, first, folder, seconds, **options):
    activities = []
    train(model, folder, seconds, lambda share, activity: activities.append(activity), init=str(first), **options)
    return activities.count("Choosing how much of the change to keep")


@pytest.mark.slow
def test_the_choice_of_a_share_comes_out_of_the_time_given(tiny_llama, first, tmp_path, monkeypatch):
    monkeypatch.setattr(learning, "_BLENDING_SHARE", 0.12)
    assert 0 < choices_in(tiny_llama, first, tmp_path, 110, **FORGETTING) < 3 * len(blending.KEPT_SHARES)
    assert record_of(tmp_path)["kept_share"] == 1  # too little was compared
    assert progress_of(tmp_path)["seconds"] == pytest.approx(0.8 * 110, abs=4)


@pytest.mark.slow
def test_the_choice_takes_no_longer_in_a_long_run(tiny_llama, first, tmp_path, monkeypatch):
    monkeypatch.setattr(learning, "_LONGEST_BLENDING_SECONDS", 6)
    assert 0 < choices_in(tiny_llama, first, tmp_path, 110, **FORGETTING) < 6


@pytest.mark.slow
def test_a_slow_save_shortens_the_choice(tiny_llama, first, tmp_path, monkeypatch):
    def save_slowly(*arguments):
        for _ in range(30):
            learning.time.monotonic()
        save_groups(*arguments)

    monkeypatch.setattr(learning, "save_groups", save_slowly)
    assert choices_in(tiny_llama, first, tmp_path, 110, **FORGETTING) == 0


@pytest.mark.slow
def test_a_run_that_holds_out_too_little_to_compare_learns_for_all_of_its_time(tiny_llama, first, tmp_path):
    assert choices_in(tiny_llama, first, tmp_path, 110, pool=PromptPool(PROMPTS[4:], PROMPTS[:2])) == 0
    assert progress_of(tmp_path)["seconds"] == pytest.approx(0.8 * 110, abs=4)


def stopping_at(wanted):
    def report(share, activity):
        if activity.startswith(wanted):
            raise KeyboardInterrupt

    return report


@pytest.mark.slow
def test_a_run_that_is_stopped_while_choosing_loses_no_step(tiny_llama, first, forgetful, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tiny_llama, tmp_path, 150, stopping_at("Choosing"), init=str(first), **FORGETTING)
    assert progress_of(tmp_path)["steps"] == record_of(forgetful[0])["steps"]
    train(tiny_llama, tmp_path, 150, init=str(first), **FORGETTING)
    assert record_of(tmp_path) == record_of(forgetful[0])


@pytest.mark.slow
def test_a_share_is_chosen_again_only_for_new_weights(tiny_llama, first, forgetful, tmp_path, monkeypatch, caplog):
    folder, options = copy_run(forgetful[0], tmp_path / "longer"), {"init": str(first), **FORGETTING}
    monkeypatch.setattr(blending, "best_share", lambda counts, usual: 0.5 if len(counts) == 3 else 1)
    train(tiny_llama, folder, 151, **options)
    assert record_of(folder)["kept_share"] == 0.25
    assert caplog.text.count("too short for a step") == 1
    monkeypatch.setattr(learning, "_CHECKPOINT_SECONDS", 1)
    with pytest.raises(KeyboardInterrupt):
        train(tiny_llama, folder, 300, stopping_at(f"Learning: step {record_of(folder)['steps'] + 3},"), **options)
    train(tiny_llama, folder, 20, **options)  # less than it has had
    assert record_of(folder)["kept_share"] == 0.5
    assert caplog.text.count("too short for a step") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "num_passes"), [(0, 0), (4, 3), (10, 9), (99, 24)])
def test_shares_are_compared_on_the_same_parts_and_the_parameters_are_put_back(
    tiny_llama, first, forgetful, monkeypatch, seconds, num_passes
):
    folder, tried, count_right = forgetful[0], [], evaluation.count_right
    parameters, held_out = parameters_of(tiny_llama, folder, init=str(first), **FORGETTING), held_out_of(folder)
    before = {name: values.detach().clone() for name, values in parameters.values.items()}

    def recording(parameters, sample, anchors, draft_tokens):
        tried.append((id(sample), *anchors.tolist()))
        return count_right(parameters, sample, anchors, draft_tokens)

    monkeypatch.setattr(evaluation, "count_right", recording)
    monkeypatch.setattr(evaluation, "_ANCHORS_AT_ONCE", (max(len(sample.anchors) for sample in held_out) + 1) // 2)
    counts = blending.compare_shares(parameters, beside(folder) / "start.safetensors", held_out, 5, seconds, list)
    assert (len(tried), len(counts)) == (num_passes, num_passes // 4)
    assert tried == [each for each in dict.fromkeys(tried) for _ in range(4)][:num_passes]
    assert all(torch.equal(parameters.values[name], values) for name, values in before.items())


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([9, 9], 1), ([9, 9, 9], 0.5), ([0, 0, 0], 1), ([30, -20, -4], 1), ([3, -1, 2, 4], 0.5), ([-1, -1, -1], 1)],
)
def test_learning_is_given_up_only_for_a_gain_that_is_more_than_luck(gains, expected):
    counts = [dict.fromkeys(blending.KEPT_SHARES, 50) | {0.5: 50 + gain} for gain in gains]
    assert blending.best_share(counts) == expected


@pytest.mark.parametrize(("gains", "expected"), [([9, 9], 0.75), ([9, -8, 1], 0.75), ([3, 4, 2], 1.0)])
def test_a_run_from_a_fit_keeps_three_quarters_unless_another_share_is_clearly_ahead(gains, expected):
    counts = [dict.fromkeys(blending.KEPT_SHARES, 20) | {1.0: 20 + gain} for gain in gains]
    assert blending.best_share(counts, blending.USUAL_SHARE_FOR_A_FIT) == expected
