"""What a config says of the way that its weights are quantised. What cannot be honoured is refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.core.errors import CheckpointError
from foredraft.ops.formats import GROUPED_FORMATS, Format

USABLE_WEIGHTS = (
    "use weights in bf16, fp16, fp32, FP8 or MXFP4, a GGUF, or AWQ, GPTQ or compressed-tensors of 4 or 8 bits"
)

AWQ, GPTQ, COMPRESSED = "awq", "gptq", "compressed-tensors"
OWN_FILES = {"quantize_config.json": GPTQ, "quant_config.json": AWQ}
"""In which these were described before config.json had a key for it."""

_KEYS = ("quantization_config", "quantization", "compression_config")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_LARGEST_GROUP = max(size for _, size in GROUPED_FORMATS)

Keys = Mapping[str, Any]


@dataclass(frozen=True)
class Quantisation:
    """The bits and groups of integers may differ by matrix, and follow from each one's shapes."""

    method: str
    format: Format  # the smallest that a quantised matrix may have
    block: tuple[int, int] | None = None  # the rows and columns that share a scale of FP8; None for a whole matrix
    group_sizes: tuple[int, ...] = ()  # for a row whose last group is short
    zero_offset: int = 0  # what is added to a stored zero point
    needs_zeros: bool = True


def quantisation(fields: Keys) -> Quantisation | None:
    found = (config.get(key) for config in (fields, fields.get("text_config") or {}) for key in _KEYS)
    keys = next(filter(None, found), None)
    return described_by(keys) if keys else None


def described_by(keys: Keys, method: str = "unnamed") -> Quantisation:
    method = str(keys.get("quant_method", method))
    readers = {"mxfp4": _mxfp4, "fp8": _fp8, AWQ: _awq, GPTQ: _gptq, COMPRESSED: _compressed}
    if method.lower() not in readers:
        raise CheckpointError(f"the quantisation {method!r} is not supported; {USABLE_WEIGHTS}")
    return readers[method.lower()](keys)


def _mxfp4(keys: Keys) -> Quantisation:
    return Quantisation("mxfp4", Format.MXFP4, (1, Format.MXFP4.group_size))


def _fp8(keys: Keys) -> Quantisation:
    _require("fp8", keys, fmt=(None, "e4m3", "fp8"), store_dtype=(None, "e4m3", "fp8"))
    if keys.get("weight_block_size", ()) is None:
        return Quantisation("fp8", Format.FP8)
    return Quantisation("fp8", Format.FP8, _block("fp8", keys, "weight_block_size"))


def _awq(keys: Keys) -> Quantisation:
    layouts = None, "gemm"
    _require(AWQ, keys, bits=(None, 4), w_bit=(None, 4), version=layouts, format=layouts, checkpoint_format=layouts)
    _require(AWQ, keys, zero_point=(None, True))
    if keys.get("backend") == "llm-awq":
        raise _refusal(AWQ, "backend", keys)
    _refuse_any(AWQ, keys, "rotation", "adapter")
    return Quantisation(AWQ, GROUPED_FORMATS[4, _LARGEST_GROUP], group_sizes=_sizes(keys, "group_size", "q_group_size"))


def _gptq(keys: Keys) -> Quantisation:
    """Its first format stores each zero point less one."""
    layouts = None, "gptq", "gptq_v2"
    _require(GPTQ, keys, bits=(4, 8), checkpoint_format=layouts, format=layouts, pack_dtype=(None, "int32"))
    _refuse_any(GPTQ, keys, "is_marlin_format", "rotation", "adapter")
    is_second = str(keys.get("checkpoint_format") or keys.get("format")).lower() == "gptq_v2"
    format = GROUPED_FORMATS[4 if keys.get("dynamic") else keys["bits"], _LARGEST_GROUP]
    return Quantisation(GPTQ, format, group_sizes=_sizes(keys, "group_size"), zero_offset=0 if is_second else 1)


def _compressed(keys: Keys) -> Quantisation:
    """Its schemes for activations and for the cache only say how to round those, which we do less."""
    _require(COMPRESSED, keys.get("sparsity_config") or {}, format=(None, "dense"))
    _refuse_any(COMPRESSED, keys, "transform_config")
    groups = [group for group in (keys.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:  # only the cache is quantised, or pruned weights are stored whole
        return Quantisation(COMPRESSED, Format.BF16)
    _require(COMPRESSED, keys, format=_COMPRESSED_FORMATS)
    formats, blocks = [], set()
    for group in groups:
        _require(COMPRESSED, group, format=(None, *_COMPRESSED_FORMATS))
        weights, strategies = group["weights"], (None, "tensor", "channel", "group")
        if weights.get("type") == "float":
            _require(COMPRESSED, weights, num_bits=(8,), strategy=(*strategies, "block"), symmetric=(None, True))
            formats.append(Format.FP8)
        else:
            _require(COMPRESSED, weights, type=(None, "int"), num_bits=(4, 8), strategy=strategies)
            formats.append(GROUPED_FORMATS[weights["num_bits"], _LARGEST_GROUP])
        if weights.get("strategy") == "block":
            blocks.add(_block(COMPRESSED, weights, "block_structure"))
    if len(blocks) > 1:
        raise CheckpointError(f"the quantisation {COMPRESSED!r} has several kinds of block_structure; {USABLE_WEIGHTS}")
    return Quantisation(
        COMPRESSED,
        min(formats, key=lambda format: format.bytes_per_weight),
        next(iter(blocks), None),
        tuple(size for group in groups for size in _sizes(group["weights"], "group_size")),
        needs_zeros=all(group["weights"].get("symmetric") is False for group in groups),
    )


def _require(method: str, keys: Keys, **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        value = keys.get(key)
        if (value.lower() if isinstance(value, str) else value) not in values:
            raise _refusal(method, key, keys)


def _refuse_any(method: str, keys: Keys, *features: str) -> None:
    if feature := next(filter(keys.get, features), None):
        raise CheckpointError(f"the quantisation {method!r} with its {feature} is not supported; {USABLE_WEIGHTS}")


def _refusal(method: str, key: str, keys: Keys) -> CheckpointError:
    return CheckpointError(
        f"the quantisation {method!r} with the {key} {keys.get(key)!r} is not supported; {USABLE_WEIGHTS}"
    )


def _block(method: str, keys: Keys, key: str) -> tuple[int, int]:
    match keys.get(key):
        case [int(height), int(width)] if min(height, width) > 0:
            return height, width
    raise CheckpointError(f"the quantisation {method!r} needs two whole numbers above 0 as its {key}; {USABLE_WEIGHTS}")


def _sizes(keys: Keys, *names: str) -> tuple[int, ...]:
    """-1 stands for whole rows."""
    return tuple(size for size in map(keys.get, names) if type(size) is int and size > 0)
