"""The configs that can do without transformers, whose config classes take longer to import than a small model to load.

They are those of a Llama, a SmolLM3 or a Qwen3 that states its sizes and scales no RoPE.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings")
_LAYERS = ("num_attention_heads", "num_key_value_heads", "attention_bias", "hidden_act", "rms_norm_eps")
_STATED = {
    "llama": (*_SIZES, *_LAYERS, "mlp_bias"),
    "smollm3": (*_SIZES, *_LAYERS, "mlp_bias", "layer_types", "no_rope_layers"),
    "qwen3": (*_SIZES, *_LAYERS, "head_dim", "layer_types"),
}


class PlainConfig(SimpleNamespace):
    def get_text_config(self) -> Self:
        return self


def plain_config(model_type: str, fields: Mapping[str, Any]) -> PlainConfig | None:
    """None if transformers would have anything to fill in, work out or refuse. The keys' types are checked already."""
    if model_type not in _STATED or any(fields.get(key) is None for key in _STATED[model_type]):
        return None
    rope = {"rope_type": "default", **(fields.get("rope_parameters") or {})}
    if rope.keys() != {"rope_type", "rope_theta"} or rope["rope_type"] != "default" or "text_config" in fields:
        return None
    config = PlainConfig(**{"tie_word_embeddings": model_type == "smollm3", **fields, "rope_parameters": rope})
    if model_type == "llama":
        return config if config.hidden_size % config.num_attention_heads == 0 else None
    if model_type == "smollm3":
        config.sliding_window = fields.get("sliding_window")
    elif not fields.get("use_sliding_window"):
        config.sliding_window = None
    return config if hasattr(config, "sliding_window") and len(config.layer_types) == config.num_hidden_layers else None
