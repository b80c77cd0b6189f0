import json
from dataclasses import replace

import pytest
import torch
from dflash.model import DFlashDraftModel
from safetensors.torch import load_file

from foredraft import LLM, ForedraftError
from foredraft.config import EngineConfig
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.formats import DrafterConfig
from foredraft.prompt_files import Prompt
from foredraft.train import examples, learning, objective
from foredraft.train.examples import Example
from foredraft.train.folder import RunFolder
from foredraft.train.recipe import Recipe
from foredraft.train.replies import ReplyWriter
from foredraft.train.run import Run
from foredraft.train.samples import Sample, SampleStore
from foredraft.train.student import Student
from tests.support import tiny
from tests.support.engines import greedy, loaded_target

PROMPTS = [Prompt.of_text(number, f"Question {number * 37}") for number in range(8)]
RECIPE = Recipe(max_reply_tokens=24, anchors_per_step=96, max_draft_vocab_size=200, matrix_rate=5e-3)


class CountingClock:
    """A second passes at each look, so that a run's length is in steps and not in the machine's speed."""

    def __init__(self):
        self.now = 0

    def monotonic(self):
        self.now += 1
        return self.now


@pytest.fixture(scope="module", autouse=True)
def counted_time():
    with pytest.MonkeyPatch.context() as patch:
        for module in ("learning", "replies"):
            patch.setattr(f"foredraft.train.{module}.time", CountingClock())
        yield


def train(model, out, seconds, report=lambda seconds, activity: None, prompts=PROMPTS):
    return Run(EngineConfig(model=model, drafter="none"), prompts, out, RECIPE).train(seconds, report)


@pytest.fixture(scope="module")
def trained(tiny_llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(tiny_llama, out, 240)
    return out


def student_from(folder, model):
    target, tensors = loaded_target(model).target, load_file(folder / "model.safetensors")
    spec = DFlashSpec.read(
        DrafterConfig.recognise("test", json.loads((folder / "config.json").read_text())), target.spec
    )
    token_ids = tensors.pop("d2t") + torch.arange(spec.draft_vocab_size)
    return Student(target, spec, token_ids, {name: tensor.float() for name, tensor in tensors.items()}, {})


@torch.no_grad()
def test_recorded_states_are_the_targets(tiny_llama, tmp_path):
    store = SampleStore(tmp_path)
    ReplyWriter(loaded_target(tiny_llama), [1, 3], PROMPTS[:3], 9).write(store, 1000, lambda *progress: None)
    samples = SampleStore(tmp_path).samples
    assert sorted(sample.prompt_index for sample in samples) == [0, 1, 2]
    for sample in samples:
        output = tiny.target()(sample.tokens[None, :-1], output_hidden_states=True)
        expected = torch.cat([output.hidden_states[tap][0] for tap in (1, 3, 4)], dim=1)
        torch.testing.assert_close(sample.states.float(), expected, rtol=0.01, atol=1e-3)
        reply = sample.tokens[sample.num_prompt_tokens :]
        assert torch.equal(output.logits[0, sample.num_prompt_tokens - 1 :].argmax(-1), reply)


def test_an_overfitted_drafter_serves_at_the_accept_length_that_the_trainer_computes(tiny_llama, trained):
    samples = SampleStore(trained / "training").samples
    computed = objective.accept_length(student_from(trained, tiny_llama), samples, 3)
    llm = LLM(tiny_llama, drafter=trained, draft_tokens=3, draft_weights="fp32")
    completions = llm.generate([sample.tokens[: sample.num_prompt_tokens].tolist() for sample in samples], greedy(24))
    served = sum(len(c.token_ids) - 1 for c in completions) / sum(c.steps for c in completions)
    assert served == pytest.approx(computed, rel=0.03)
    assert served > 2.5


@torch.no_grad()
def test_the_exported_drafter_computes_the_same_in_the_dflash_package(tiny_llama, trained):
    reference, student = (
        DFlashDraftModel.from_pretrained(trained, dtype=torch.float32),
        student_from(trained, tiny_llama),
    )
    sample = SampleStore(trained / "training").samples[0]
    anchors = [sample.num_prompt_tokens + 5, sample.num_prompt_tokens]
    for anchor, hidden in zip(
        anchors, student.hidden([Example(sample, torch.tensor(anchors), 5)]).split(5), strict=True
    ):
        expected = reference(
            target_hidden=sample.states[None, :anchor, : -tiny.HIDDEN_SIZE].float(),
            noise_embedding=tiny.target().model.embed_tokens.weight[[int(sample.tokens[anchor])] + [tiny.MASK] * 5][
                None
            ],
            position_ids=torch.arange(anchor + 6)[None],
        )
        torch.testing.assert_close(hidden, expected[0, 1:], rtol=0, atol=1e-3)


def test_native_products_give_pytorchs_gradients(tiny_llama, trained):
    step = next(examples.steps(SampleStore(trained / "training").samples, RECIPE))
    native, plain = student_from(trained, tiny_llama), student_from(trained, tiny_llama)
    plain.multiply = torch.nn.functional.linear
    for student in (native, plain):
        objective.loss(student, step, RECIPE).backward()
    for name, parameter in native.parameters.items():
        torch.testing.assert_close(parameter.grad, plain.parameters[name].grad, rtol=1e-3, atol=1e-4)


def test_an_interrupted_run_resumes_to_the_same_drafter(tiny_llama, tmp_path, monkeypatch):
    def interrupt(seconds, activity):
        if activity.startswith("Learning: step 13,"):
            raise KeyboardInterrupt

    monkeypatch.setattr(learning, "_CHECKPOINT_SECONDS", 5)
    whole = train(tiny_llama, tmp_path / "whole", 100)
    with pytest.raises(KeyboardInterrupt):
        train(tiny_llama, tmp_path / "parts", 100, interrupt)
    assert not (tmp_path / "parts" / "config.json").exists()
    activities = []
    assert train(tiny_llama, tmp_path / "parts", 100, lambda seconds, activity: activities.append(activity)) == whole
    assert next(activity for activity in activities if "Learning" in activity).startswith("Learning: step 11,")
    tensors = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts")]
    torch.testing.assert_close(*tensors)


def test_a_deleted_shard_costs_no_other(tmp_path):
    def add(index):
        SampleStore(tmp_path).add([Sample(index, 1, torch.arange(3), torch.zeros(2, 4))], seconds=1)

    for index in range(3):
        add(index)
    (tmp_path / "replies-00001.safetensors").unlink()
    add(3)
    add(4)
    assert [sample.prompt_index for sample in SampleStore(tmp_path).samples] == [0, 2, 3, 4]


def test_more_time_adds_replies_and_steps(tiny_llama, tmp_path):
    short, longer = train(tiny_llama, tmp_path, 20), train(tiny_llama, tmp_path, 60)
    assert 0 < short["replies"] < longer["replies"]
    assert 0 < short["steps"] < longer["steps"]
    indices = [sample.prompt_index for sample in SampleStore(tmp_path / "training").samples]
    assert len(indices) == len(set(indices))


def test_a_folder_that_is_not_this_runs_is_left_alone(tiny_llama, tiny_drafter, trained):
    with pytest.raises(ForedraftError, match="is not a training run"):
        train(tiny_llama, tiny_drafter, 9)
    with pytest.raises(ForedraftError, match="on other prompts"):
        train(tiny_llama, trained, 9, prompts=PROMPTS[1:])
    with pytest.raises(ForedraftError, match="for the model"):
        train(tiny_drafter, trained, 9)
    with RunFolder(trained, str(tiny_llama), PROMPTS).claimed(), pytest.raises(ForedraftError, match="another run"):
        train(tiny_llama, trained, 9)


def test_an_epoch_uses_every_anchor_once_and_none_in_a_loop():
    tokens = [torch.arange(150), torch.tensor([*range(20), *[7, 8] * 30]), torch.arange(11)]
    samples = [Sample(index, 10, each, torch.zeros(len(each) - 1, 1)) for index, each in enumerate(tokens)]
    kept, held_out = examples.split([samples[0], samples[0], *samples[1:]])
    assert ([len(sample.tokens) for sample in kept], len(held_out)) == ([150, 22], 1)
    epoch = next(examples.steps(kept, replace(RECIPE, anchors_per_step=139 + 11)))
    used = sorted((example.sample.prompt_index, anchor) for example in epoch for anchor in example.anchors.tolist())
    assert used == [(0, anchor) for anchor in range(10, 149)] + [(1, anchor) for anchor in range(10, 21)]
