"""A DFlash config in z-lab's format, read against the target that it is to draft for."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.config import not_supported_yet
from foredraft.errors import CheckpointError, DrafterMismatchError
from foredraft.layers.attention import Mask
from foredraft.layers.rotary import Rotary
from foredraft.layers.stack import ATTENTION, Shapes, StackShape
from foredraft.models import configs
from foredraft.models.spec import TargetSpec

_log = logging.getLogger(__name__)

ARCHITECTURE = "DFlashDraftModel"
FORMAT_VERSION = 1
"""Of the folders that our trainer writes, under `foredraft.format_version` in their config."""

_UNSUPPORTED_KEYS = ("attention_sink_bias", "attention_value_scale", "backbone_rotary_base", "projector_type")
_TRAINING_KEYS = ("num_anchors", "loss_decay_gamma")
_ROPE_LAYOUT_KEYS = ("is_neox_style", "rope_is_neox_style")
_SUPPORTED_KEYS = (
    *("block_size", "mask_token_id", "sample_from_anchor", "draft_vocab_size"),
    *("target_layer_ids", "num_target_layers", "target_hidden_size"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("is_causal", "causal", "use_swa", "swa_window_size", *_ROPE_LAYOUT_KEYS),
)


@dataclass(frozen=True, kw_only=True)
class DFlashSpec:
    stack: StackShape
    rotary: Rotary
    taps: tuple[int, ...]
    block_size: int
    mask_token: int
    sample_from_anchor: bool
    draft_vocab_size: int
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None

    @classmethod
    def read(cls, name: str, fields: Mapping[str, Any], target: TargetSpec, rope_layout: str = "auto") -> "DFlashSpec":
        with configs.reading_config(name):
            nested = fields.get("dflash_config") or {}
            keys = {key: value for source in (fields, nested) for key, value in source.items() if value is not None}
            _refuse_unsupported(keys, rope_layout)
            if unknown := sorted(set(nested) - {*_SUPPORTED_KEYS, *_UNSUPPORTED_KEYS, *_TRAINING_KEYS}):
                _log.warning("%s: unknown keys in dflash_config may cost acceptance: %s", name, ", ".join(unknown))
            # Qwen3's config drops the window unless use_sliding_window is set; here layer_types alone decides.
            sliding = "sliding_attention" in (fields.get("layer_types") or ())
            config = configs.parse_config("qwen3", {**fields, "use_sliding_window": True} if sliding else fields)
            biased = ATTENTION if config.attention_bias else ()
            stack = configs.stack_shape(config, _masks(config, keys), biased=biased, head_norms=True)
            spec = cls(
                stack=stack,
                rotary=configs.rotary(config, stack.head_size),
                taps=_taps(keys, stack.num_layers, target.stack.num_layers),
                block_size=configs.positive("block_size", keys.get("block_size", 16)),
                mask_token=keys.get("mask_token_id", -1),
                sample_from_anchor=bool(keys.get("sample_from_anchor")),
                draft_vocab_size=configs.positive("draft_vocab_size", keys.get("draft_vocab_size", target.vocab_size)),
                embedding_scale=float(keys.get("input_embedding_scale", 1)),
                logit_scale=float(keys.get("output_multiplier", 1)),
                logit_cap=float(keys.get("final_logit_softcapping", 0)) or None,
            )
            spec._check(keys, target)
            return spec

    @property
    def trained_tokens(self) -> int:
        """The longest draft that training taught."""
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    def block_rows(self, num_tokens: int) -> int:
        return num_tokens if self.sample_from_anchor else num_tokens + 1

    def tensor_shapes(self) -> Shapes:
        """Without the optional embedding, head and vocabulary map."""
        hidden = self.stack.hidden_size
        context: Shapes = {"fc.weight": (hidden, len(self.taps) * hidden), "hidden_norm.weight": (hidden,)}
        return context | self.stack.tensor_shapes("")

    def _check(self, keys: Mapping[str, Any], target: TargetSpec) -> None:
        for key, actual in (
            ("hidden_size", target.stack.hidden_size),
            ("target_hidden_size", target.stack.hidden_size),
            ("num_target_layers", target.stack.num_layers),
            ("vocab_size", target.vocab_size),
        ):
            if keys.get(key, actual) != actual:
                raise _misfit(target, f"its {key} is {keys[key]}, and the target's is {actual}")
        if not all(0 <= tap <= target.stack.num_layers for tap in self.taps):
            ids = [tap - 1 for tap in self.taps]
            raise _misfit(
                target, f"its target_layer_ids are {ids}, and the target has {target.stack.num_layers} layers"
            )
        if self.draft_vocab_size > target.vocab_size:
            raise _misfit(target, f"its draft_vocab_size is above the target's {target.vocab_size} tokens")
        if type(self.mask_token) is not int or not 0 <= self.mask_token < target.vocab_size:
            found = keys.get("mask_token_id")
            raise CheckpointError(f"mask_token_id must be a token id below {target.vocab_size}, not {found!r}")
        if self.trained_tokens < 1:
            raise CheckpointError("a block_size of 1 leaves no room for a draft after the anchor")


def _misfit(target: TargetSpec, reason: str) -> DrafterMismatchError:
    return DrafterMismatchError(
        f"this drafter does not fit {target.name}: {reason}; use one made for this target, or `foredraft train` one"
    )


def _refuse_unsupported(keys: Mapping[str, Any], rope_layout: str) -> None:
    if unsupported := [key for key in _UNSUPPORTED_KEYS if keys.get(key)]:
        raise CheckpointError(f"this drafter needs {' and '.join(unsupported)}, which Foredraft does not implement")
    for key in _ROPE_LAYOUT_KEYS:
        if rope_layout == "auto" and not keys.get(key, True):
            raise not_supported_yet(f"interleaved RoPE ({key} is false)", "use a drafter with the split-half layout")
    version = keys.get("foredraft", {}).get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise CheckpointError(f"this drafter has format version {version!r}, not {FORMAT_VERSION}; upgrade Foredraft")


def _masks(config: configs.Config, keys: Mapping[str, Any]) -> list[Mask]:
    declared = keys.get("is_causal", keys.get("causal"))
    if keys.get("use_swa"):
        window = configs.positive("swa_window_size", keys.get("swa_window_size", keys.get("sliding_window")))
        return [Mask(bool(declared), window)] * int(config.num_hidden_layers)
    return [Mask(bool(window if declared is None else declared), window) for window in configs.windows(config)]


def _taps(keys: Mapping[str, Any], num_layers: int, num_target_layers: int) -> tuple[int, ...]:
    """The config numbers a layer by its output, and a tap is numbered by the layer that it enters."""
    ids = keys.get("target_layer_ids")
    if ids is None and num_layers == 1:
        ids = [num_target_layers // 2]
    elif ids is None:
        ids = [round(1 + i * (num_target_layers - 4) / (num_layers - 1)) for i in range(num_layers)]
    if not isinstance(ids, list) or not ids or any(type(id) is not int for id in ids):
        raise CheckpointError(f"target_layer_ids must be a list of layer numbers, not {ids!r}")
    return tuple(id + 1 for id in ids)
