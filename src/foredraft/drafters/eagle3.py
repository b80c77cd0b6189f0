"""EAGLE-3: one layer that reads the target's features beside the next token, and then its own output."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from foredraft.cache.model import ModelCache
from foredraft.checkpoints import configs
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.core.batch import Batch
from foredraft.core.errors import CheckpointError
from foredraft.drafters.formats import Z_LAB_TAP_IDS, DrafterConfig, TapIds
from foredraft.drafters.method import FeatureMethod
from foredraft.drafters.next_token import NextTokenDrafter
from foredraft.drafters.spec import FeatureSpec, parse_layers, shared_fields
from foredraft.drafters.stack import StackShape
from foredraft.drafters.vocabulary import DraftVocabulary, loading, open_weights
from foredraft.layers.attention import PagedAttention
from foredraft.layers.loader import Loader, Survey
from foredraft.layers.outline import Mask, Shapes
from foredraft.ops.device import put
from foredraft.target.decoder import Target
from foredraft.target.spec import TargetSpec

_LAYER = "layers.0."
_LLAMA_ARCHITECTURE = "LlamaForCausalLMEagle3"
_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(FeatureSpec):
    norm_before_fc: bool
    fc_norm: bool
    norm_before_residual: bool
    norm_output: bool

    @classmethod
    def read(cls, config: DrafterConfig, target: TargetSpec) -> Self:
        with configs.reading_config(config.name):
            keys = config.keys
            model_type = _layer_type(config)
            depth = target.num_layers
            if model_type not in ("llama", "qwen3") or config.layers.get("num_hidden_layers") != 1:
                raise CheckpointError("EAGLE-3 needs a num_hidden_layers of 1, and a model_type of llama or qwen3")
            if not keys.get("use_aux_hidden_state", True):
                raise CheckpointError("this drafter needs use_aux_hidden_state off, which Foredraft does not implement")
            layers = parse_layers(config, is_llama=model_type == "llama")
            masks = [Mask(window=window) for window in configs.windows(layers)]
            stack = StackShape.read(
                layers, masks, head_norms=model_type == "qwen3", mlp_bias=bool(keys.get("mlp_bias"))
            )
            return cls(
                **shared_fields(config, layers, stack, target, [2, depth // 2, depth - 3]),
                norm_before_fc=bool(keys.get("norm_before_fc")),
                fc_norm=bool(keys.get("fc_norm")),
                norm_before_residual=bool(keys.get("norm_before_residual", config.speculators)),
                norm_output=bool(keys.get("norm_output")),
            )

    def tensor_shapes(self) -> Shapes:
        survey = Survey()
        _Network(self, survey)
        return survey.outline.tensors


class _Network:
    def __init__(self, spec: Eagle3Spec, load: Loader) -> None:
        shape = spec.stack
        self._spec = spec
        self._ops = load.ops
        self._feature_norm = load.norm("input_norm", spec.feature_size, shape.epsilon) if spec.norm_before_fc else None
        tap_size = spec.feature_size // len(spec.taps)
        normed_taps = range(len(spec.taps) * spec.fc_norm)
        self._tap_norms = [load.norm(f"fc_norm.{index}", tap_size, shape.epsilon) for index in normed_taps]
        self._fc = load.linear(load.matrix("fc", shape.hidden_size, spec.feature_size))

        layer = load.under(_LAYER)
        self._token_norm = shape.norm(layer, "input_layernorm")
        self._state_norm = shape.norm(layer, "hidden_norm")
        self._qkv = load.linear(*replace(shape, hidden_size=2 * shape.hidden_size).projections(layer))
        self.attend = shape.attend(layer, spec.rotary, shape.masks[0])
        self._output = shape.output(layer)
        self._mlp = shape.mlp(layer, shape.norm(layer, "post_attention_layernorm"))
        self._final_norm = shape.norm(load, "norm")

    def __call__(self, embedded: Tensor, states: Tensor, attention: PagedAttention) -> list[Tensor]:
        qkv, hidden = self.enter(embedded, states)
        hidden = self._output.add_to(hidden, attention(self.attend, qkv))
        hidden = self._mlp.add_to(hidden, hidden)
        return [hidden, self._ops.norm(hidden, self._final_norm)]

    def states(self, features: Tensor) -> Tensor:
        if self._feature_norm:
            features = self._ops.norm(features, self._feature_norm)
        if self._tap_norms:
            parts = zip(features.chunk(len(self._tap_norms), dim=1), self._tap_norms, strict=True)
            features = self._ops.join([self._ops.norm(part, norm) for part, norm in parts])
        return self._fc(features)

    def enter(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's [queries; keys; values], and its residual stream."""
        embedded = self._ops.norm(embedded, self._token_norm)
        normed = self._ops.norm(states, self._state_norm)
        return self._qkv(self._ops.join([embedded, normed])), normed if self._spec.norm_before_residual else states


class Eagle3Drafter(NextTokenDrafter):
    """Rotary positions are sequence indices, and an image's tokens keep their placeholder's embedding."""

    def __init__(self, checkpoint: Checkpoint, spec: Eagle3Spec, target: Target, precision: str = "auto") -> None:
        weights, shapes = open_weights(checkpoint, spec, {"midlayer.": _LAYER})
        self.spec = spec
        self.taps = spec.taps
        self._ops = target.ops
        with loading(checkpoint.name, target.ops, weights, shapes, precision) as load:
            self._vocabulary = DraftVocabulary(checkpoint.name, spec, weights, target, load)
            self._network = _Network(spec, load)
        self.cache_shape = spec.stack.cache_shape(load.format)
        super().__init__(self._vocabulary.token_ids)

    def _store(self, pairs: Batch, states: Tensor, cache: ModelCache) -> None:
        qkv, _ = self._network.enter(self._vocabulary.embedding.rows(pairs.tokens), states)
        rotation = put(self.spec.rotary(pairs.indices), self._ops.device)
        slots = self._ops.plan_slots(cache.kv.slots(pairs, self.cache_shape.window))
        cache.kv.layers[0].store(qkv, rotation, self._network.attend.norms, slots)

    def _step(self, pairs: Batch, states: Tensor, cache: ModelCache) -> tuple[Tensor, Tensor]:
        rotations = {self.spec.rotary: self.spec.rotary(pairs.indices)}
        attention = PagedAttention.plan(self._ops, pairs, cache.kv, rotations, self.spec.stack.masks)
        outputs = cache.replay(self._network, self._vocabulary.embedding.rows(pairs.tokens), states, attention)
        hidden, normed = (output[: len(states)] for output in outputs)
        return normed if self.spec.norm_output else hidden, self._vocabulary.head(normed)

    def _states(self, features: Tensor) -> Tensor:
        return self._network.states(features)


def _layer_type(config: DrafterConfig) -> Any:
    """SpecForge's layer is Llama's, also where its config keeps the model_type of the target."""
    declared = config.layers.get("model_type")
    return "llama" if config.architecture == _LLAMA_ARCHITECTURE and declared != "qwen3" else declared


def _recognise(config: DrafterConfig) -> TapIds | None:
    if config.architecture == "Qwen3Eagle3Model":
        return Z_LAB_TAP_IDS
    fields = config.fields
    one_layer = fields.get("model_type") == "llama" and fields.get("num_hidden_layers") == 1
    is_eagle3 = config.architecture == _LLAMA_ARCHITECTURE or (one_layer and "draft_vocab_size" in fields)
    return _tap_ids(config) if is_eagle3 else None


def _tap_ids(config: DrafterConfig) -> TapIds:
    """SpecForge lists the layers that the features leave, and others, under the same key, those that they enter.

    The first feature usually leaves layer 1 and enters layer 2, so SGLang tells the two apart by the first id.
    """
    if Z_LAB_TAP_IDS.key in config.keys:
        return Z_LAB_TAP_IDS
    ids = config.keys.get(_TAPS_KEY)
    lists_layers_left = isinstance(ids, list) and ids[:1] in ([0], [1])
    return TapIds(_TAPS_KEY, 1, 0) if lists_layers_left else TapIds(_TAPS_KEY, 0, 1)


METHOD = FeatureMethod("eagle3", _recognise, Eagle3Spec.read, Eagle3Drafter, _TAPS_KEY)
