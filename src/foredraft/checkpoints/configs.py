"""From a config.json to heads, windows and rotary frequencies, for targets and drafters alike."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from foredraft.checkpoints.plain_config import plain_config
from foredraft.checkpoints.quantisation import quantisation
from foredraft.checkpoints.rope_keys import with_modern_type_key, with_one_rope
from foredraft.core.errors import CheckpointError, ForedraftError
from foredraft.layers.attention import Heads
from foredraft.layers.rotary import Rotary
from foredraft.ops.protocol import GELU, SILU, Gate, Routing

Config = Any
"""A transformers config, or a `PlainConfig` in its place. Its attributes differ by architecture."""

# "dynamic" and "longrope" change the frequencies of cached keys as a sequence grows. Phi has its own way round that.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
_GATES = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU}
_MOST_EXPERTS = 1 << 12
_LARGEST_FACTOR = 1e9
# From transformers, which would act on them: `num_labels` alone can fill the memory.
_WITHHELD = ("model_type", "auto_map", "num_labels", "dtype", "torch_dtype")
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


@dataclass(frozen=True)
class MultiAxis:
    """An architecture's M-RoPE."""

    axes: Callable[[Sequence[int], int], list[int]]  # each frequency's axis, from the sections and their count
    default_sections: Sequence[int]


@contextmanager
def reading_config(name: str) -> Iterator[None]:
    """Blames the checkpoint for whatever goes wrong while its config is interpreted."""
    try:
        yield
    except ForedraftError as error:
        raise type(error)(f"{name}: {error}") from error
    except Exception as error:  # transformers reports a bad field with many kinds of exception
        raise CheckpointError(f"{name}: config.json is not valid ({type(error).__name__}: {error})") from error


def parse_config(model_type: str, fields: Mapping[str, Any], *, rope_by_layer_type: bool = False) -> Config:
    """Fill in the architecture's defaults, and refuse what would change the mathematics."""
    quantisation(fields)
    # A nested config may leave out what equals its defaults, and the tensors' shapes will tell if that was wrong.
    nested = fields.get("text_config")
    for key in _SIZES:
        if key in (nested or fields) or not (nested or (key == "intermediate_size" and "moe" in model_type)):
            positive(key, (nested or fields).get(key))
    if rope_by_layer_type and nested:
        for key in ("rope_scaling", "rope_parameters", "rope_theta"):
            if fields.get(key):
                raise CheckpointError(f"this architecture has a RoPE for each layer type; move {key} into text_config")
    fields = with_modern_type_key(fields) if rope_by_layer_type else with_one_rope(fields)
    passed = {key: value for key, value in fields.items() if key not in _WITHHELD}
    config = plain_config(model_type, passed) or transformers.AutoConfig.for_model(model_type, **copy.deepcopy(passed))
    text = config.get_text_config()
    positive("max_position_embeddings", text.max_position_embeddings)
    return config


def positive(key: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise CheckpointError(f"{key} in config.json must be a whole number of at least 1, not {value!r}")
    return value


def factor(key: str, value: Any, least: float = 1e-9) -> float:
    if type(value) not in (int, float) or not least <= value <= _LARGEST_FACTOR:
        raise CheckpointError(
            f"{key} in config.json must be a number from {least:g} to {_LARGEST_FACTOR:g}, not {value!r}"
        )
    return float(value)


def layer_types(config: Config, supported: Collection[str]) -> list[str]:
    kinds = list(getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers)
    if unknown := [kind for kind in kinds if kind not in supported]:
        raise CheckpointError(f"the layer type {unknown[0]!r} is not supported")
    return kinds


def windows(config: Config) -> list[int | None]:
    """Each layer's sliding window, if it has one."""
    return [
        positive("sliding_window", config.sliding_window) if kind == "sliding_attention" else None
        for kind in layer_types(config, ("full_attention", "sliding_attention"))
    ]


def common_window(config: Config) -> int | None:
    """Where all layers slide if `sliding_window` is set. One that spans the context hides nothing."""
    if config.sliding_window is None:
        return None
    window = positive("sliding_window", config.sliding_window)
    return window if window < context_length(config) else None


def activation(config: Config, key: str = "hidden_act", supported: Collection[str] = tuple(_GATES)) -> Gate:
    name = getattr(config, key)
    if name not in supported:
        raise CheckpointError(f"{key} {name!r} is not supported, only {', '.join(supported)}")
    return _GATES[name]


def routing(
    config: Config, *, renormalised: bool, keys: tuple[str, str] = ("num_experts", "num_experts_per_tok")
) -> Routing:
    count, chosen = (positive(key, getattr(config, key)) for key in keys)
    if count > _MOST_EXPERTS:
        raise CheckpointError(f"{keys[0]} in config.json must be at most {_MOST_EXPERTS:,}, not {count}")
    if chosen > count:
        raise CheckpointError(f"{keys[1]} is {chosen}, but there are only {count} experts")
    return Routing(count, chosen, renormalised)


def heads(config: Config, *, interleaved: bool = False) -> Heads:
    count = config.num_attention_heads
    kv_count = positive("num_key_value_heads", config.num_key_value_heads)
    size = positive("head_dim", getattr(config, "head_dim", None) or config.hidden_size // count)
    if count % kv_count or size % 2:
        raise CheckpointError(
            f"{count} heads of size {size} cannot share {kv_count} rotated key heads; "
            "check num_attention_heads, num_key_value_heads and head_dim"
        )
    return Heads(hidden_size=config.hidden_size, count=count, kv_count=kv_count, size=size, interleaved=interleaved)


def rotary(
    config: Config,
    head_size: int,
    multi_axis: MultiAxis | None = None,
    *,
    partial: bool = False,
    layer_type: str | None = None,
) -> Rotary:
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    base = rope["rope_theta"]
    # A proportional RoPE spans the whole head, and leaves its slowest pairs unturned.
    share = 1 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor", 1)
    if rope["rope_type"] not in _ROPE_TYPES:
        raise CheckpointError(f"the rope_type {rope['rope_type']!r} is not supported, only {', '.join(_ROPE_TYPES)}")
    if (share != 1 and not partial) or ("mrope_section" in rope and not multi_axis):
        raise CheckpointError("in this architecture, a partial_rotary_factor or an mrope_section is not supported")
    size = int(head_size * share)
    if size % 2 or not 0 < size <= head_size:
        raise CheckpointError(
            f"partial_rotary_factor {share} must leave an even number of a head's {head_size} channels"
        )
    axes = _axes(rope, multi_axis, size // 2) if multi_axis else []
    if rope["rope_type"] == "default":
        frequencies, magnitude = 1.0 / base ** (torch.arange(0, size, 2).float() / size), 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, magnitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    return Rotary(base, _divided(config, frequencies), magnitude, axes)


def _divided(config: Config, frequencies: torch.Tensor) -> torch.Tensor:
    """A GGUF keeps what Llama 3's scaling does to each frequency, and not the keys that it came from."""
    if (divisors := getattr(config, "rope_divisors", None)) is None:
        return frequencies
    if len(divisors) != len(frequencies) or not all(divisor > 0 for divisor in divisors):
        raise CheckpointError(f"rope_freqs must have a number above 0 for each of {len(frequencies)} frequencies")
    return frequencies / torch.tensor(divisors)


def _axes(rope: Mapping[str, Any], multi_axis: MultiAxis, count: int) -> list[int]:
    sections = rope.get("mrope_section", multi_axis.default_sections)
    if len(sections) != 3 or len(axes := multi_axis.axes(sections, count)) != count:
        raise CheckpointError(f"mrope_section must share {count} frequencies among three axes, and is {sections}")
    return axes


def context_length(config: Config) -> int:
    """YaRN stretches the original context by its factor, whether or not max_position_embeddings says so."""
    rope = config.rope_parameters.get("full_attention") or config.rope_parameters
    length = int(config.max_position_embeddings)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return length
