"""Where a run starts: new parameters scaled to the target's statistics, or an existing drafter."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from foredraft.adapt.descent.examples import tokens_by_frequency
from foredraft.adapt.descent.parameters import INPUT_TABLES, OUTPUT_TABLES, OWN_TABLES, Start
from foredraft.adapt.descent.recipe import Recipe
from foredraft.adapt.samples import Sample
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.vocabulary import EMBEDDING
from foredraft.target.decoder import Target
from foredraft.target.spec import HEAD

_SAMPLES_FOR_STATISTICS = 64
_HEAD_NORM_GAIN = 1.5  # normed queries and keys bound the attention scores, and at 1 too tightly to single out a token


def begin(
    target: Target,
    spec: DFlashSpec,
    recipe: Recipe,
    samples: Sequence[Sample],
    bases: dict[str, Tensor],
    token_ids: Tensor | None,
    *,
    is_fitted: bool = False,
    measured: Sequence[Sample] = (),
) -> tuple[Start, dict[str, Tensor]]:
    """`bases` and `token_ids` are those of the drafter to go on from, if there is one.

    The scales are those of the `measured` samples, or else of the first ones.
    """
    ranked = tokens_by_frequency(samples, spec.vocab_size)
    token_ids = ranked[: spec.draft_vocab_size].sort().values if token_ids is None else token_ids
    is_candidate = torch.isin(ranked, token_ids)
    if is_fitted:  # the mask's embedding must stay as the layers learn with it
        is_candidate &= ranked != spec.mask_token
    common_ids = ranked[is_candidate][: recipe.num_common_tokens]
    some = measured or samples[:_SAMPLES_FOR_STATISTICS]
    # Replies only: a sequence's first token has states that are orders of magnitude above the rest.
    states = torch.cat([sample.read_states(slice(sample.num_prompt_tokens, None)) for sample in some]).float()
    tokens = torch.cat([sample.tokens[sample.num_prompt_tokens :] for sample in some])
    embeddings = bases[EMBEDDING][tokens].float() if is_fitted else target.embedding.rows(tokens.tolist()).cpu()
    scales = _scales(spec, states, embeddings)
    scales["norm.weight"] *= target.stack.logit_scale  # it reads the target's head without that factor
    values = _random_values(spec, len(common_ids), is_needed=not bases.keys() >= spec.tensor_shapes().keys())
    if is_fitted:  # it reads a head of its own
        scales["norm.weight"] = bases["norm.weight"].abs().median()
        size = embeddings.square().mean().sqrt()
        scales |= {EMBEDDING: recipe.embedding_share * size, HEAD: recipe.head_share * size}
        values |= {f"{name}.own": torch.zeros(len(common_ids), spec.stack.hidden_size) for name in OWN_TABLES}
    if bases:
        for name, tensor in values.items():
            if name.removesuffix(".map").removesuffix(".own") in bases:
                tensor.zero_()
    else:
        _look_back(spec, values, states[:, : spec.feature_size] * scales["fc.weight"], embeddings, target)
    return Start(bases, scales, token_ids, common_ids), values


def _scales(spec: DFlashSpec, states: Tensor, embeddings: Tensor) -> dict[str, Tensor]:
    channel_sizes = states.square().mean(0).sqrt().clamp(min=1e-6)
    scales = {
        "fc.weight": 1 / channel_sizes[: spec.feature_size],
        "norm.weight": channel_sizes[spec.feature_size :].median(),
    }
    for name, shape in spec.tensor_shapes().items():
        if ".o_proj." in name or ".down_proj." in name:
            scales[name] = 2 * embeddings.square().mean().sqrt()
        elif name in OUTPUT_TABLES:
            scales[name] = torch.tensor(2 * shape[1] ** -0.5)
        elif "kernel_projection" in name:
            scales[name] = torch.tensor(0.25)
    return scales


def _random_values(spec: DFlashSpec, num_common_tokens: int, *, is_needed: bool) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    values = {}

    def matrix(*shape: int) -> Tensor:
        if not is_needed:  # drawing takes longer than a request may wait
            return torch.zeros(shape)
        return torch.randn(shape, generator=generator) * (0.5 / math.sqrt(shape[1]))

    for name, shape in spec.tensor_shapes().items():
        if name in INPUT_TABLES or name in OUTPUT_TABLES:
            values[f"{name}.map"] = matrix(shape[1], spec.stack.hidden_size) * 2 * (name in INPUT_TABLES)
            values[f"{name}.own"] = torch.zeros(num_common_tokens, shape[1])
        elif name.endswith("base_kernel"):  # the identity
            values[name] = torch.zeros(shape).index_fill_(1, torch.tensor(0), 1)
        elif name.endswith(".bias") or "kernel_projection" in name:
            values[name] = torch.zeros(shape)
        elif len(shape) == 2:
            values[name] = matrix(*shape)
        else:
            values[name] = torch.full(shape, _HEAD_NORM_GAIN if ".self_attn." in name else 1.0)
    values["norm.weight"] *= 0.4  # an untrained drafter should be unsure
    return values


def _look_back(
    spec: DFlashSpec, values: dict[str, Tensor], features: Tensor, embeddings: Tensor, target: Target
) -> None:
    """Start most heads looking one or two places back, where the anchor and the newest features are.

    A constant key on the fast rotary pairs, met by the same constant turned back by d places, scores highest d places
    back. llama.cpp has no biases for these constants, so they are read off a direction that all inputs share.
    """
    heads = spec.stack.heads
    half = spec.stack.head_size // 2
    amplitudes = 2.5 * (1 - torch.arange(half) / (0.4 * half)).clamp(min=0)
    queries = torch.zeros(heads, 2, half)
    keys = torch.zeros(heads, 2, half)
    for head in range(round(0.7 * heads)):
        cosine, sine = spec.rotary([1 + head % 2]).view(2, half)
        queries[head] = amplitudes * torch.stack([cosine, -sine])
        keys[head, 0] = amplitudes
    masks = target.embedding.rows([spec.mask_token]).cpu().expand(len(embeddings) // 2, -1)
    inputs = torch.nn.functional.rms_norm(torch.cat([embeddings, masks]), embeddings.shape[1:])
    reader = _constant_reader(inputs)
    fused = features @ values["fc.weight"].T
    values["fc.weight"] -= torch.outer(reader, reader @ values["fc.weight"]) / reader.square().sum()
    values["fc.weight"] += (
        torch.outer(reader, _constant_reader(features)) * fused.square().mean().sqrt() / reader.square().sum()
    )
    for layer in range(spec.stack.num_layers):
        values[f"layers.{layer}.self_attn.q_proj.weight"] += torch.outer(queries.flatten(), reader)
        values[f"layers.{layer}.self_attn.k_proj.weight"] += torch.outer(keys.flatten(), reader)


def _constant_reader(rows: Tensor) -> Tensor:
    """A short vector whose product with every row is near 1, by ridge regression."""
    rows = rows[:: max(1, len(rows) // 2048)].double()
    gram = rows @ rows.T
    ridge = 0.3 * len(rows) * rows.square().mean()
    weights: Tensor = torch.linalg.solve(gram + ridge * torch.eye(len(rows)), rows.new_ones(len(rows)))
    return (rows.T @ weights).float()
