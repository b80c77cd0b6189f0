"""Whole runs on a tiny model."""

import itertools
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from foredraft import LLM, ForedraftError
from foredraft.adapt.descent import evaluation
from foredraft.adapt.samples import SampleStore
from foredraft.core.config import EngineConfig
from foredraft.drafters.dspark import MARKOV_IN
from foredraft.prompts import Prompt
from foredraft.train import learning, replies
from foredraft.train.budget import Times, learning_device
from foredraft.train.folder import RunFolder, beside
from foredraft.train.prompt_pool import BUILT_IN, PromptPool
from foredraft.train.replies import ReplyWriter
from foredraft.train.run import Job, Run
from tests.support import tiny
from tests.support.engines import greedy, loaded_target
from tests.support.training import POOL, PROMPTS, RECIPE, counted_time, new_run, parameters_of, train

__all__ = ["counted_time"]

OVERLAPPING = PromptPool(PROMPTS[1:], PROMPTS[1:5])  # a tiny random model can be learned only by heart


@pytest.fixture(scope="module")
def trained(tiny_llama, tmp_path_factory, counted_time):
    runs = {}

    def of(method):
        if method not in runs:
            train(
                tiny_llama,
                runs.setdefault(method, tmp_path_factory.mktemp(method)),
                300,
                method=method,
                pool=OVERLAPPING,
            )
        return runs[method]

    return of


def record_of(folder):
    return json.loads((folder / "config.json").read_text())["foredraft"]["training"]


def test_an_unusable_first_prompt_does_not_give_a_held_out_one_the_first_turn(tiny_llama, tmp_path):
    pool = PromptPool([Prompt.of_text(0, "x" * 999), PROMPTS[0]], PROMPTS[1:2])
    writer = ReplyWriter(loaded_target(tiny_llama, max_num_seqs=1), [1], pool, RECIPE, raw=False)
    writer.open(tmp_path, 1e9)
    writer.write(1e9, 1, lambda: None)
    assert (len(writer.learned.samples), len(writer.held_out.samples)) == (1, 0)


def test_an_empty_record_is_left_out_of_training_and_named(tmp_path, caplog):
    (path := tmp_path / "p.jsonl").write_text('"a"\n{"prompt": " "}\n"b"\n{"messages": []}\n{"conversations": []}')
    pool = PromptPool.read([path])
    assert sorted(prompt.raw_text for prompt in pool.learned + pool.held_out) == ["a", "b"]
    assert "3 left out as empty, the first on line 2" in caplog.text


def served(model, drafter, samples, draft_tokens=3, **options):
    llm = LLM(model, drafter=drafter, draft_tokens=draft_tokens, **{"draft_weights": "fp32"} | options)
    prompts = [sample.tokens[: sample.num_prompt_tokens].tolist() for sample in samples]
    completions = llm.generate(prompts, [greedy(len(sample.anchors) + 1) for sample in samples])
    return sum(len(c.token_ids) - 1 for c in completions) / sum(c.steps for c in completions)


def greedy_samples(folder):
    return SampleStore(beside(folder), "replies").samples[:5]


@torch.no_grad()
def test_recorded_states_are_the_targets_and_only_repeats_are_sampled(tiny_llama, tmp_path, counted_time):
    writer = ReplyWriter(loaded_target(tiny_llama), [1, 3], PromptPool.of(PROMPTS[:4]), RECIPE, raw=False)
    writer.open(tmp_path, 1e9)
    writer.write(45, 1e9, lambda: None)
    (held_out,), learned = (SampleStore(tmp_path, name).samples for name in ("held-out", "replies"))
    greedy_replies = []
    for sample in [held_out, *learned]:
        output = tiny.target()(sample.tokens[None, :-1], output_hidden_states=True)
        expected = torch.cat([output.hidden_states[tap][0] for tap in (1, 3, 4)], dim=1)
        torch.testing.assert_close(sample.read_states(slice(None)).float(), expected, rtol=0.01, atol=1e-3)
        reply = sample.tokens[sample.num_prompt_tokens :]
        greedy_replies.append(torch.equal(output.logits[0, sample.num_prompt_tokens - 1 :].argmax(-1), reply))
    assert (greedy_replies[0], sum(greedy_replies), len(greedy_replies) > 8) == (True, 4, True)
    prompts = [tuple(sample.tokens[: sample.num_prompt_tokens].tolist()) for sample in [held_out, *learned]]
    assert (len(set(prompts)), prompts.count(prompts[0])) == (4, 1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dflash", "dflash2", "dspark"])
def test_an_overfitted_drafter_serves_at_the_accept_length_that_the_trainer_computes(tiny_llama, trained, method):
    folder = trained(method)
    computed = evaluation.measure(
        parameters_of(tiny_llama, folder, pool=OVERLAPPING), greedy_samples(folder), 3
    ).accept_length
    assert served(tiny_llama, folder, greedy_samples(folder)) == pytest.approx(computed, rel=0.03)
    assert computed > 2.5
    held_out = SampleStore(beside(folder), "held-out").samples
    reported = record_of(folder)["held_out_accept_length"]
    assert served(tiny_llama, folder, held_out, 5) == pytest.approx(reported, rel=0.03)
    assert reported > 2.5


@pytest.mark.slow
def test_init_goes_on_from_a_drafter_and_can_change_its_format(tiny_llama, trained, tmp_path):
    folder = trained("dspark")
    expected = served(tiny_llama, folder, greedy_samples(folder))
    for name, options in {"a": {"format": "speculators"}, "b": {"precision": "int8"}}.items():
        train(tiny_llama, tmp_path / name, 12, init=str(folder), recipe=replace(RECIPE, matrix_rate=1e-5), **options)
        assert served(tiny_llama, tmp_path / name, greedy_samples(folder)) == pytest.approx(expected, rel=0.1)
    assert load_file(tmp_path / "b" / "model.safetensors")[MARKOV_IN].dtype == torch.int8
    with pytest.raises(ForedraftError, match="holds a dspark drafter, not dflash"):
        train(tiny_llama, tmp_path / "c", 9, init=str(folder), method="dflash")
    with pytest.raises(ForedraftError, match="--init must name a DFlash"):
        train(tiny_llama, tmp_path / "c", 9, init="ngram")
    assert not (tmp_path / "c").exists()


@pytest.mark.slow
def test_init_fits_a_drafter_to_a_fine_tune(tiny_llama, trained, tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    tuned = tiny.edited_copy(tiny_llama, tmp_path / "tuned", tensors={name: -tiny.target().state_dict()[name]})
    train(tuned, tmp_path / "fitted", 200, init=str(trained("dspark")))
    samples = greedy_samples(tmp_path / "fitted")
    assert served(tuned, tmp_path / "fitted", samples) > 1.5 * served(tuned, trained("dspark"), samples)


@pytest.mark.slow
def test_a_hybrid_with_experts_gets_a_drafter(tmp_path, counted_time):
    model = tiny.save_target(
        tmp_path / "m", tiny.target("qwen3_5_moe_text", **tiny.HYBRID, **tiny.EXPERTS, **tiny.SHARED_EXPERT)
    )
    train(model, tmp_path / "d", 150)
    assert served(model, tmp_path / "d", greedy_samples(tmp_path / "d")) > 1.5


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_drafter(tiny_llama, tmp_path, monkeypatch, counted_time):
    def interrupt(share, activity):
        if activity.startswith("Learning: step 13,"):
            raise KeyboardInterrupt

    monkeypatch.setattr(learning, "_CHECKPOINT_SECONDS", 10)
    train(tiny_llama, tmp_path / "whole", 50)
    with pytest.raises(KeyboardInterrupt):
        train(tiny_llama, tmp_path / "parts", 50, interrupt)
    assert not (tmp_path / "parts" / "config.json").exists()
    activities = []
    train(tiny_llama, tmp_path / "parts", 50, lambda share, activity: activities.append(activity))
    assert activities[0].startswith("Learning: step 11,")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts")))


@pytest.mark.slow
def test_a_run_that_was_filling_its_room_resumes_with_writing(tiny_llama, tmp_path, monkeypatch, counted_time):
    def interrupt(share, activity):
        if share > 0.33:
            raise KeyboardInterrupt

    monkeypatch.setattr(replies, "_SAVE_SECONDS", 1)
    train(tiny_llama, tmp_path, 30)
    with pytest.raises(KeyboardInterrupt):
        train(tiny_llama, tmp_path, 140, interrupt)
    activities = []
    train(tiny_llama, tmp_path, 140, lambda share, activity: activities.append(activity.split()[0].rstrip(":")))
    assert [activity for activity, _ in itertools.groupby(activities)] == ["Writing", "Learning", "Measuring"]


def interrupted_before_learning(model, out, monkeypatch):
    """It has written for 20 of its 100 seconds."""

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("foredraft.adapt.descent.initial.begin", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(model, out, 100)


@pytest.mark.parametrize("seconds", [pytest.param(100, marks=pytest.mark.slow), 50])
def test_a_run_that_had_written_its_share_resumes_with_learning(
    tiny_llama, tmp_path, monkeypatch, counted_time, seconds
):
    interrupted_before_learning(tiny_llama, tmp_path, monkeypatch)
    activities = []
    train(tiny_llama, tmp_path, seconds, lambda share, activity: activities.append(activity))
    assert activities[0].startswith("Learning: step 1,")
    assert record_of(tmp_path)["steps"] > (seconds - 20) / 3


def test_a_resumption_that_leaves_no_time_to_learn_is_refused(tiny_llama, tmp_path, monkeypatch, counted_time):
    interrupted_before_learning(tiny_llama, tmp_path, monkeypatch)
    with pytest.raises(ForedraftError, match="no time to learn; raise --minutes"):
        train(tiny_llama, tmp_path, 15)


@pytest.mark.slow
def test_a_finished_run_is_only_exported_again_however_quickly_it_loads(tiny_llama, tmp_path, counted_time):
    def finish(loading, precision):
        new_run(tiny_llama, tmp_path, precision=precision).train(Times.of(100, loading), lambda share, activity: None)
        dtype, card = json.loads((tmp_path / "config.json").read_text())["dtype"], (tmp_path / "README.md").read_text()
        return record_of(tmp_path), dtype, "only Foredraft reads" in card

    record, *stored = finish(45, "int8")
    assert stored == ["bfloat16", True]
    assert finish(1, "fp32") == (record, "float32", False)


@pytest.mark.slow
def test_a_run_does_not_resume_on_other_weights_of_the_same_name(tiny_llama, tmp_path, counted_time):
    model, name = shutil.copytree(tiny_llama, tmp_path / "model"), "model.layers.0.mlp.down_proj.weight"
    tuned = tiny.edited_copy(tiny_llama, tmp_path / "tuned", tensors={name: -tiny.target().state_dict()[name]})
    train(model, tmp_path / "out", 12)
    shutil.copyfile(tuned / "model.safetensors", model / "model.safetensors")
    with pytest.raises(ForedraftError, match="weights have changed"):
        new_run(model, tmp_path / "out")
    shutil.copyfile(tiny_llama / "model.safetensors", model / "model.safetensors")
    assert train(model, tmp_path / "out", 12)


def test_the_cpu_backend_learns_on_the_cpu_beside_a_gpu(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("foredraft.train.budget.devices_for", lambda count: [torch.device("cuda", 0)])
    monkeypatch.setattr("foredraft.train.budget.free_bytes", lambda device: 1 << 40)
    run = Run(EngineConfig(model=tiny_llama, backend="cpu"), POOL, Job(tmp_path, recipe=RECIPE))
    assert (run.ops.device.type, learning_device(run._spec, "auto").type) == ("cpu", "cuda")


def test_a_speculators_config_names_its_target_for_any_working_directory(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny_llama.parent)
    config = new_run(f"./{tiny_llama.name}", tmp_path, format="speculators")._config
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(tiny_llama.resolve())


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_moments_finishes(tiny_llama, tmp_path):
    (tmp_path / "p.txt").write_text("\n".join(f"Question {number}" for number in range(50)))
    script = (
        "import sys; from foredraft.train import learning, replies; from foredraft.cli import run; "
        "learning._CHECKPOINT_SECONDS = replies._SAVE_SECONDS = 0.05; sys.exit(run(sys.argv[1:]))"
    )
    options = ["--model", tiny_llama, "--prompts", tmp_path / "p.txt", "--out", tmp_path / "out", "--minutes", "0.2"]
    command, generator = [sys.executable, "-c", script, "train", *options, "--init", "none"], random.Random(0)
    shards = {}
    for awaited in ("replies-*", "progress.*"):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not list(tmp_path.glob(f"out.training/{awaited}")):
                time.sleep(0.01)
            time.sleep(generator.uniform(0, 0.4))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        shards = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out.training/replies-*")} | shards
    assert subprocess.run(command, capture_output=True).returncode == 0
    assert shards
    assert shards == {path: path.stat().st_mtime_ns for path in shards}
    assert LLM(tiny_llama, drafter=tmp_path / "out").generate(["a"], greedy(5))[0].token_ids
    assert sorted(path.name for path in tmp_path.glob("out*/**/.*")) == [".lock", ".run-id"]


@pytest.mark.slow
def test_old_replies_make_room_for_new_ones(tiny_llama, tmp_path, monkeypatch, counted_time):
    monkeypatch.setattr(replies, "SHARD_BYTES", 8_000)
    monkeypatch.setattr("foredraft.train.budget.SHARD_BYTES", 8_000)
    with pytest.raises(ForedraftError, match=r"raise --max-disk-bytes to (\d+)") as refusal:
        new_run(tiny_llama, tmp_path / "out", max_disk_bytes=1)
    limit, activities, sizes = int(str(refusal.value).split()[-1]), [], []

    def report(share, activity):
        activities.append(activity.partition(":")[0])
        sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()))

    train(tiny_llama, tmp_path / "out", 300, report, max_disk_bytes=limit)
    assert max(sizes) <= limit
    assert sum(a != b for a, b in itertools.pairwise(activities)) > 6
    assert len(SampleStore(beside(tmp_path / "out"), "replies").samples) < record_of(tmp_path / "out")["replies"] / 2


def test_a_slow_targets_replies_are_cut_off_and_saved(tiny_llama, tmp_path, monkeypatch, counted_time):
    def interrupt():
        if writer.counts["seconds"] > 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(replies, "_LONGEST_REPLY_SECONDS", 9)
    monkeypatch.setattr(replies, "_SAVE_SECONDS", 3)
    writer = ReplyWriter(loaded_target(tiny_llama), [1], PromptPool(PROMPTS, []), RECIPE, raw=False)
    writer.open(tmp_path, 1e9)
    with pytest.raises(KeyboardInterrupt):
        writer.write(99, 1e9, interrupt)
    assert [len(sample.anchors) for sample in SampleStore(tmp_path, "replies").samples] == [9, 9]


@pytest.mark.slow
def test_held_out_replies_leave_most_of_the_disk_to_the_others(tiny_llama, tmp_path, counted_time):
    writer = ReplyWriter(loaded_target(tiny_llama), [1], PromptPool(PROMPTS[:1], PROMPTS * 9), RECIPE, raw=False)
    writer.open(tmp_path, 200_000)
    writer.write(300, 1e9, lambda: None)
    assert 0 < writer.held_out.num_bytes < 60_000


def test_a_run_that_would_not_fit_in_memory_is_refused_before_it_writes(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("foredraft.train.budget.available_bytes", lambda: 30_000_000)
    with pytest.raises(ForedraftError, match="learning needs"):
        new_run(tiny_llama, tmp_path / "out")


@pytest.mark.slow
def test_more_time_adds_replies_and_steps(tiny_llama, tmp_path, counted_time):
    short, longer = (train(tiny_llama, tmp_path, seconds) and record_of(tmp_path) for seconds in (20, 45))
    assert 0 < short["replies"] < longer["replies"]
    assert 0 < short["steps"] < longer["steps"]


@pytest.mark.slow
def test_a_prompt_that_does_not_fit_is_named_and_left_out(tiny_llama, tmp_path, caplog, counted_time):
    long = Prompt.of_text(0, "x" * 300, "p.txt, line 7")
    train(tiny_llama, tmp_path / "a", 20, pool=PromptPool([long, PROMPTS[0]], []))
    assert caplog.text.count("left out: p.txt, line 7: the prompt is too long") == 1
    with pytest.raises(ForedraftError, match="line 7: the prompt is too long"):
        train(tiny_llama, tmp_path / "b", 40, pool=PromptPool([long], []))


def test_a_folder_that_is_not_this_runs_is_left_alone(tiny_llama, tiny_drafter, tmp_path, counted_time):
    train(tiny_llama, folder := tmp_path / "out", 9, pool=OVERLAPPING)
    with pytest.raises(ForedraftError, match="is not a training run"):
        train(tiny_llama, tiny_drafter, 9)
    with pytest.raises(ForedraftError, match="on other prompts"):
        train(tiny_llama, folder, 9, pool=PromptPool.of(PROMPTS[1:]))
    with pytest.raises(ForedraftError, match="a run with --model"):
        train(tiny_drafter, folder, 9)
    with pytest.raises(ForedraftError, match="holds a dspark drafter"):
        train(tiny_llama, folder, 9, method="dflash", pool=OVERLAPPING)
    (holder := RunFolder(folder)).tie_to_job(OVERLAPPING.digest, {})
    with holder.claimed(), pytest.raises(ForedraftError, match="another run is using"):
        train(tiny_llama, folder, 9, pool=OVERLAPPING)


def test_prompts_are_mixed_once_each_and_within_their_memory(tmp_path, monkeypatch):
    (tmp_path / "p").write_text("\n".join(map(str, range(100))))
    whole = PromptPool.read([tmp_path / "p"] * 2)
    texts = [prompt.raw_text for prompt in whole.held_out + whole.learned]
    assert (len(whole.held_out), sorted(map(int, texts))) == (10, list(range(100)))
    monkeypatch.setattr("foredraft.train.prompt_pool.MAX_PROMPT_BYTES", 21_000)
    part = PromptPool.read([tmp_path / "p"])
    assert ([prompt.raw_text for prompt in part.held_out + part.learned], part.num_left_out) == (texts[:20], 80)


def test_no_built_in_prompt_is_one_of_the_benchmarks():
    from foredraft.bench import BUILT_IN as BENCHMARKS
    from foredraft.bench.prompt_sets import prompt_sets

    texts = {prompt.raw_text for prompt in PromptPool.read(BUILT_IN).learned}
    assert len(texts) > 4000
    assert texts.isdisjoint(prompt.raw_text for _, prompts in prompt_sets(BENCHMARKS, None) for prompt in prompts)
