"""Qwen3.5's multi-token prediction head, from the `mtp.*` tensors in the target's own files or in a GGUF of its own."""

from collections.abc import Container
from functools import partial

import numpy as np
from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.configs import Config
from foredraft.checkpoints.weight_files import tensor_names
from foredraft.checkpoints.weights import Weights
from foredraft.core.batch import Batch
from foredraft.core.errors import TensorError
from foredraft.drafters.method import KeywordMethod
from foredraft.drafters.next_token import NextTokenDrafter
from foredraft.drafters.spec import misfit
from foredraft.drafters.vocabulary import copy_of_head, loading, shrinks_head
from foredraft.layers.attention import PagedAttention
from foredraft.layers.loader import Loader, Survey
from foredraft.layers.outline import Shapes
from foredraft.layers.stack import Context, Stack
from foredraft.models import qwen3_5
from foredraft.ops.device import put
from foredraft.target.decoder import Target
from foredraft.target.spec import MTP_PREFIX, TargetSpec

_LAYERS = "model.layers."


def has_mtp_head(checkpoint: Checkpoint, target: TargetSpec) -> bool:
    """The config does not tell: transformers drops the tensors when it saves a model, and keeps their key."""
    return target.architecture.has_mtp and any(name.startswith(MTP_PREFIX) for name in tensor_names(checkpoint))


class _Head:
    """One of the target's full-attention layers, which reads a token beside the state before it."""

    def __init__(self, config: Config, load: Loader) -> None:
        self._ops = load.ops
        self._token_norm = qwen3_5.norm(config, load, "pre_fc_norm_embedding")
        self._state_norm = qwen3_5.norm(config, load, "pre_fc_norm_hidden")
        self._fc = load.linear(load.matrix("fc", config.hidden_size, 2 * config.hidden_size))
        layer = qwen3_5.Layer(config, load.at("layers.0"), "full_attention")
        assert isinstance(layer.mixer, qwen3_5.GatedAttention)
        self.attention = layer.mixer
        self._stack = Stack([layer], qwen3_5.norm(config, load, "norm"))

    def __call__(self, embedded: Tensor, states: Tensor, attention: PagedAttention) -> list[Tensor]:
        return [self._stack(self.enter(embedded, states), Context(self._ops, attention))[0]]

    def enter(self, embedded: Tensor, states: Tensor) -> Tensor:
        ops = self._ops
        return self._fc(ops.join([ops.norm(embedded, self._token_norm), ops.norm(states, self._state_norm)]))


def mtp_shapes(target: TargetSpec, stored_names: Container[str] = ()) -> Shapes:
    survey = Survey(stored_names)
    _Head(target.config, survey.under(MTP_PREFIX))
    return survey.outline.tensors


class MtpDrafter(NextTokenDrafter):
    """It was trained as a layer of its target, so it has the target's rotary positions and sees images as they do."""

    def __init__(self, target: Target, precision: str = "auto", weights: Weights | None = None) -> None:
        """`weights` are for a head that lies apart from its target."""
        super().__init__()
        ops = target.ops
        weights = target.weights if weights is None else weights
        shapes = mtp_shapes(target.spec, weights)
        try:
            weights.check(shapes, unchecked=lambda name: not name.startswith(MTP_PREFIX))
        except TensorError as error:
            raise TensorError(f"{error}, or do without the MTP head (--drafter none)") from error
        with loading(f"the MTP head of {target.spec.name}", ops, weights, shapes, precision) as load:
            self._head = _Head(target.spec.config, load.under(MTP_PREFIX))
        self.taps = (target.spec.num_layers,)
        self._target = target
        all_ids = np.arange(target.spec.vocab_size)
        smaller = shrinks_head(target, load.format)
        self._output_head = copy_of_head(target, all_ids, load.format) if smaller else target.head
        self.cache_shape = load.outline.cache_shape(load.format)
        (self._rotary,) = load.outline.rotaries

    def _store(self, pairs: Batch, states: Tensor, cache: ModelCache) -> None:
        ops = self._target.ops
        layer = self._head.attention
        qkv = layer.qkv(self._head.enter(self._target.embed(pairs, ahead=1), states))
        rotation = put(self._rotary.on_axes(pairs.positions), ops.device)
        cache.kv.layers[0].store(qkv, rotation, layer.attend.norms, ops.plan_slots(cache.kv.slots(pairs, None)))

    def _step(self, pairs: Batch, states: Tensor, cache: ModelCache) -> tuple[Tensor, Tensor]:
        rotations = {self._rotary: self._rotary.on_axes(pairs.positions)}
        attention = PagedAttention.plan(
            self._target.ops, pairs, cache.kv, rotations, [self._head.attention.attend.mask]
        )
        normed = cache.replay(self._head, self._target.embed(pairs, ahead=1), states, attention)[0][: len(states)]
        return normed, self._output_head(normed)


def separate_head(checkpoint: Checkpoint, target: TargetSpec) -> KeywordMethod | None:
    """For a GGUF that holds a head, and none of the layers of its model."""
    if not checkpoint.gguf:
        return None
    names = list(tensor_names(checkpoint))
    if not any(name.startswith(MTP_PREFIX) for name in names) or any(name.startswith(_LAYERS) for name in names):
        return None
    own_sizes = checkpoint.config["hidden_size"], checkpoint.config["num_hidden_layers"]
    if not target.architecture.has_mtp or own_sizes != (target.hidden_size, target.num_layers):
        raise misfit(target, "it is the MTP head of another model")
    return KeywordMethod(partial(MtpDrafter, weights=Weights(checkpoint)), has_weights=True)


def _misfit(checkpoint: Checkpoint, target: TargetSpec) -> str | None:
    return None if has_mtp_head(checkpoint, target) else "has no MTP head (mtp.* tensors of Qwen3.5)"


METHOD = KeywordMethod(MtpDrafter, has_weights=True, misfit=_misfit)
