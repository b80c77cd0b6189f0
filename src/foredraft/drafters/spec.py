"""What the drafters that read a target's features have in common, and how they must fit that target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.checkpoints import configs
from foredraft.checkpoints.config_keys import LayerKeys
from foredraft.core.errors import CheckpointError, DrafterMismatchError
from foredraft.drafters.config_keys import ROPE_OBJECTS
from foredraft.drafters.formats import DrafterConfig
from foredraft.drafters.record import TrainingRecord
from foredraft.drafters.stack import StackShape
from foredraft.layers.outline import Shapes
from foredraft.layers.rotary import Rotary
from foredraft.target.spec import TargetSpec

_UNSUPPORTED_KEYS = ("attention_sink_bias", "attention_value_scale", "backbone_rotary_base")
_MULTI_AXIS_KEYS = ("mrope_section", "mrope_interleaved")
_SPECULATORS_VOCAB_SIZE = 32000
_MOST_OTHER_TOKENS = 0.01  # of a vocabulary: an adapter adds a few at its end, and a converter drops the padding there


@dataclass(frozen=True, kw_only=True)
class FeatureSpec:
    stack: StackShape
    rotary: Rotary
    taps: tuple[int, ...]
    other_taps: tuple[int, ...] | None  # what its config may mean instead, which only a measurement can tell
    feature_size: int  # of all taps together
    vocab_size: int  # the target's
    stored_vocab_size: int  # of its own tables
    draft_vocab_size: int

    @property
    def trained_tokens(self) -> int | None:
        """The longest draft that training taught, if it has a limit."""
        return None

    def tensor_shapes(self) -> Shapes:
        """Without the optional embedding, head and vocabulary map."""
        return {"fc.weight": (self.stack.hidden_size, self.feature_size)}


def misfit(target: TargetSpec, reason: str, record: TrainingRecord | None = None) -> DrafterMismatchError:
    advice = "use one made for this target, or `foredraft train` one"
    if record and record.names_another(target.name):
        advice = f"{record.advice}; or {advice}"
    return DrafterMismatchError(f"this drafter does not fit {target.name}: {reason}; {advice}")


def parse_layers(config: DrafterConfig, *, is_llama: bool = False) -> configs.Config:
    """As Qwen3's config. Llama's has the same keys, but refuses heads whose number does not divide the width."""
    if unsupported := [key for key in _UNSUPPORTED_KEYS if config.keys.get(key)]:
        raise CheckpointError(f"this drafter needs {' and '.join(unsupported)}, which Foredraft does not implement")
    fields = {key: value for key, value in config.layers.items() if key in (*LayerKeys.model_fields, "rope_divisors")}
    if fields.get("original_max_position_embeddings") is None:
        fields.pop("original_max_position_embeddings", None)  # or a null would replace the scaling's own value
    for key in ROPE_OBJECTS:  # trainers copy a target's M-RoPE, whose axes all hold the token's index in a drafter
        if fields.get(key):
            fields[key] = {name: value for name, value in fields[key].items() if name not in _MULTI_AXIS_KEYS}
    if is_llama or config.layers.get("model_type") == "llama":
        width, heads = (configs.positive(key, fields.get(key)) for key in ("hidden_size", "num_attention_heads"))
        fields["head_dim"] = fields.get("head_dim") or width // heads
        fields.setdefault("num_key_value_heads", heads)
    if is_llama:
        fields["use_sliding_window"] = False
    if "sliding_attention" in (fields.get("layer_types") or ()):
        fields["use_sliding_window"] = True  # without it, Qwen3's config drops the window
    return configs.parse_config("qwen3", fields)


def shared_fields(
    config: DrafterConfig, layers: configs.Config, stack: StackShape, target: TargetSpec, default_taps: Sequence[int]
) -> dict[str, Any]:
    """The fields of `FeatureSpec`, checked against the target."""
    keys = config.keys
    _check_sizes(config, target)
    taps, *other_readings = _readings_of_taps(config, target, tuple(default_taps))
    default_size = _SPECULATORS_VOCAB_SIZE if config.speculators else target.vocab_size
    draft_vocab_size = configs.positive("draft_vocab_size", keys.get("draft_vocab_size", default_size))
    stored_vocab_size = _stored_vocab_size(config, target)
    if draft_vocab_size == stored_vocab_size:
        draft_vocab_size = target.vocab_size
    if draft_vocab_size > target.vocab_size:
        raise misfit(target, f"its draft_vocab_size is above the target's {target.vocab_size} tokens", config.record)
    return {
        "stack": stack,
        "rotary": configs.rotary(layers, stack.head_size),
        "taps": taps,
        "other_taps": next(iter(other_readings), None),
        "feature_size": len(taps) * target.hidden_size,
        "vocab_size": target.vocab_size,
        "stored_vocab_size": stored_vocab_size,
        "draft_vocab_size": draft_vocab_size,
    }


def _readings_of_taps(config: DrafterConfig, target: TargetSpec, usual: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The likeliest first. Ids that name the method's usual taps under one way of counting mean those."""
    key = config.tap_ids.key
    depth = target.num_layers
    ids = config.keys.get(key, [tap - config.tap_ids.offset for tap in usual])
    if not isinstance(ids, list) or not ids or any(type(id) is not int for id in ids):
        raise CheckpointError(f"{key} must be a list of layer numbers, not {ids!r}")
    readings = [tuple(id + offset for id in ids) for offset in config.tap_ids.offsets]
    if not (possible := [taps for taps in readings if all(0 <= tap <= depth for tap in taps)]):
        raise misfit(target, f"its {key} are {ids}, and the target has {depth} layers", config.record)
    return [usual] if usual in possible else possible


def _stored_vocab_size(config: DrafterConfig, target: TargetSpec) -> int:
    size = config.keys.get("vocab_size", target.vocab_size)
    if type(size) is not int or abs(size - target.vocab_size) > _MOST_OTHER_TOKENS * target.vocab_size:
        raise misfit(target, f"its vocab_size is {size!r}, and the target's is {target.vocab_size}", config.record)
    return size


def _check_sizes(config: DrafterConfig, target: TargetSpec) -> None:
    keys = config.keys
    for key, actual in (
        ("target_hidden_size" if "target_hidden_size" in keys else "hidden_size", target.hidden_size),
        ("num_target_layers", target.num_layers),
    ):
        if keys.get(key, actual) != actual:
            raise misfit(target, f"its {key} is {keys[key]!r}, and the target's is {actual}", config.record)
