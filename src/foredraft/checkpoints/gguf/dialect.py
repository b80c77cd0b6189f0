"""How one GGUF architecture reads in transformers' terms. The base class is what most of them share."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from foredraft.checkpoints.entries import Entry
from foredraft.checkpoints.gguf import rope
from foredraft.checkpoints.gguf.container import Container
from foredraft.checkpoints.gguf.hyperparameters import Hyperparameters
from foredraft.checkpoints.gguf.tensors import GgufEntry

Fields = dict[str, Any]

EMBEDDING = "token_embd.weight"

_NAME = re.compile(r"(blk\.(?P<layer>0|[1-9]\d{0,8})\.)?(?P<module>.*?)(?P<suffix>\.weight|\.bias|)", re.DOTALL)
_LARGEST_HEAD = 1 << 12


class Dialect:
    """Its config and its tensors are those that the model had before it was converted, as far as the file tells."""

    model_type: ClassVar[str]
    pairs_rows: ClassVar[bool] = False  # whether the converter has reordered queries and keys for llama.cpp's RoPE
    modules: ClassVar[Mapping[str, str]] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    layer_modules: ClassVar[Mapping[str, str]] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }

    def __init__(self, container: Container) -> None:
        self.container = container
        self.keys = Hyperparameters(container)
        self.used_up: set[str] = set()  # tensors that went into the config, or that belong to another part
        self.config = self.read_config()
        self.keys.refuse_unread()

    def read_config(self) -> Fields:
        keys = self.keys
        keys.ignore("vocab_size")  # the embedding has the padding too
        keys.expect("attention.causal", True)
        return {
            "model_type": self.model_type,
            "vocab_size": self.container.header(EMBEDDING).shape[0],
            "hidden_size": keys.size("embedding_length"),
            "num_hidden_layers": self.num_layers,
            "max_position_embeddings": keys.size("context_length"),
            "rms_norm_eps": keys.needed("attention.layer_norm_rms_epsilon", float),
            "tie_word_embeddings": not self.has("output.weight"),
            **self.attention_fields(),
            **self.rope_fields(),
            **self.mlp_fields(),
        }

    @property
    def num_layers(self) -> int:
        return self.keys.num_blocks

    @property
    def head_size(self) -> int:
        usual = self.keys.size("embedding_length") // self.keys.size("attention.head_count")
        return self.keys.size("attention.key_length", usual or None, most=_LARGEST_HEAD)

    def attention_fields(self) -> Fields:
        count = self.keys.size("attention.head_count")
        self.keys.expect("attention.value_length", self.head_size)
        return {
            "num_attention_heads": count,
            "num_key_value_heads": self.keys.size("attention.head_count_kv", count),
            "head_dim": self.head_size,
            "attention_bias": self.has_in_a_layer("attn_q.bias"),
        }

    def rope_fields(self) -> Fields:
        self.keys.expect("rope.dimension_count", self.head_size)
        fields: Fields = {"rope_parameters": rope.parameters(self.keys)}
        if divisors := self.take_numbers("rope_freqs.weight"):
            fields["rope_divisors"] = divisors
        return fields

    def mlp_fields(self) -> Fields:
        return {
            "intermediate_size": self.keys.size("feed_forward_length"),
            "hidden_act": "silu",
            "mlp_bias": self.has_in_a_layer("ffn_up.bias"),
        }

    def has(self, name: str) -> bool:
        return name in self.container.tensors

    def has_in_a_layer(self, name: str) -> bool:
        return any(self.has(f"blk.{layer}.{name}") for layer in range(self.num_layers))

    def take_numbers(self, name: str) -> list[float] | None:
        """Of a short vector that stands for a key of the config."""
        if not self.has(name):
            return None
        self.used_up.add(name)
        return GgufEntry.of(self.container, name).vector(_LARGEST_HEAD)

    def entries(self) -> Iterator[tuple[str, Entry]]:
        """One that is not known keeps its name, within the decoder, where it is refused."""
        for stored_name in self.container.tensors:
            if stored_name not in self.used_up:
                match = _NAME.fullmatch(stored_name)
                assert match, "any name fits"
                layer = int(match["layer"]) if match["layer"] else None
                entry = GgufEntry.of(self.container, stored_name)
                yield from self.restored(entry, layer, match["module"], match["suffix"])

    def restored(self, entry: GgufEntry, layer: int | None, module: str, suffix: str) -> Iterator[tuple[str, Entry]]:
        """`layer` is None outside the layers."""
        if self.pairs_rows and module in ("attn_q", "attn_k"):
            entry = entry.in_split_halves(self.head_size)
        yield self.module_name(layer, module) + suffix, entry

    def module_name(self, layer: int | None, module: str) -> str:
        if layer is None:
            return self.modules.get(module, f"model.{module}")
        if layer >= self.num_layers:
            return f"model.blk.{layer}.{module}"
        return f"model.layers.{layer}.{self.layer_modules.get(module, module)}"
