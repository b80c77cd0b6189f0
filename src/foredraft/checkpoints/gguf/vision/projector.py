"""What all kinds of mmproj share: their keys, the names in their blocks, and the check against the text model."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from foredraft.checkpoints.entries import Entry
from foredraft.checkpoints.gguf.container import Container
from foredraft.checkpoints.gguf.dialect import Dialect, Fields
from foredraft.checkpoints.gguf.tensors import GgufEntry
from foredraft.core.errors import CheckpointError, TensorError
from foredraft.ops.formats import Format

_KEY = "clip.vision."
_LARGEST_SIZE = 1 << 24
_MOST_BLOCKS = 1 << 8
_IN_A_BLOCK = re.compile(r"v\.blk\.(\d{1,9})\.([^.]*)(.*)", re.DOTALL)
_FOR_SOUND = ("a.", "mm.a.")
_EPSILON = 1e-6
_SWAPPED = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


@dataclass(frozen=True)
class _Rebuilt(Entry):
    build: Callable[[], Tensor]

    def read(self) -> Tensor:
        return self.build()


def rebuilt(function: Callable[..., Tensor], *parts: GgufEntry) -> Entry:
    """A function of the parts' numbers. It is run on empty tensors now, and on theirs when it is read."""
    first = parts[0]
    try:
        shape = function(*(torch.empty(part.shape, device="meta") for part in parts)).shape
    except (RuntimeError, IndexError) as error:
        raise first.misshapen("as llama.cpp's converter writes it") from error
    format = Format.FP32 if all(part.format for part in parts) else None
    return _Rebuilt(
        first.file,
        first.stored_name,
        first.kind,
        tuple(shape),
        format,
        lambda: function(*map(GgufEntry.numbers, parts)),
    )


class Projector:
    """It gives the config, the image processor's settings and the tensors that the model had before its conversion."""

    model_types: ClassVar[Mapping[str, str]]  # of the whole model, by that of the text model
    modules: ClassVar[Mapping[str, str]]  # outside the blocks; a tensor that is no weight or bias has its whole name
    blocks: ClassVar[str] = ""  # how their names begin
    block_modules: ClassVar[Mapping[str, str]] = {}

    def __init__(self, container: Container, text: Dialect) -> None:
        self.container = container
        self.text = text
        text_type, width = text.config["model_type"], text.config["hidden_size"]
        if text_type not in self.model_types:
            raise self.misfit(f"it is not for the architecture {text.container.architecture}")
        if (own_width := self.size("projection_dim")) != width:
            raise self.misfit(f"its rows have {own_width} numbers, and the model's have {width}")
        self.config: Fields = {
            "model_type": self.model_types[text_type],
            "text_config": self.text_fields(),
            "vision_config": self.tower_fields(),
            "tie_word_embeddings": text.config["tie_word_embeddings"],
            **self.own_fields(),
        }
        self.settings = {"image_mean": self._colours("image_mean"), "image_std": self._colours("image_std")}
        self.settings |= self.processor_fields()
        self._entries = dict(self._restored())

    def check(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        """It must have these tensors, in types that can be read, and no others."""
        for name in [*expected, *self._entries]:
            entry = self._entries.get(name)
            if entry is None:
                fault = f"lacks the tensor for {name}"
            elif name not in expected:
                fault = f"has the unknown tensor {entry.stored_name}"
            elif entry.format is None or entry.shape != expected[name]:
                fault = (
                    f"has {entry.stored_name} in {entry.kind} of shape {list(entry.shape)}, unlike what its keys say"
                )
            else:
                continue
            raise TensorError(f"{self.container.path} {fault}; download it again, or do without it (--mmproj none)")

    def numbers(self, name: str) -> Tensor:
        return self._entries[name].numbers()

    def text_fields(self) -> Fields:
        return self.text.config

    def tower_fields(self) -> Fields:
        raise NotImplementedError

    def own_fields(self) -> Fields:
        raise NotImplementedError

    def processor_fields(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restored(self) -> Iterator[tuple[str, Entry]]:
        for name in self.container.tensors:
            if not name.startswith(_FOR_SOUND) and (entry := self.entry_for(name)):
                yield self.name_of(name), entry

    def entry_for(self, name: str) -> Entry | None:
        """None for a tensor that goes into another's."""
        return self.stored(name)

    def name_of(self, name: str) -> str:
        """One that is not known keeps its name, and is refused."""
        if match := _IN_A_BLOCK.fullmatch(name):
            number, module, rest = match.groups()
            if self._has_swapped_mlps:
                module = _SWAPPED.get(module, module)
            return f"{self.blocks}{number}.{self.block_modules.get(module, module)}{rest}"
        module, dot, suffix = name.rpartition(".")
        return self.modules.get(name) or self.modules.get(module, module) + dot + suffix

    @property
    def _has_swapped_mlps(self) -> bool:
        """Older files call the first matrix down, and the second up."""
        return self.shape("v.blk.0.ffn_up.weight")[-1] != self.size("embedding_length")

    def block_fields(self) -> Fields:
        """The MLP's size is its tensor's, since older files have the key wrong."""
        up = self.shape("v.blk.0.ffn_up.weight")
        return {
            "hidden_size": self.size("embedding_length"),
            "intermediate_size": up[-1 if self._has_swapped_mlps else 0],
            "num_hidden_layers": self.size("block_count", most=_MOST_BLOCKS),
            "num_attention_heads": self.size("attention.head_count"),
            "patch_size": self.size("patch_size"),
        }

    @property
    def epsilon(self) -> float:
        return self.container.metadata.optional(f"{_KEY}attention.layer_norm_epsilon", float) or _EPSILON

    def size(self, key: str, default: int | None = None, *, most: int = _LARGEST_SIZE) -> int:
        keys = self.container.metadata
        if default is not None and _KEY + key not in keys:
            return default
        if not 1 <= (size := keys.needed(_KEY + key, int)) <= most:
            raise keys.wrong(_KEY + key, f"from 1 to {most:,}")
        return size

    def stored(self, name: str) -> GgufEntry:
        return GgufEntry.of(self.container, name)

    def shape(self, name: str) -> Sequence[int]:
        return self.container.header(name).shape

    def has(self, name: str) -> bool:
        return name in self.container.tensors

    def token(self, *spellings: str) -> int:
        """The first of them that the model has."""
        tokens = self.text.container.metadata.needed("tokenizer.ggml.tokens", list)
        for spelling in spellings:
            if spelling in tokens:
                return tokens.index(spelling)
        raise self.misfit(f"the model lacks the token {spellings[0]}")

    def misfit(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.container.path} does not fit {self.text.container.path}: {reason}; name the model's own --mmproj"
        )

    def _colours(self, key: str) -> list[float]:
        keys = self.container.metadata
        keys.needed(_KEY + key, list)
        numbers = keys.listed(_KEY + key, float) or []
        if len(numbers) != 3 or not all(map(math.isfinite, numbers)):
            raise keys.wrong(_KEY + key, "a number for each of three colours")
        return numbers
