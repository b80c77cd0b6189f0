"""What the drafters that read a target's features have in common, and how they must fit that target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.drafters.formats import DrafterConfig
from foredraft.errors import CheckpointError, DrafterMismatchError
from foredraft.layers.rotary import Rotary
from foredraft.layers.shapes import Shapes, StackShape
from foredraft.models import configs
from foredraft.models.config_keys import LAYER_KEYS
from foredraft.models.spec import TargetSpec

_UNSUPPORTED_KEYS = ("attention_sink_bias", "attention_value_scale", "backbone_rotary_base")
_SPECULATORS_VOCAB_SIZE = 32000


@dataclass(frozen=True, kw_only=True)
class FeatureSpec:
    stack: StackShape
    rotary: Rotary
    taps: tuple[int, ...]
    feature_size: int  # of all taps together
    vocab_size: int
    draft_vocab_size: int

    @property
    def trained_tokens(self) -> int | None:
        """The longest draft that training taught, if it has a limit."""
        return None

    def tensor_shapes(self) -> Shapes:
        """Without the optional embedding, head and vocabulary map."""
        return {"fc.weight": (self.stack.hidden_size, self.feature_size)}


def misfit(target: TargetSpec, reason: str) -> DrafterMismatchError:
    return DrafterMismatchError(
        f"this drafter does not fit {target.name}: {reason}; use one made for this target, or `foredraft train` one"
    )


def parse_layers(config: DrafterConfig, model_type: str) -> configs.Config:
    if unsupported := [key for key in _UNSUPPORTED_KEYS if config.keys.get(key)]:
        raise CheckpointError(f"this drafter needs {' and '.join(unsupported)}, which Foredraft does not implement")
    fields = {key: value for key, value in config.layers.items() if key in LAYER_KEYS}
    if fields.get("original_max_position_embeddings") is None:
        fields.pop("original_max_position_embeddings", None)  # or a null would replace the scaling's own value
    if "sliding_attention" in (fields.get("layer_types") or ()):
        fields["use_sliding_window"] = True  # without it, Qwen3's config drops the window
    if config.layers.get("model_type") == "llama" and not fields.get("head_dim"):
        width, heads = (configs.positive(key, fields.get(key)) for key in ("hidden_size", "num_attention_heads"))
        fields["head_dim"] = width // heads
    layers = configs.parse_config(model_type, fields)
    if layers.rope_parameters["rope_theta"] is None:  # null is sound at the top if the key also stands in the scaling
        raise CheckpointError("rope_theta in config.json is null; set it to the base that the drafter was trained with")
    return layers


def shared_fields(
    config: DrafterConfig, layers: configs.Config, stack: StackShape, target: TargetSpec, default_taps: Sequence[int]
) -> dict[str, Any]:
    """The fields of `FeatureSpec`, checked against the target."""
    keys = config.keys
    _check_sizes(keys, target)
    ids = keys.get(config.tap_ids.key, [tap - config.tap_ids.offset for tap in default_taps])
    if not isinstance(ids, list) or not ids or any(type(id) is not int for id in ids):
        raise CheckpointError(f"{config.tap_ids.key} must be a list of layer numbers, not {ids!r}")
    taps = tuple(id + config.tap_ids.offset for id in ids)
    if not all(0 <= tap <= target.stack.num_layers for tap in taps):
        raise misfit(target, f"its {config.tap_ids.key} are {ids}, and the target has {target.stack.num_layers} layers")
    default_size = _SPECULATORS_VOCAB_SIZE if config.speculators else target.vocab_size
    draft_vocab_size = configs.positive("draft_vocab_size", keys.get("draft_vocab_size", default_size))
    if draft_vocab_size > target.vocab_size:
        raise misfit(target, f"its draft_vocab_size is above the target's {target.vocab_size} tokens")
    return {
        "stack": stack,
        "rotary": configs.rotary(layers, stack.head_size),
        "taps": taps,
        "feature_size": len(taps) * target.stack.hidden_size,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocab_size,
    }


def _check_sizes(keys: Mapping[str, Any], target: TargetSpec) -> None:
    for key, actual in (
        ("target_hidden_size" if "target_hidden_size" in keys else "hidden_size", target.stack.hidden_size),
        ("num_target_layers", target.stack.num_layers),
        ("vocab_size", target.vocab_size),
    ):
        if keys.get(key, actual) != actual:
            raise misfit(target, f"its {key} is {keys[key]!r}, and the target's is {actual}")
