"""Qwen2 and Qwen3, with their mixture of experts and the text models of their vision families."""

from collections.abc import Mapping
from typing import ClassVar

from foredraft.checkpoints.gguf import rope
from foredraft.checkpoints.gguf.dialect import Dialect, Fields
from foredraft.checkpoints.gguf.experts import WithExperts


class Qwen2(Dialect):
    model_type = "qwen2"

    def attention_fields(self) -> Fields:
        return super().attention_fields() | {"layer_types": ["full_attention"] * self.num_layers}


class Qwen3(Qwen2):
    model_type = "qwen3"


class Qwen3Moe(WithExperts):
    model_type = "qwen3_moe"
    layer_modules: ClassVar[Mapping[str, str]] = {**Dialect.layer_modules, "ffn_gate_inp": "mlp.gate"}

    def mlp_fields(self) -> Fields:
        self.keys.ignore("expert_shared_feed_forward_length")
        return {
            **super().mlp_fields(),
            **self.expert_fields(),
            "norm_topk_prob": self.keys.first(bool, "expert_weights_norm", "norm_top_k_prob") is not False,
        }


class Qwen2Vl(Dialect):
    model_type = "qwen2_5_vl_text"

    def rope_fields(self) -> Fields:
        fields = super().rope_fields()
        fields["rope_parameters"] |= rope.sections(self.keys)
        return fields


class Qwen3Vl(Qwen2Vl):
    model_type = "qwen3_vl_text"

    def read_config(self) -> Fields:
        self.keys.ignore("n_deepstack_layers")  # the vision tower has one output for each
        return super().read_config()


DIALECTS = {
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
    "qwen2vl": Qwen2Vl,
    "qwen25vl": Qwen2Vl,  # Ollama's name
    "qwen3vl": Qwen3Vl,
}
