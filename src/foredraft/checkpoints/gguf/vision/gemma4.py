"""Gemma 4's tower, and the 12B's embedder of pixels."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from foredraft.checkpoints.entries import Entry
from foredraft.checkpoints.gguf.dialect import Fields
from foredraft.checkpoints.gguf.vision.projector import Projector, rebuilt

_PATCHES = "v.patch_embd.weight"
_POSITIONS = "v.position_embd.weight"
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_POOLING = 3
_COLOURS = 3
_PROJECTION = {"mm.input_projection": "model.embed_vision.embedding_projection"}


def _by_pixel(by_colour: Tensor) -> Tensor:
    """A file has all of a patch's red before its green, along the last axis. The model has each pixel's together."""
    return torch.unflatten(by_colour, -1, (_COLOURS, -1)).mT.flatten(-2)


class _Gemma4(Projector):
    def own_fields(self) -> Fields:
        return {"image_token_id": self.token("<|image|>"), "audio_config": None}

    def processor_fields(self) -> dict[str, Any]:
        return {key: self.config["vision_config"][key] for key in ("patch_size", "pooling_kernel_size")}


class Gemma4(_Gemma4):
    model_types: ClassVar[Mapping[str, str]] = {"gemma4_text": "gemma4"}
    modules: ClassVar[Mapping[str, str]] = {
        **_PROJECTION,
        "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
        _POSITIONS: "model.vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "model.vision_tower.std_bias",
        "v.std_scale": "model.vision_tower.std_scale",
    }
    blocks = "model.vision_tower.encoder.layers."
    block_modules: ClassVar[Mapping[str, str]] = {
        "ln1": "input_layernorm",
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        "attn_out": "self_attn.o_proj",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
        "ffn_post_norm": "post_feedforward_layernorm",
    }

    def tower_fields(self) -> Fields:
        head_size = self.shape("v.blk.0.attn_q_norm.weight")[0]
        return self.block_fields() | {
            "head_dim": head_size,
            "num_key_value_heads": self.shape("v.blk.0.attn_k.weight")[0] // head_size,
            "rms_norm_eps": self.epsilon,
            "pooling_kernel_size": self.size("projector.scale_factor", _POOLING),
            "position_embedding_size": math.prod(self.shape(_POSITIONS)[1:-1]),
            "standardize": self.has("v.std_scale"),
            "use_clipped_linears": self.has("v.blk.0.attn_q.input_max"),
        }

    def entry_for(self, name: str) -> Entry:
        entry = self.stored(name)
        if name == _PATCHES:
            return rebuilt(lambda kernels: _by_pixel(kernels.flatten(1)), entry)
        return rebuilt(lambda bound: bound.squeeze(), entry) if name.endswith(_BOUNDS) else entry

    def name_of(self, name: str) -> str:
        own = super().name_of(name)
        return own.replace("_proj.weight", "_proj.linear.weight") if own.startswith(self.blocks) else own


class Unified(_Gemma4):
    model_types: ClassVar[Mapping[str, str]] = {"gemma4_text": "gemma4_unified"}
    modules: ClassVar[Mapping[str, str]] = {
        **_PROJECTION,
        "v.patch_norm.1": "model.vision_embedder.patch_ln1",
        "v.patch_embd": "model.vision_embedder.patch_dense",
        "v.patch_norm.2": "model.vision_embedder.patch_ln2",
        _POSITIONS: "model.vision_embedder.pos_embedding",
        "v.patch_norm.3": "model.vision_embedder.pos_norm",
    }

    def text_fields(self) -> Fields:
        return super().text_fields() | {"model_type": "gemma4_unified_text"}

    def tower_fields(self) -> Fields:
        patch_size, width = self.size("patch_size"), self.size("embedding_length")
        return {
            "patch_size": patch_size,
            "pooling_kernel_size": math.isqrt(self.shape(_PATCHES)[-1] // _COLOURS) // patch_size,
            "mm_embed_dim": width,
            "output_proj_dims": width,
            "mm_posemb_size": math.prod(self.shape(_POSITIONS)[1:-1]),
            "rms_norm_eps": self.epsilon,
        }

    def entry_for(self, name: str) -> Entry:
        entry = self.stored(name)
        if name == _POSITIONS:
            return rebuilt(lambda table: table.transpose(0, 1), entry)
        return rebuilt(_by_pixel, entry) if name == _PATCHES or name.startswith("v.patch_norm.1.") else entry
