"""The hand-written parts of the backward pass, against autograd."""

from dataclasses import replace

import pytest
import torch

from foredraft.adapt.descent import blocks, initial, objective
from foredraft.adapt.descent.arithmetic import TrainingOps
from foredraft.adapt.descent.examples import Example, Slots, draw_batch
from foredraft.adapt.descent.parameters import Parameters
from foredraft.adapt.descent.student import guess
from foredraft.adapt.samples import Sample
from foredraft.ops.cpu import CpuOps
from foredraft.ops.protocol import Norm
from foredraft.ops.reference import TorchOps, rms_norm
from foredraft.train.design import Design
from tests.ops.calls import ROUNDING_SETS
from tests.support import tiny
from tests.support.engines import loaded_target, logits_in_chunks
from tests.support.training import RECIPE

CPU = torch.device("cpu")
SOFT = replace(RECIPE, hard_label_share=0, own_chance_share=0, max_draft_vocab_size=999)


def student(folder, method, ops=None, recipe=SOFT, first_channel_gain=1):
    target = loaded_target(folder).target
    design, samples = Design.new(method, target.spec, recipe, tiny.MASK), []
    for seed in range(3):
        tokens = tiny.random_tokens(40 + seed, seed)
        states = logits_in_chunks(target, tokens[:-1], 99, [*design.taps, tiny.NUM_LAYERS])[1]
        states[:, 0] *= first_channel_gain
        samples.append(Sample(10, torch.tensor(tokens), states.__getitem__))
    start, values = initial.begin(target, spec := design.spec(target.spec), recipe, samples, {}, None)
    generator = torch.Generator().manual_seed(0)
    values = {name: each + 0.05 * torch.randn(each.shape, generator=generator) for name, each in values.items()}
    return Parameters(target, spec, ops or TrainingOps(target.ops, CPU, torch.float32), start, values), samples


@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_the_gradient_is_that_of_the_cross_entropy_with_the_target(tiny_llama, monkeypatch, method):
    (own, samples), (plain, _) = student(tiny_llama, method), student(tiny_llama, method)
    examples = draw_batch(samples, SOFT, None, seed=0)
    objective.add_gradients(own, examples, SOFT, seed=0)

    plain.ops.multiply = torch.nn.functional.linear
    plain.ops.norm = lambda inputs, norm: rms_norm(inputs, norm.weight, norm.epsilon)
    monkeypatch.setattr(blocks._Rotate, "apply", lambda heads, rotation: blocks._rotated(heads, rotation, 1))
    logits = guess(plain, examples, Slots(examples), torch.arange(tiny.VOCAB_SIZE)).logits
    truths = {id(sample): tiny.target()(sample.tokens[None]).logits[0].softmax(1).detach() for sample in samples}
    wanted, weights = [], []
    for depth in range(5):
        for example in [example for example in examples if example.draft_tokens > depth]:
            last = len(example.sample.tokens) - 1
            wanted.append(truths[id(example.sample)][(example.anchors + depth).clamp(max=last)])
            weights.append((example.anchors + depth < last) * SOFT.position_decay**depth)
    losses = torch.nn.functional.cross_entropy(logits, torch.cat(wanted), reduction="none")
    (losses @ torch.cat(weights) / torch.cat(weights).sum()).backward()
    for name, values in own.values.items():
        torch.testing.assert_close(values.grad, plain.values[name].grad, rtol=1e-2, atol=1e-4)


def test_bf16_gives_nearly_the_gradient_of_fp32(tiny_llama):
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        parameters, samples = student(tiny_llama, "dspark", TrainingOps(TorchOps(), CPU, dtype))
        objective.add_gradients(parameters, draw_batch(samples, SOFT, None, seed=0), SOFT, seed=0)
        gradients.append(torch.cat([values.grad.flatten() for values in parameters.values.values()]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


@pytest.mark.parametrize("isa", ROUNDING_SETS)
def test_rounded_products_give_nearly_fp32s_gradient_though_a_channel_dwarfs_the_rest(tiny_llama, monkeypatch, isa):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    gradients, native = [], CpuOps(1, isa)
    for ops in (TrainingOps(native, CPU, torch.float32), TrainingOps.fastest(native, CPU)):
        parameters, samples = student(tiny_llama, "dspark", ops, first_channel_gain=1e5)
        objective.add_gradients(parameters, draw_batch(samples, SOFT, None, seed=0), SOFT, seed=0)
        gradients.append([values.grad for values in parameters.values.values()])
    errors = torch.stack([(near - exact).norm() / exact.norm() for exact, near in zip(*gradients, strict=True)])
    assert 0 < errors.max() < 0.01


@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_step_keeps_to_its_device(tiny_llama, method):
    """PyTorch's meta device stands in for a GPU: it refuses most work with a tensor that was left on the CPU."""
    parameters, samples = student(tiny_llama, method, TrainingOps(TorchOps(), torch.device("meta"), torch.bfloat16))
    assert objective.add_gradients(parameters, draw_batch(samples, SOFT, None, seed=0), SOFT, seed=0).is_meta
    assert all(values.grad.is_meta for values in parameters.values.values())


@torch.no_grad()
def test_a_block_sees_nothing_from_its_anchor_on(tiny_llama):
    parameters, (sample, *_) = student(tiny_llama, "dflash")

    def logits(changed_from):
        states, tokens = sample.read_states(slice(None)).clone(), sample.tokens.clone()
        states[changed_from:], tokens[21:] = 1, 7
        examples = [Example(Sample(10, tokens, states.__getitem__), torch.tensor([20, 30, 22]), 5)]
        return guess(parameters, examples, Slots(examples), torch.arange(tiny.VOCAB_SIZE)).logits[::3]

    assert torch.equal(logits(20), logits(99))
    assert not torch.equal(logits(19), logits(99))


def test_the_drawn_columns_stand_in_for_the_rest_without_bias(tiny_llama, monkeypatch):
    monkeypatch.setattr(objective, "_COLUMN_MULTIPLE", 1)
    recipe = replace(SOFT, num_common_tokens=20, num_drawn_tokens=30)
    (parameters, samples), odds = student(tiny_llama, "dflash", recipe=recipe), torch.rand(tiny.VOCAB_SIZE)
    examples, totals = [Example(samples[0], torch.tensor([12]), 3)], []
    for seed in range(300):
        columns, log_weights = objective.choose_columns(parameters, examples, recipe, seed)
        assert len(set(columns.tolist())) == len(columns) < 100
        totals.append(odds[columns] @ log_weights.exp())
    assert float(sum(totals)) / 300 == pytest.approx(float(odds.sum()), rel=0.02)


def test_short_replies_to_long_prompts_do_not_swell_a_batch():
    examples = draw_batch([Sample(2000, torch.arange(2003), None)], RECIPE, 512, seed=0)
    assert sum(len(example.context) for example in examples) < 2000
    assert {example.draft_tokens for example in examples} == {5, 3}


def test_the_norm_keeps_the_products_precision():
    ops = TrainingOps(TorchOps(), CPU, torch.bfloat16)
    inputs, weight = 300 * torch.randn(4, 64), torch.randn(64)
    torch.testing.assert_close(
        ops.norm(inputs, Norm(weight, 1e-6)).float(), rms_norm(inputs, weight, 1e-6), rtol=0.02, atol=0
    )
