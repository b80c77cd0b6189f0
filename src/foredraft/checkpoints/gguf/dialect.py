"""How one GGUF architecture reads in transformers' terms. The base class is what most of them share."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from foredraft.checkpoints.gguf import rope
from foredraft.checkpoints.gguf.container import Container
from foredraft.checkpoints.gguf.hyperparameters import Hyperparameters
from foredraft.checkpoints.gguf.tensors import GgufEntry

Fields = dict[str, Any]
Named = Iterator[tuple[str, GgufEntry]]

EMBEDDING = "token_embd.weight"
# The limits lie far beyond any real model. They bound what is allocated before the tensors can contradict the keys.
LARGEST_HEAD = 1 << 12
LONGEST_KERNEL = 1 << 6

_NAME = re.compile(r"(blk\.(?P<layer>0|[1-9]\d{0,8})\.)?(?P<module>.*?)(?P<suffix>\.weight|\.bias|)", re.DOTALL)
_TOWERS = ("v.", "a.", "mm.")  # Ollama's converter puts those for images and sound in the model's own file
_TOKEN_KEYS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "pad_token_id": "padding_token_id"}


@dataclass(frozen=True)
class Place:
    """The parts of a name such as blk.3.attn_q.weight."""

    layer: int | None
    module: str
    suffix: str

    @classmethod
    def of(cls, name: str) -> Self:
        match = _NAME.fullmatch(name)
        assert match, "any name fits"
        return cls(int(match["layer"]) if match["layer"] else None, match["module"], match["suffix"])

    def beside(self, module: str) -> Self:
        return replace(self, module=module)


class Dialect:
    """Its config and its tensors are those that the model had before it was converted, as far as the file tells."""

    model_type: ClassVar[str]
    pairs_rows: ClassVar[bool] = False  # whether the converter has reordered queries and keys for llama.cpp's RoPE
    adds_one: ClassVar[bool] = False  # whether it has added 1 to the norms, which scale by 1 + weight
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
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }

    def __init__(self, container: Container) -> None:
        self.container = container
        self.keys = Hyperparameters(container)
        self.used_up = {name for name in container.tensors if name.startswith(_TOWERS)}  # no part of the decoder
        self.config = self.read_config()
        self.keys.refuse_unread()

    def read_config(self) -> Fields:
        keys, metadata = self.keys, self.container.metadata
        keys.ignore("vocab_size")  # the embedding has the padding too
        keys.expect("attention.causal", True)
        return {
            "model_type": self.model_type,
            "vocab_size": self.container.header(EMBEDDING).shape[0],
            "hidden_size": keys.size("embedding_length"),
            "num_hidden_layers": self.num_layers,
            "max_position_embeddings": keys.size("context_length"),
            "rms_norm_eps": self.epsilon,
            "tie_word_embeddings": not self.has("output.weight"),
            **{name: metadata.optional(f"tokenizer.ggml.{key}", int) for name, key in _TOKEN_KEYS.items()},
            **self.attention_fields(),
            **self.rope_fields(),
            **self.mlp_fields(),
        }

    @property
    def num_layers(self) -> int:
        return self.keys.num_blocks

    @property
    def epsilon(self) -> float:
        return self.keys.needed("attention.layer_norm_rms_epsilon", float)

    @property
    def head_size(self) -> int:
        usual = self.keys.size("embedding_length") // self.keys.size("attention.head_count")
        return self.keys.size("attention.key_length", usual or None, most=LARGEST_HEAD)

    @property
    def num_kv_heads(self) -> int:
        return self.keys.size("attention.head_count_kv", self.keys.size("attention.head_count"))

    def kv_width(self, layer: int) -> int:
        return self.num_kv_heads * self.head_size

    def attention_fields(self) -> Fields:
        self.keys.expect("attention.value_length", self.head_size)
        return {
            "num_attention_heads": self.keys.size("attention.head_count"),
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_size,
            "attention_bias": self.has_in_a_layer("attn_q.bias") or self.has_in_a_layer("attn_qkv.bias"),
        }

    def window_fields(self, period: int) -> Fields:
        """Unless the file says otherwise, the last of every `period` layers sees everything."""
        key = "attention.sliding_window_pattern"
        window = self.keys.optional("attention.sliding_window", int)
        if self.keys.is_listed(key):
            slides = self.keys.by_layer(key, bool)
        else:
            period = self.keys.size(key, period)
            slides = [(layer + 1) % period != 0 for layer in range(self.num_layers)]
        kinds = ["sliding_attention" if window and sliding else "full_attention" for sliding in slides]
        return {"layer_types": kinds} | ({"sliding_window": window} if window else {})

    def rope_fields(self) -> Fields:
        self.keys.expect("rope.dimension_count", self.head_size)
        fields: Fields = {"rope_parameters": rope.parameters(self.keys)}
        if divisors := self.take_numbers("rope_freqs.weight"):
            fields["rope_divisors"] = divisors
        return fields

    def mlp_fields(self) -> Fields:
        return {
            "intermediate_size": self.inner_size("ffn_down", "feed_forward_length"),
            "hidden_act": "silu",
            "mlp_bias": self.has_in_a_layer("ffn_up.bias"),
        }

    def inner_size(self, module: str, key: str) -> int:
        """The inputs of the first such matrix. Some published files lack the key, or have it wrong."""
        self.keys.ignore(key)
        names = (f"blk.{layer}.{module}.weight" for layer in range(self.num_layers))
        return next((self.container.header(name).shape[-1] for name in names if self.has(name)), 1)

    def has(self, name: str) -> bool:
        return name in self.container.tensors

    def has_in_a_layer(self, name: str) -> bool:
        return any(self.has(f"blk.{layer}.{name}") for layer in range(self.num_layers))

    def take_numbers(self, name: str) -> list[float] | None:
        """Of a short vector that stands for a key of the config."""
        if not self.has(name):
            return None
        self.used_up.add(name)
        return GgufEntry.of(self.container, name).vector(LARGEST_HEAD)

    def entries(self) -> Named:
        for name in self.container.tensors:
            if name not in self.used_up:
                yield from self.restored(GgufEntry.of(self.container, name), Place.of(name))

    def restored(self, entry: GgufEntry, place: Place) -> Named:
        """The one or more tensors that it was made from."""
        if place.module == "attn_qkv" and place.module not in self.layer_modules:
            yield from self.unfused(entry, place)
            return
        if self.pairs_rows and place.module in ("attn_q", "attn_k"):
            entry = entry.in_split_halves(self.head_size)
        if self.adds_one and place.module.endswith("norm"):
            entry = entry.computed(lambda numbers: numbers - 1)
        yield self.name_at(place), entry

    def unfused(self, qkv: GgufEntry, place: Place) -> Named:
        width = self.kv_width(place.layer or 0)
        return self.parted(qkv, place, attn_q=qkv.shape[0] - 2 * width, attn_k=width, attn_v=width)

    def parted(self, fused: GgufEntry, place: Place, **rows_by_module: int) -> Named:
        for module, part in zip(rows_by_module, fused.parts(*rows_by_module.values()), strict=True):
            yield from self.restored(part, place.beside(module))

    def name_at(self, place: Place) -> str:
        """One that is not known keeps its name, by which it is refused."""
        if place.layer is None:
            return self.modules.get(place.module, place.module) + place.suffix
        return self.layer_prefix(place.layer) + self.name_in_layer(place)

    def name_in_layer(self, place: Place) -> str:
        """The table has the whole name of a tensor that is no module's weight or bias."""
        whole = self.layer_modules.get(place.module + place.suffix)
        return whole or self.layer_modules.get(place.module, place.module) + place.suffix

    def layer_prefix(self, layer: int) -> str:
        return f"model.layers.{layer}." if layer < self.num_layers else f"blk.{layer}."
