"""The loss that a drafter learns by: cross-entropy against the target's distribution, on a part of the vocabulary."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foredraft.adapt.descent.examples import Example, Slots
from foredraft.adapt.descent.parameters import Parameters, places_of
from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.descent.student import guess, padded

_COLUMN_MULTIPLE = 512


def add_gradients(parameters: Parameters, examples: Sequence[Example], recipe: Recipe, seed: int) -> Tensor:
    """Returns the batch's loss. Its gradient is written out by hand, which spares most passes over the logits."""
    slots, device = Slots(examples), parameters.ops.device
    columns, log_weights = choose_columns(parameters, examples, recipe, seed)
    log_weights = log_weights.to(device)
    guesses = guess(parameters, examples, slots, columns)
    with torch.no_grad():
        wanted = _labels(parameters, examples, slots, columns, log_weights, recipe)
        label_columns = places_of(columns, parameters.spec.vocab_size)[slots.labels]
        counted = (slots.labelled & (label_columns >= 0)).to(device)
        probabilities = (guesses.logits + log_weights.to(guesses.logits.dtype)).softmax(1)
        chances = probabilities.gather(1, label_columns.clamp(min=0).to(device)[:, None])[:, 0].float()
        weights = _position_weights(slots, chances, recipe) * counted
        weights /= weights.sum().clamp(min=1e-6)
        gradient = probabilities.sub_(wanted).mul_(weights[:, None].to(wanted.dtype))
    outputs, gradients = [guesses.logits], [gradient]
    if guesses.candidates is not None and guesses.scores is not None:
        among = wanted.gather(1, guesses.candidates).float()
        outputs.append(guesses.scores)
        gradients.append((guesses.scores.detach().softmax(1) * among.sum(1, keepdim=True) - among) * weights[:, None])
    _Seed.apply(gradients, *outputs).backward()  # type: ignore[no-untyped-call]
    return -(chances.clamp(min=1e-9).log() * weights).sum()


class _Seed(torch.autograd.Function):
    """A loss whose gradients are given. Handing them to `backward` imports SymPy, which a request would wait for."""

    @staticmethod
    def forward(context: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        context.gradients = gradients
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.gradients


def choose_columns(
    parameters: Parameters, examples: Sequence[Example], recipe: Recipe, seed: int
) -> tuple[Tensor, Tensor]:
    """The common tokens, the examples' own, and a random draw of the rest, with the log of how many each stands for.

    The draw makes the softmax's denominator an unbiased estimate of the whole vocabulary's.
    """
    start = parameters.start
    certain = torch.zeros(parameters.spec.vocab_size, dtype=torch.bool)
    certain[torch.cat([start.common_ids, *(example.sample.tokens for example in examples)])] = True
    kept, rest = start.token_ids[certain[start.token_ids]], start.token_ids[~certain[start.token_ids]]
    count = recipe.num_drawn_tokens + -(len(kept) + recipe.num_drawn_tokens) % _COLUMN_MULTIPLE
    drawn = rest[torch.randperm(len(rest), generator=torch.Generator().manual_seed(seed))[:count]]
    log_weight = math.log(len(rest) / len(drawn)) if len(drawn) else 0.0
    return torch.cat([kept, drawn]), torch.cat([torch.zeros(len(kept)), torch.full((len(drawn),), log_weight)])


def _labels(
    parameters: Parameters,
    examples: Sequence[Example],
    slots: Slots,
    columns: Tensor,
    log_weights: Tensor,
    recipe: Recipe,
) -> Tensor:
    """[slots, columns]. Blocks overlap, so the target's distribution at a place is computed once for all of them."""
    ops, (distinct, rows) = parameters.ops, slots.places.unique(return_inverse=True)
    outputs = torch.cat(
        [functional.pad(e.states[:, parameters.spec.feature_size :], (0, 0, e.context.start, 1)) for e in examples]
    )
    logits = ops.matmul(
        padded(outputs[distinct]).to(ops.device, ops.dtype), parameters.target_head.rows(columns).T
    ).float()
    logits = parameters.target_logits(logits)
    peaks = logits.amax(1, keepdim=True)
    choices = (logits == peaks).float()
    soft = logits.add_(log_weights).softmax(1)
    mixed = soft.lerp_(choices.div_(choices.sum(1, keepdim=True)), recipe.hard_label_share)
    return mixed.to(ops.dtype).index_select(0, rows.to(ops.device))


def _position_weights(slots: Slots, chances: Tensor, recipe: Recipe) -> Tensor:
    """A slot counts as far as the ones before it are likely to be right."""
    depths, blocks = slots.depths.to(chances.device), slots.blocks.to(chances.device)
    steps = chances.new_ones(len(slots.counts) + 1, slots.counts[0])
    steps[depths + 1, blocks] = (
        1 - recipe.own_chance_share
    ) * recipe.position_decay + recipe.own_chance_share * chances
    return steps.cumprod(0)[depths, blocks]
