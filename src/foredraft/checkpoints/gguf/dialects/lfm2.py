"""LFM2, dense and MoE."""

from collections.abc import Mapping
from typing import ClassVar

from foredraft.checkpoints.gguf.dialect import LONGEST_KERNEL, Dialect, Fields, Named, Place
from foredraft.checkpoints.gguf.experts import WithExperts
from foredraft.checkpoints.gguf.tensors import GgufEntry

_SIGMOID = 2


class Lfm2(Dialect):
    model_type = "lfm2"
    modules: ClassVar[Mapping[str, str]] = {
        **Dialect.modules,
        "token_embd_norm": "model.embedding_norm",
        "output_norm": "model.embedding_norm",  # Ollama's name
    }
    layer_modules: ClassVar[Mapping[str, str]] = {
        **Dialect.layer_modules,
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "shortconv.conv": "conv.conv",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.out_proj": "conv.out_proj",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
    }

    def read_config(self) -> Fields:
        kv_heads = self.keys.by_layer("attention.head_count_kv", int)
        return super().read_config() | {
            "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
            "norm_eps": self.epsilon,
            "conv_L_cache": self.keys.size("shortconv.l_cache", most=LONGEST_KERNEL),
            "conv_bias": self.has_in_a_layer("shortconv.in_proj.bias"),
            "block_auto_adjust_ff_dim": False,
        }

    def restored(self, entry: GgufEntry, place: Place) -> Named:
        is_kernel = (place.module, place.suffix) == ("shortconv.conv", ".weight")
        return super().restored(entry.with_one_input_channel() if is_kernel else entry, place)


class Lfm2Moe(Lfm2, WithExperts):
    model_type = "lfm2_moe"
    experts_module = "feed_forward.experts"
    expert_modules: ClassVar[Mapping[str, str]] = {"ffn_gate_exps": "w1", "ffn_up_exps": "w3", "ffn_down_exps": "w2"}
    layer_modules: ClassVar[Mapping[str, str]] = {
        **Lfm2.layer_modules,
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    }

    def mlp_fields(self) -> Fields:
        keys = self.keys
        keys.expect("expert_gating_func", _SIGMOID)
        return {
            **super().mlp_fields(),
            **self.expert_fields(),
            "num_dense_layers": keys.optional("leading_dense_block_count", int) or 0,
            "use_expert_bias": self.has_in_a_layer("exp_probs_b.bias"),
            "routed_scaling_factor": keys.optional("expert_weights_scale", float) or 1.0,
            "norm_topk_prob": keys.optional("expert_weights_norm", bool) is not False,
        }


DIALECTS = {"lfm2": Lfm2, "lfm2moe": Lfm2Moe}
