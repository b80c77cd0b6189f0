"""Qwen3.5, dense and MoE, with its MTP head, which a file counts as one more layer."""

import re
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from foredraft.checkpoints.gguf import rope
from foredraft.checkpoints.gguf.dialect import LARGEST_HEAD, LONGEST_KERNEL, Dialect, Fields, Named, Place
from foredraft.checkpoints.gguf.experts import WithExperts
from foredraft.checkpoints.gguf.tensors import GgufEntry

_MTP_MODULES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_OLLAMAS_MTP_LAYER = re.compile(r"mtp\.layers\.(\d{1,3})\.(.*)", re.DOTALL)
_WIDEST_VALUES = 1 << 18
_BY_VALUE_HEAD = ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")
_AFTER_KEYS = ("attn_qkv", "ssm_conv1d")  # their rows are the queries', the keys' and then the values'


class Qwen35(Dialect):
    model_type = "qwen3_5_text"
    adds_one = True
    layer_modules: ClassVar[Mapping[str, str]] = {
        **Dialect.layer_modules,
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_dt": "linear_attn.dt_bias",  # Ollama's name
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }

    @property
    def num_layers(self) -> int:
        heads = self.keys.optional("nextn_predict_layers", int) or 0
        if not 0 <= heads < self.keys.num_blocks:
            raise self.keys.wrong("nextn_predict_layers", "less than block_count")
        return self.keys.num_blocks - heads

    def attention_fields(self) -> Fields:
        keys = self.keys
        keys.ignore("attention.recurrent_layers", "full_attention_interval")  # the tensors tell
        kinds = ["linear_attention" if self._is_linear(layer) else "full_attention" for layer in range(self.num_layers)]
        self._key_heads = keys.size("ssm.group_count", most=LARGEST_HEAD)
        self._value_heads = keys.size("ssm.time_step_rank", most=LARGEST_HEAD)
        self._is_reordered = keys.optional("ssm.v_head_reordered", bool) is not False
        self._value_width = keys.size("ssm.inner_size", most=_WIDEST_VALUES)
        if self._value_heads % self._key_heads or self._value_width % self._value_heads:
            raise keys.wrong("ssm.time_step_rank", "a multiple of ssm.group_count that divides ssm.inner_size")
        return super().attention_fields() | {
            "layer_types": kinds,
            "linear_num_key_heads": self._key_heads,
            "linear_num_value_heads": self._value_heads,
            "linear_key_head_dim": keys.size("ssm.state_size", most=LARGEST_HEAD),
            "linear_value_head_dim": self._value_width // self._value_heads,
            "linear_conv_kernel_dim": keys.size("ssm.conv_kernel", most=LONGEST_KERNEL),
        }

    def rope_fields(self) -> Fields:
        keys, size = self.keys, self.head_size
        share = {"partial_rotary_factor": rope.rotated_share(keys.size("rope.dimension_count", size, most=size), size)}
        return {"rope_parameters": rope.parameters(keys) | rope.sections(keys) | share}

    def restored(self, entry: GgufEntry, place: Place) -> Named:
        module, rows = place.module, entry.shape[0]
        if place.layer is None and module.startswith("mtp."):
            yield self._ollamas_mtp_name(module + place.suffix), entry
        elif module == "attn_qkv_gate":
            yield from self.parted(entry, place, attn_qkv=rows - self._value_width, attn_gate=self._value_width)
        elif module == "ssm_beta_alpha":
            yield from self.parted(entry, place, ssm_beta=self._value_heads, ssm_alpha=self._value_heads)
        elif module == "attn_qkv" and place.layer is not None and not self._is_linear(place.layer):
            yield from self.unfused(entry, place)
        elif module.startswith("ssm_") or module in ("attn_qkv", "attn_gate"):
            yield self.name_at(place), self._of_delta_rule(entry, module)
        else:
            yield from super().restored(entry, place)

    def name_at(self, place: Place) -> str:
        if place.layer == self.num_layers and place.module in _MTP_MODULES:
            return _MTP_MODULES[place.module] + place.suffix
        return super().name_at(place)

    def layer_prefix(self, layer: int) -> str:
        is_mtp = self.num_layers <= layer < self.keys.num_blocks
        return f"mtp.layers.{layer - self.num_layers}." if is_mtp else super().layer_prefix(layer)

    def _is_linear(self, layer: int) -> bool:
        return self.has(f"blk.{layer}.ssm_a")

    def _of_delta_rule(self, entry: GgufEntry, module: str) -> GgufEntry:
        rows = entry.shape[0]
        if module in _BY_VALUE_HEAD:
            entry = entry.rows(self._as_published(entry, rows))
        elif module in _AFTER_KEYS:
            values = self._as_published(entry, self._value_width)
            entry = entry.rows(torch.cat([torch.arange(rows - len(values)), values + rows - len(values)]))
        elif module == "ssm_out":
            entry = entry.with_columns(self._as_published(entry, entry.shape[-1]))
        if module == "ssm_a":
            return entry.computed(lambda rates: (-rates).log())
        return entry.with_one_input_channel() if module == "ssm_conv1d" else entry

    def _as_published(self, entry: GgufEntry, length: int) -> Tensor:
        """Where each channel lies in the file, which has the first value head of every key head before any second."""
        if length % self._value_heads or length > max(entry.shape[0], entry.shape[-1]):
            raise entry.misshapen(f"shared equally among {self._value_heads} value heads")
        channels = torch.arange(length)
        if not self._is_reordered:
            return channels
        return channels.view(-1, self._key_heads, length // self._value_heads).transpose(0, 1).flatten()

    def _ollamas_mtp_name(self, name: str) -> str:
        """Its first files have the head with its norms as published, and only partly renamed."""
        if not (match := _OLLAMAS_MTP_LAYER.fullmatch(name)):
            return name
        return f"mtp.layers.{match[1]}.{self.name_in_layer(Place.of(match[2]))}"


class Qwen35Moe(Qwen35, WithExperts):
    model_type = "qwen3_5_moe_text"
    layer_modules: ClassVar[Mapping[str, str]] = {
        **Qwen35.layer_modules,
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
    }

    def mlp_fields(self) -> Fields:
        self.keys.expect("norm_top_k_prob", True)
        shared_size = self.inner_size("ffn_down_shexp", "expert_shared_feed_forward_length")
        return super().mlp_fields() | self.expert_fields() | {"shared_expert_intermediate_size": shared_size}

    def restored(self, entry: GgufEntry, place: Place) -> Named:
        if place.module.endswith("ffn_gate_inp_shexp") and len(entry.shape) == 1:  # llama-quantize drops an axis of 1
            entry = entry.changed(lambda row: row[None], (1, *entry.shape))
        return super().restored(entry, place)


DIALECTS = {"qwen35": Qwen35, "qwen35moe": Qwen35Moe}
