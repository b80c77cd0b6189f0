"""A new drafter's parameters, scaled to the target's statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.models.target import Target
from foredraft.train.samples import Sample

_SAMPLES_FOR_STATISTICS = 64
_HEAD_NORM_GAIN = 1.5  # normed queries and keys bound the attention scores, and at 1 too tightly to single out a token


def initial_parameters(
    target: Target, spec: DFlashSpec, samples: Sequence[Sample]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters, and the scales that turn some of them into the checkpoint's tensors."""
    samples = samples[:_SAMPLES_FOR_STATISTICS]
    # Replies only: a sequence's first token has states that are orders of magnitude above the rest.
    states = torch.cat([sample.states[sample.num_prompt_tokens :] for sample in samples]).float()
    channel_sizes = states.square().mean(0).sqrt().clamp(min=1e-6)
    hidden_size = spec.stack.hidden_size
    embedding_size = target.embedding.rows(samples[0].tokens.tolist()).square().mean().sqrt()

    generator = torch.Generator().manual_seed(0)
    parameters, scales = {}, {"fc.weight": 1 / channel_sizes[:-hidden_size]}
    for name, shape in spec.tensor_shapes().items():
        if len(shape) == 2:
            parameters[name] = torch.randn(shape, generator=generator) * 0.5 * shape[1] ** -0.5
        elif name.endswith(".bias"):
            parameters[name] = torch.zeros(shape)
        else:
            parameters[name] = torch.full(shape, _HEAD_NORM_GAIN if ".self_attn." in name else 1.0)
        if ".o_proj." in name or ".down_proj." in name:
            scales[name] = 2 * embedding_size
    scales["norm.weight"] = channel_sizes[-hidden_size:].median()
    parameters["norm.weight"] *= 0.4  # an untrained drafter should be unsure
    for layer in range(spec.stack.num_layers):
        queries, keys = _recency_biases(spec)
        parameters[f"layers.{layer}.self_attn.q_proj.bias"] = queries
        parameters[f"layers.{layer}.self_attn.k_proj.bias"] = keys
    return parameters, scales


def _recency_biases(spec: DFlashSpec) -> tuple[Tensor, Tensor]:
    """Biases that start most heads looking one or two places back, where the anchor and the newest features are.

    A key bias on the fast rotary pairs, met by the same bias turned back by d places, scores highest d places back.
    """
    heads, half = spec.stack.heads, spec.stack.head_size // 2
    amplitudes = 2.5 * (1 - torch.arange(half) / (0.4 * half)).clamp(min=0)
    queries, keys = torch.zeros(heads, 2, half), torch.zeros(heads, 2, half)
    for head in range(round(0.7 * heads)):
        cosine, sine = spec.rotary([1 + head % 2]).view(2, half)
        queries[head] = amplitudes * torch.stack([cosine, -sine])
        keys[head, 0] = amplitudes
    return queries.flatten(), keys.flatten()
