"""What each key of a drafter's config may hold, wherever its format keeps it."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from foredraft.errors import CheckpointError

SPECULATORS_LAYERS = "transformer_layer_config"
NESTS = ("dflash_config", "eagle_config")


class _Kind(NamedTuple):
    description: str
    admits: Callable[[Any], bool]
    keys: Mapping[str, "_Kind"] = {}  # of an object


def _whole(least: int, most: int) -> _Kind:
    return _Kind(
        f"a whole number from {least} to {most:,}", lambda value: type(value) is int and least <= value <= most
    )


def _number(least: float, most: float) -> _Kind:
    return _Kind(
        f"a number from {least:g} to {most:g}", lambda value: type(value) in (int, float) and least <= value <= most
    )


def _object(keys: Mapping[str, _Kind]) -> _Kind:
    return _Kind("an object", lambda value: isinstance(value, Mapping), keys)


def _names(description: str) -> _Kind:
    return _Kind(description, lambda value: isinstance(value, list) and all(isinstance(name, str) for name in value))


# The limits lie far beyond any real drafter. They bound what is allocated before the tensors can contradict the config.
_SIZE, _POSITIONS, _SCALE = _whole(1, 2**20), _whole(1, 2**31 - 1), _number(1e-9, 1e9)
_SWITCH = _Kind("true or false", lambda value: isinstance(value, bool))
_NAME = _Kind("a string", lambda value: isinstance(value, str))

_SHARED_ROPE_KEYS = {
    "rope_theta": _number(1.001, 1e15),
    "partial_rotary_factor": _number(0, 1),
    "original_max_position_embeddings": _POSITIONS,
}
_ROPE = _object(
    _SHARED_ROPE_KEYS
    | dict.fromkeys(("rope_type", "type"), _NAME)
    | dict.fromkeys(("factor", "attention_factor", "low_freq_factor", "high_freq_factor"), _SCALE)
    | dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), _number(0, 1e9))
    | dict.fromkeys(
        ("full_attention", "sliding_attention"), _Kind("left out, as all layers share one RoPE", lambda _: False)
    )
)
_SCALING_KEYS = {  # those that cannot be null; YaRN works out its own factor
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("original_max_position_embeddings",),
}

LAYER_KEYS: dict[str, _Kind] = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"), _SIZE),
    "head_dim": _whole(0, 2**12),
    "num_hidden_layers": _whole(1, 2**10),
    "max_window_layers": _whole(0, 2**20),
    "vocab_size": _POSITIONS,
    "max_position_embeddings": _POSITIONS,
    "sliding_window": _whole(-1, 2**31 - 1),  # one that no layer uses may be a placeholder
    "layer_types": _names("a list of layer types"),
    "hidden_act": _NAME,
    "rms_norm_eps": _number(0, 1),
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window"), _SWITCH),
    **dict.fromkeys(("quantization_config", "quantization"), _object({})),
    **dict.fromkeys(("rope_parameters", "rope_scaling"), _ROPE),
    **_SHARED_ROPE_KEYS,
}
"""All that transformers is shown. It acts on many others: `num_labels` alone can fill the memory."""

_KEYS: dict[str, _Kind] = {
    **LAYER_KEYS,
    **dict.fromkeys(("is_neox_style", "rope_is_neox_style", "sample_from_anchor"), _SWITCH),
    **dict.fromkeys(("is_causal", "causal", "use_swa", "sliding_window_non_causal"), _SWITCH),
    **dict.fromkeys(("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"), _SWITCH),
    **dict.fromkeys(("input_embedding_scale", "output_multiplier"), _SCALE),
    "final_logit_softcapping": _number(0, 1e9),
    "block_size": _whole(1, 2**12),
    "swa_window_size": _whole(-1, 2**31 - 1),
    "markov_rank": _whole(0, 2**20),
}
_OUTLINE = {
    "architectures": _names("a list of class names"),
    **dict.fromkeys((SPECULATORS_LAYERS, *NESTS, "foredraft"), _object({})),
}
_FEATURE_DRAFTER = _KEYS | dict.fromkeys((SPECULATORS_LAYERS, *NESTS), _object(_KEYS))


def check_outline(fields: Mapping[str, Any]) -> None:
    """As much as it takes to recognise the method."""
    _check(fields, _OUTLINE, "")


def check_values(fields: Mapping[str, Any]) -> None:
    """Of a drafter that reads its target's features. Keys that must fit the target are checked against it later."""
    _check(fields, _FEATURE_DRAFTER, "")


def _check(fields: Mapping[str, Any], kinds: Mapping[str, _Kind], prefix: str) -> None:
    needed = _SCALING_KEYS.get(str(fields.get("rope_type", fields.get("type"))), ())
    for key, kind in kinds.items():
        if (value := fields.get(key)) is not None or (key in needed and key in fields):
            if value is None or not kind.admits(value):
                raise CheckpointError(
                    f"{prefix}{key} in config.json must be {kind.description}, not {reprlib.repr(value)}"
                )
            if kind.keys:
                _check(value, kind.keys, f"{prefix}{key}.")
