"""From a config.json to layer shapes and rotary frequencies, for targets and drafters alike."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foredraft.errors import CheckpointError, ForedraftError
from foredraft.layers.attention import Mask
from foredraft.layers.rotary import Rotary
from foredraft.layers.stack import StackShape

Config = Any
"""A transformers config, whose attributes differ by architecture."""

# "dynamic" and "longrope" are missing: they change the frequencies of cached keys as a sequence grows.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


@contextmanager
def reading_config(name: str) -> Iterator[None]:
    """Blames the checkpoint for whatever goes wrong while its config is interpreted."""
    try:
        yield
    except ForedraftError as error:
        raise type(error)(f"{name}: {error}") from error
    except Exception as error:  # transformers reports a bad field with many kinds of exception
        raise CheckpointError(f"{name}: config.json is not valid ({type(error).__name__}: {error})") from error


def parse_config(model_type: str, fields: Mapping[str, Any]) -> Config:
    """Fill in the architecture's defaults, and refuse what would change the mathematics."""
    if quantisation := fields.get("quantization_config") or fields.get("quantization"):
        method = quantisation.get("quant_method", "unnamed")
        raise CheckpointError(f"the quantisation {method!r} is not supported; use bf16, fp16 or fp32 weights")
    for key in _SIZES:
        positive(key, fields.get(key))
    own_fields = {key: value for key, value in fields.items() if key not in ("model_type", "auto_map")}
    config: Config = AutoConfig.for_model(model_type, **copy.deepcopy(own_fields))
    if config.hidden_act not in ("silu", "swish"):
        raise CheckpointError(f"hidden_act {config.hidden_act!r} is not supported, only silu")
    positive("max_position_embeddings", config.max_position_embeddings)
    return config


def positive(key: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise CheckpointError(f"{key} in config.json must be a whole number of at least 1, not {value!r}")
    return value


def windows(config: Config) -> list[int | None]:
    """Each layer's sliding window, if it has one."""
    found = []
    for kind in getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers:
        if kind not in ("full_attention", "sliding_attention"):
            raise CheckpointError(f"the layer type {kind!r} is not supported")
        found.append(positive("sliding_window", config.sliding_window) if kind == "sliding_attention" else None)
    return found


def stack_shape(
    config: Config, masks: Collection[Mask], *, biased: Collection[str] = (), head_norms: bool = False
) -> StackShape:
    heads, kv_heads = config.num_attention_heads, positive("num_key_value_heads", config.num_key_value_heads)
    head_size = positive("head_dim", getattr(config, "head_dim", None) or config.hidden_size // heads)
    if heads % kv_heads or head_size % 2:
        raise CheckpointError(f"{heads} heads of size {head_size} cannot share {kv_heads} rotated key heads")
    return StackShape(
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        epsilon=float(config.rms_norm_eps),
        masks=tuple(masks),
        head_norms=head_norms,
        biased=biased,
    )


def rotary(config: Config, head_size: int) -> Rotary:
    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES:
        raise CheckpointError(f"the RoPE scaling {rope['rope_type']!r} is not supported, only {', '.join(_ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", 1) != 1 or "mrope_section" in rope:
        raise CheckpointError("RoPE with a partial_rotary_factor or an mrope_section is not supported")
    if not rope["rope_theta"] > 0:
        raise CheckpointError(f"rope_theta in config.json must be above 0, not {rope['rope_theta']!r}")
    if rope["rope_type"] == "default":
        return Rotary(
            rope["rope_theta"], 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
        )
    return Rotary(rope["rope_theta"], *ROPE_INIT_FUNCTIONS[rope["rope_type"]](config))


def context_length(config: Config) -> int:
    """YaRN stretches the original context by its factor, whether or not max_position_embeddings says so."""
    rope, length = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        return max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return length
