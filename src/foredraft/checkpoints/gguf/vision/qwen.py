"""The towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from foredraft.checkpoints.entries import Entry
from foredraft.checkpoints.gguf.dialect import Fields
from foredraft.checkpoints.gguf.vision.projector import Projector, rebuilt

_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_DEEPSTACK = re.compile(r"v\.deepstack\.(\d{1,9})\.(fc|)(.*)", re.DOTALL)
_MERGE_SIZE = 2
_WINDOW_PIXELS = 112
_MOST_ROWS = 16384  # of an image, in the published models' settings


class _Qwen(Projector):
    least_rows: ClassVar[int]
    block_modules: ClassVar[Mapping[str, str]] = {
        "ln1": "norm1",
        "attn_qkv": "attn.qkv",
        "attn_q": "attn.qkv",
        "attn_out": "attn.proj",
        "ln2": "norm2",
    }

    def tower_fields(self) -> Fields:
        fields = self.block_fields()
        own = {"depth": fields.pop("num_hidden_layers"), "num_heads": fields.pop("num_attention_heads")}
        return fields | own | {"out_hidden_size": self.size("projection_dim"), "spatial_merge_size": self._merge_size}

    def own_fields(self) -> Fields:
        return {"image_token_id": self.token("<|image_pad|>")}

    def processor_fields(self) -> dict[str, Any]:
        patch_size = self.size("patch_size")
        row_pixels = (patch_size * self._merge_size) ** 2
        least = self.size("image_min_pixels", self.least_rows * row_pixels)
        most = self.size("image_max_pixels", _MOST_ROWS * row_pixels)
        size = {"shortest_edge": least, "longest_edge": most}
        return {"patch_size": patch_size, "merge_size": self._merge_size, "size": size}

    def entry_for(self, name: str) -> Entry | None:
        if name == _FRAMES[0]:
            return rebuilt(lambda *frames: torch.stack(frames, dim=2), *map(self.stored, _FRAMES))
        if ".attn_q." in name:
            parts = (self.stored(name.replace("attn_q", f"attn_{part}")) for part in "qkv")
            return rebuilt(lambda *rows: torch.cat(rows), *parts)
        is_joined = name == _FRAMES[1] or ".attn_k." in name or ".attn_v." in name
        return None if is_joined else self.stored(name)

    @property
    def _merge_size(self) -> int:
        return self.size("spatial_merge_size", _MERGE_SIZE)


class Qwen25(_Qwen):
    model_types: ClassVar[Mapping[str, str]] = {"qwen2_5_vl_text": "qwen2_5_vl"}
    least_rows = 4
    modules: ClassVar[Mapping[str, str]] = {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.post_ln": "visual.merger.ln_q",
        "mm.0": "visual.merger.mlp.0",
        "mm.2": "visual.merger.mlp.2",
    }
    blocks = "visual.blocks."
    block_modules: ClassVar[Mapping[str, str]] = {
        **_Qwen.block_modules,
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    }

    def tower_fields(self) -> Fields:
        fields, period = super().tower_fields(), self.size("n_wa_pattern")
        return fields | {
            "window_size": self.size("window_size", _WINDOW_PIXELS),
            "fullatt_block_indexes": list(range(period - 1, fields["depth"], period)),
        }


class Qwen3(_Qwen):
    model_types: ClassVar[Mapping[str, str]] = {f"{kind}_text": kind for kind in ("qwen3_vl", "qwen3_5", "qwen3_5_moe")}
    least_rows = 64
    modules: ClassVar[Mapping[str, str]] = {
        "v.patch_embd": "model.visual.patch_embed.proj",
        "v.position_embd": "model.visual.pos_embed",
        "v.post_ln": "model.visual.merger.norm",
        "mm.0": "model.visual.merger.linear_fc1",
        "mm.2": "model.visual.merger.linear_fc2",
    }
    blocks = "model.visual.blocks."
    block_modules: ClassVar[Mapping[str, str]] = {
        **_Qwen.block_modules,
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }

    def tower_fields(self) -> Fields:
        fields = super().tower_fields()
        self._tapped = [block for block in range(fields["depth"]) if self.has(f"v.deepstack.{block}.fc1.weight")]
        if bool(self._tapped) != (self.text.config["model_type"] == "qwen3_vl_text"):
            raise self.misfit("one is of Qwen3-VL, and the other of Qwen3.5")
        fields["num_position_embeddings"] = self.shape("v.position_embd.weight")[0]
        return fields | ({"deepstack_visual_indexes": self._tapped} if self._tapped else {})

    def name_of(self, name: str) -> str:
        """A file numbers DeepStack's mergers by the block that they read."""
        match = _DEEPSTACK.fullmatch(name)
        if not match or int(match[1]) not in self._tapped:
            return super().name_of(name)
        number = self._tapped.index(int(match[1]))
        return f"model.visual.deepstack_merger_list.{number}.{'linear_fc' if match[2] else ''}{match[3]}"
