"""The two families whose tower is SigLIP's: SmolVLM and Gemma 3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from foredraft.checkpoints.entries import Entry
from foredraft.checkpoints.gguf.dialect import Fields
from foredraft.checkpoints.gguf.vision.projector import Projector, rebuilt

_TILES_ACROSS = 4  # in all published SmolVLMs; older files do not say
_GEMMA3_POOLING = 4


def _modules(tower: str) -> dict[str, str]:
    return {
        "v.patch_embd": f"{tower}.embeddings.patch_embedding",
        "v.position_embd": f"{tower}.embeddings.position_embedding",
        "v.post_ln": f"{tower}.post_layernorm",
    }


class _Siglip(Projector):
    block_modules: ClassVar[Mapping[str, str]] = {
        "ln1": "layer_norm1",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_out": "self_attn.out_proj",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }

    def tower_fields(self) -> Fields:
        return self.block_fields() | {"image_size": self.size("image_size"), "layer_norm_eps": self.epsilon}


class SmolVlm(_Siglip):
    model_types: ClassVar[Mapping[str, str]] = {"llama": "idefics3"}
    modules: ClassVar[Mapping[str, str]] = {
        **_modules("model.vision_model"),
        "mm.model.fc": "model.connector.modality_projection.proj",
    }
    blocks = "model.vision_model.encoder.layers."

    def own_fields(self) -> Fields:
        return {
            "image_token_id": self.token("<image>"),
            "scale_factor": self.size("projector.scale_factor"),
            "pad_token_id": None,
        }

    def processor_fields(self) -> dict[str, Any]:
        tile = self.size("image_size")
        whole = self.size("preproc_image_size", _TILES_ACROSS * tile)
        return {"size": {"longest_edge": whole}, "max_image_size": {"longest_edge": tile}}


class Gemma3(_Siglip):
    model_types: ClassVar[Mapping[str, str]] = {"gemma3_text": "gemma3"}
    modules: ClassVar[Mapping[str, str]] = {
        **_modules("model.vision_tower"),
        "mm.input_projection.weight": "model.multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "model.multi_modal_projector.mm_soft_emb_norm",
    }
    blocks = "model.vision_tower.encoder.layers."

    def tower_fields(self) -> Fields:
        return super().tower_fields() | {"model_type": "siglip_vision_model", "vision_use_head": False}

    def own_fields(self) -> Fields:
        patches_across = self.size("image_size") // self.size("patch_size")
        return {
            # Some files end their vocabulary just before the placeholder. Its embedding is never read, so any serves.
            "image_token_index": self.token("<image_soft_token>", "<unused0>"),
            "boi_token_index": self.token("<start_of_image>"),
            "mm_tokens_per_image": (patches_across // self.size("projector.scale_factor", _GEMMA3_POOLING)) ** 2,
        }

    def processor_fields(self) -> dict[str, Any]:
        return {"size": dict.fromkeys(("height", "width"), self.size("image_size"))}

    def entry_for(self, name: str) -> Entry:
        entry = self.stored(name)
        return rebuilt(lambda scales: scales - 1, entry) if name == "mm.soft_emb_norm.weight" else entry
