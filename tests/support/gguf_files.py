"""Tiny GGUF files, written with the `gguf` package and its table of names, and nothing of Foredraft's."""

from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from tests.support import tiny

ROUND_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}  # whole blocks of 32


@dataclass(frozen=True)
class Contents:
    architecture: str
    keys: dict  # by their whole names
    tensors: dict  # NumPy arrays, or pairs of a type's name and the bytes of its rows

    def edited(self, keys=None, tensors=None):
        """A value of None removes. A key that begins with a dot is the architecture's."""
        keys = {self.architecture * key.startswith(".") + key: value for key, value in (keys or {}).items()}
        return replace(self, keys=_present(self.keys | keys), tensors=_present(self.tensors | (tensors or {})))

    def quantised(self, kind):
        """With the matrices in a type that the package can round to, such as F16, BF16, Q8_0, Q4_0 or MXFP4."""
        block_size, _ = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
        return self.edited(
            tensors={
                name: (kind, gguf.quantize(tensor, GGMLQuantizationType[kind]))
                for name, tensor in self.tensors.items()
                if _is_matrix(name, tensor) and tensor.shape[-1] % block_size == 0
            }
        )

    def dequantised(self):
        pairs = {name: tensor for name, tensor in self.tensors.items() if isinstance(tensor, tuple)}
        return self.edited(
            tensors={name: gguf.dequantize(rows, GGMLQuantizationType[kind]) for name, (kind, rows) in pairs.items()}
        )

    def write(self, path, tensors_per_part=0):
        """Returns the path of the file, or of its first part."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=tensors_per_part)
        for key, value in self.keys.items():
            is_count = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
        for name, tensor in self.tensors.items():
            kind, content = tensor if isinstance(tensor, tuple) else (None, tensor)
            writer.add_tensor(name, np.ascontiguousarray(content), raw_dtype=kind and GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def _present(items):
    return {name: value for name, value in items.items() if value is not None}


def _is_matrix(name, tensor):
    is_spared = any(part in name for part in ("gate_inp", "conv1d", "conv.conv", ".bias"))
    return isinstance(tensor, np.ndarray) and tensor.ndim > 1 and not is_spared


def vocabulary():
    """The keys of `tiny.tokenizer()`."""
    spellings = tiny.tokenizer().convert_ids_to_tokens(range(tiny.VOCAB_SIZE))
    kinds = [gguf.TokenType.NORMAL if id < tiny.START else gguf.TokenType.CONTROL for id in range(tiny.VOCAB_SIZE)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": spellings,
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.bos_token_id": tiny.START,
        "tokenizer.ggml.eos_token_id": tiny.END,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }
