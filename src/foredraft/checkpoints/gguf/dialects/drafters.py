"""Drafters that read a target's features, in z-lab's and SpecForge's terms. A file counts a tap as Foredraft does."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from foredraft.checkpoints.gguf.dialect import EMBEDDING, Dialect, Fields, Named, Place
from foredraft.checkpoints.gguf.tensors import GgufEntry

_TOKEN_IDS = "d2t"
_MARKOV = "markov_w1.weight"
_SELECTOR_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_SCALES = {
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}


class _Drafter(Dialect):
    """It may lack an embedding and a head, and then uses its target's."""

    modules: ClassVar[Mapping[str, str]] = {
        "token_embd": "embed_tokens",
        "output_norm": "norm",
        "output": "lm_head",
        "fc": "fc",
        _TOKEN_IDS: _TOKEN_IDS,
    }

    def read_config(self) -> Fields:
        keys = self.keys
        keys.ignore("vocab_size", "rope.dimension_sections")  # all axes hold the token's index
        return {
            "model_type": self.model_type,
            "vocab_size": self._vocab_size,
            "draft_vocab_size": self._rows(_TOKEN_IDS) or self._vocab_size,
            "hidden_size": keys.size("embedding_length"),
            "num_hidden_layers": self.num_layers,
            "max_position_embeddings": keys.size("context_length"),
            "rms_norm_eps": self.epsilon,
            **self.attention_fields(),
            **self.rope_fields(),
            **self.mlp_fields(),
        }

    @property
    def taps(self) -> list[int]:
        self.keys.needed("target_layers", list)
        return self.keys.listed("target_layers", int) or []

    def restored(self, entry: GgufEntry, place: Place) -> Named:
        if place.module == _TOKEN_IDS:
            if len(entry.shape) != 1 or entry.kind not in ("I32", "I64"):
                raise entry.misshapen("a list of token ids")
            entry = entry.changed(lambda ids: ids - torch.arange(len(ids)))  # trainers store offsets
        return super().restored(entry, place)

    def layer_prefix(self, layer: int) -> str:
        return f"layers.{layer}."

    @property
    def _vocab_size(self) -> int:
        stated = self._rows(EMBEDDING) or self.keys.optional("vocab_size", int)
        return stated or len(self.container.metadata.needed("tokenizer.ggml.tokens", list))

    def _rows(self, name: str) -> int | None:
        return self.container.header(name).shape[0] if self.has(name) else None


class Eagle3(_Drafter):
    model_type = "llama"
    pairs_rows = True
    modules: ClassVar[Mapping[str, str]] = {**_Drafter.modules, "enc.output_norm": "input_norm"}
    layer_modules: ClassVar[Mapping[str, str]] = {**Dialect.layer_modules, "attn_norm_2": "hidden_norm"}

    def read_config(self) -> Fields:
        return super().read_config() | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_aux_hidden_state_layer_ids": self.taps,  # copied from this key, with its two ways of counting
            "target_hidden_size": self.keys.optional("target_hidden_size", int),
            **{key: bool(self.keys.optional(key, bool)) for key in ("norm_before_residual", "norm_before_fc")},
        }


class DFlash(_Drafter):
    """DFlash2 and DSpark have this name too. Its rows stay as they were trained, unless its config named a layout."""

    model_type = "qwen3"
    modules: ClassVar[Mapping[str, str]] = {
        **_Drafter.modules,
        "enc.output_norm": "hidden_norm",
        "markov_w1": "markov_head.markov_w1",
        "markov_w2": "markov_head.markov_w2",
        "conf_proj": "confidence_head.proj",
        "selector_predecessor": "candidate_selector.predecessor_codebook",
        "selector_successor": "candidate_selector.successor_codebook",
        "selector_hidden": "candidate_selector.hidden_projection",
    }
    layer_modules: ClassVar[Mapping[str, str]] = {
        **Dialect.layer_modules,
        "attn_conv_base": "attention_conv.base_kernel",
        "attn_conv_proj": "attention_conv.kernel_projection",
        "ffn_conv_base": "mlp_conv.base_kernel",
        "ffn_conv_proj": "mlp_conv.kernel_projection",
    }

    def read_config(self) -> Fields:
        keys = self.keys
        keys.ignore("has_confidence_head")
        stated = {
            "block_size": keys.optional("block_size", int),
            "mask_token_id": self.container.metadata.needed("tokenizer.ggml.mask_token_id", int),
            "sample_from_anchor": keys.optional("sample_from_anchor", bool),
            "is_causal": keys.optional("attention.causal", bool),
            "target_layer_ids": [tap - 1 for tap in self.taps],
            **{name: keys.optional(key, float) for name, key in _SCALES.items()},
        }
        return super().read_config() | self.window_fields(period=1) | stated | self._method_fields()

    def _method_fields(self) -> Fields:
        if self.has(_MARKOV):
            return {"architectures": ["DSparkDraftModel"], "markov_rank": self.container.header(_MARKOV).shape[-1]}
        if self.has("selector_hidden.weight"):
            return {"architectures": ["DFlash2DraftModel"], **{key: self.keys.size(key) for key in _SELECTOR_KEYS}}
        return {"architectures": ["DFlashDraftModel"]}


DIALECTS = {"eagle3": Eagle3, "dflash": DFlash}
