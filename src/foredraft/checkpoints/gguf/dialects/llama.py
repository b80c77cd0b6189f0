"""Llama, and the dense models that differ from it in a few keys."""

from collections.abc import Mapping
from typing import ClassVar

from foredraft.checkpoints.gguf import rope
from foredraft.checkpoints.gguf.dialect import Dialect, Fields

_SMOLLM3_PERIOD = 4
_OLMO3_PERIOD = 4


class Llama(Dialect):
    """Mistral's and SmolVLM's text models have this name too."""

    model_type = "llama"
    pairs_rows = True

    def mlp_fields(self) -> Fields:
        if self.keys.optional("expert_count", int):
            raise self.keys.wrong("expert_count", "0, as this architecture is supported only without experts")
        return super().mlp_fields()


class SmolLM3(Llama):
    model_type = "smollm3"

    def attention_fields(self) -> Fields:
        return super().attention_fields() | {"layer_types": ["full_attention"] * self.num_layers}

    def rope_fields(self) -> Fields:
        has_rope = [(layer + 1) % _SMOLLM3_PERIOD != 0 for layer in range(self.num_layers)]
        if "attention.rope_pattern" in self.keys:
            has_rope = self.keys.by_layer("attention.rope_pattern", bool)
        return super().rope_fields() | {"no_rope_layers": list(map(int, has_rope))}


class Mistral3(Llama):
    model_type = "mistral"

    def read_config(self) -> Fields:
        config: Fields = super().read_config() | {"sliding_window": None}
        if growth := self.keys.first(float, "attention.temperature_scale", "rope.scaling_beta"):
            config["model_type"] = "ministral3"
            config["rope_parameters"] |= {
                "llama_4_scaling_beta": growth,
                "original_max_position_embeddings": rope.original_length(self.keys),
            }
        return config


class Granite(Llama):
    model_type = "granite"

    def read_config(self) -> Fields:
        keys = self.keys
        keys.expect("rope.scaling.finetuned", True)  # here it says whether there is a RoPE at all
        keys.ignore("ssm.", "expert_shared_feed_forward_length")  # a dense Granite 4 has the keys of its hybrid kin
        return super().read_config() | {
            "attention_multiplier": keys.optional("attention.scale", float) or self.head_size**-0.5,
            "embedding_multiplier": keys.optional("embedding_scale", float) or 1.0,
            "residual_multiplier": keys.optional("residual_scale", float) or 1.0,
            "logits_scaling": keys.optional("logit_scale", float) or 1.0,
        }


class Ernie(Dialect):
    """Its queries and keys lie in pairs as published, so the converter leaves them."""

    model_type = "ernie4_5"

    def read_config(self) -> Fields:
        config = super().read_config()
        return config | {"use_bias": config["attention_bias"]}


class Olmo(Dialect):
    """OLMo 3 is the one with a window."""

    model_type = "olmo2"

    def read_config(self) -> Fields:
        config, windows = super().read_config(), self.window_fields(_OLMO3_PERIOD)
        if "sliding_window" not in windows:
            return config
        full = config["rope_parameters"]
        sliding = rope.unscaled(self.keys.optional("rope.freq_base_swa", float) or full["rope_theta"])
        ropes = {"full_attention": full, "sliding_attention": sliding}
        return config | windows | {"model_type": "olmo3", "rope_parameters": ropes}


class Phi3(Dialect):
    model_type = "phi3"
    layer_modules: ClassVar[Mapping[str, str]] = {
        **Dialect.layer_modules,
        "attn_qkv": "self_attn.qkv_proj",
        "ffn_up": "mlp.gate_up_proj",
    }

    def attention_fields(self) -> Fields:
        window = self.keys.optional("attention.sliding_window", int)
        return super().attention_fields() | {"sliding_window": window or None}

    def rope_fields(self) -> Fields:
        keys, size = self.keys, self.head_size
        share = rope.rotated_share(keys.size("rope.dimension_count", size, most=size), size)
        original = {"original_max_position_embeddings": rope.original_length(keys)}
        factors = {f"{kind}_factor": self.take_numbers(f"rope_factors_{kind}.weight") for kind in ("short", "long")}
        if any(factors.values()):
            keys.expect("rope.scaling.type", "longrope")
            parameters = {
                "rope_type": "longrope",
                "rope_theta": keys.optional("rope.freq_base", float) or rope.DEFAULT_BASE,
                "attention_factor": keys.optional("rope.scaling.attn_factor", float) or 1.0,
                **factors,
                **original,
            }
        else:
            parameters = rope.parameters(keys)
        return original | {"rope_parameters": parameters | {"partial_rotary_factor": share}}


DIALECTS = {
    "llama": Llama,
    "smollm3": SmolLM3,
    "mistral3": Mistral3,
    "granite": Granite,
    "ernie4_5": Ernie,
    "olmo2": Olmo,
    "olmo3": Olmo,  # Ollama's name
    "phi3": Phi3,
}
