"""Gemma 3 and Gemma 4."""

from collections.abc import Mapping
from typing import ClassVar

from foredraft.checkpoints.gguf import rope
from foredraft.checkpoints.gguf.dialect import LARGEST_HEAD, Dialect, Fields
from foredraft.checkpoints.gguf.experts import WithExperts
from foredraft.checkpoints.gguf.tensors import GgufEntry
from foredraft.core.errors import CheckpointError

_PERIOD = 6
_FULL_BASE = 1_000_000.0
_EPSILON = 1e-6
# What a Gemma 3's file does not say follows from the size of the model, which its number of layers tells.
_LAYERS_OF_27B = 62
_LAYERS_OF_STRETCHED = (34, 48, _LAYERS_OF_27B)
_STRETCH = {"rope_type": "linear", "factor": 8.0}
_UNTURNED = 1e20  # at least this divides the frequency of a pair that Gemma 4 does not rotate


class _Gemma(Dialect):
    layer_modules: ClassVar[Mapping[str, str]] = {**Dialect.layer_modules, "ffn_norm": "pre_feedforward_layernorm"}

    def read_config(self) -> Fields:
        config = super().read_config() | self.window_fields(_PERIOD)
        del config["hidden_act"]
        return config | {
            "hidden_activation": "gelu_pytorch_tanh",
            "final_logit_softcapping": self.keys.optional("final_logit_softcapping", float) or None,
        }

    def rope_fields(self) -> Fields:
        self.keys.expect("rope.dimension_count", self.head_size)
        sliding = rope.unscaled(
            self.keys.first(float, "rope.freq_base_swa", "rope.local.freq_base") or rope.DEFAULT_BASE
        )
        full = self.in_full_layers(rope.parameters(self.keys, base=_FULL_BASE))
        return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}

    def in_full_layers(self, stated: Fields) -> Fields:
        return stated


class Gemma3(_Gemma):
    """Ollama's first files lack the norms' epsilon and the RoPE's scaling."""

    model_type = "gemma3_text"
    adds_one = True

    @property
    def epsilon(self) -> float:
        return self.keys.optional("attention.layer_norm_rms_epsilon", float) or _EPSILON

    def attention_fields(self) -> Fields:
        fields = super().attention_fields()
        by_width = self.keys.size("embedding_length") // fields["num_attention_heads"]
        return fields | {"query_pre_attn_scalar": by_width if self.num_layers == _LAYERS_OF_27B else self.head_size}

    def in_full_layers(self, stated: Fields) -> Fields:
        is_silent = "rope.scaling.type" not in self.keys and "rope.scaling.factor" not in self.keys
        return stated | _STRETCH if is_silent and self.num_layers in _LAYERS_OF_STRETCHED else stated


class Gemma4(_Gemma, WithExperts):
    """`head_size` is that of the full layers."""

    model_type = "gemma4_text"
    experts_module = "experts"
    modules: ClassVar[Mapping[str, str]] = {
        **Dialect.modules,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_modules: ClassVar[Mapping[str, str]] = {
        **_Gemma.layer_modules,
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }

    def read_config(self) -> Fields:
        config = super().read_config()
        table = "per_layer_token_embd.weight"
        key = "embedding_length_per_layer_input"
        size = self.keys.size(key, most=LARGEST_HEAD) if self.keys.optional(key, int) else 0
        return config | {
            "hidden_size_per_layer_input": size,
            "vocab_size_per_layer_input": self.container.header(table).shape[0] if size else config["vocab_size"],
            "use_bidirectional_attention": None if size else "vision",  # only the small models read images causally
        }

    def attention_fields(self) -> Fields:
        keys = self.keys
        self._slides = [kind == "sliding_attention" for kind in self.window_fields(_PERIOD)["layer_types"]]
        if self._slides[-1]:  # transformers would take it away
            raise CheckpointError(f"the last layer of {self.container.path} has a window, unlike any Gemma 4's")
        self._sliding_size = keys.size("attention.key_length_swa", most=LARGEST_HEAD)
        for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
            keys.expect(key, self._sliding_size)
        self._kv_heads = keys.by_layer("attention.head_count_kv", int)
        full = f"blk.{self._slides.index(False)}"
        return super().attention_fields() | {
            "head_dim": self._sliding_size,
            "global_head_dim": self.head_size,
            "num_global_key_value_heads": self._kv_heads[-1],
            "attention_k_eq_v": not (self.has(f"{full}.attn_v.weight") or self.has(f"{full}.attn_qkv.weight")),
            "num_kv_shared_layers": keys.optional("attention.shared_kv_layers", int) or 0,
        }

    @property
    def num_kv_heads(self) -> int:
        return self._kv_heads[0]

    def kv_width(self, layer: int) -> int:
        layer = min(layer, self.num_layers - 1)
        return self._kv_heads[layer] * (self._sliding_size if self._slides[layer] else self.head_size)

    def in_full_layers(self, stated: Fields) -> Fields:
        """The file spells a proportional RoPE as a divisor for each frequency."""
        name = "rope_freqs.weight"
        entry, divisors = GgufEntry.of(self.container, name), self.take_numbers(name) or []
        turned = divisors.count(1.0)
        if 2 * len(divisors) != self.head_size or not all(divisor >= _UNTURNED for divisor in divisors[turned:]):
            raise entry.misshapen("a 1 for each rotated pair, and then 1e30 for the others")
        if stated["rope_type"] == "yarn":
            raise self.keys.wrong("rope.scaling.type", "none or linear")
        share = rope.rotated_share(2 * turned, self.head_size)
        return stated | {"rope_type": "proportional", "partial_rotary_factor": share}

    def mlp_fields(self) -> Fields:
        fields = super().mlp_fields()
        last = self.container.header(f"blk.{self.num_layers - 1}.ffn_down.weight")
        fields["use_double_wide_mlp"] = last.shape[-1] == 2 * fields["intermediate_size"]
        if not self.keys.optional("expert_count", int):
            return fields
        return fields | self.expert_fields(chosen_key="top_k_experts") | {"enable_moe_block": True}


DIALECTS = {"gemma3": Gemma3, "gemma4": Gemma4}
