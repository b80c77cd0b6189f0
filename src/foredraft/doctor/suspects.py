"""The settings that a drafter may have been trained with, if its config or our reading of it is wrong.

Each is an edit that a user can make, applied to the config and read back, so the fix that is named is the one measured.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from foredraft.core.errors import CheckpointError
from foredraft.drafters.dflash.spec import DFlashSpec
from foredraft.drafters.layout import INTERLEAVED, SPLIT_HALF
from foredraft.drafters.selection import FeatureCheckpoint
from foredraft.target.spec import TargetSpec

_USUAL_ROPE_BASES = (1e4, 1e5, 5e5, 1e6, 5e6, 1e7)


@dataclass(frozen=True)
class Suspect:
    setting: str
    value: str
    fix: str
    drafter: FeatureCheckpoint
    layout: str


def suspects(drafter: FeatureCheckpoint, layout: str, target: TargetSpec) -> Iterator[Suspect]:
    drafter = drafter.with_taps(drafter.spec.taps, target)  # so that a list of layers has one meaning
    other = INTERLEAVED if layout == SPLIT_HALF else SPLIT_HALF
    fix = f"pass --draft-rope {other}, or {_fix(drafter, 'is_neox_style', other == SPLIT_HALF)}"
    yield Suspect("rotary layout", other, fix, drafter, other)
    for setting, label, key, value in _edits(drafter, target):
        with suppress(CheckpointError):  # such as a tap past the last layer
            edited = FeatureCheckpoint.read(drafter.checkpoint, drafter.config.with_key(key, value), target)
            yield Suspect(setting, label or json.dumps(value), _fix(drafter, key, value), edited, layout)


def _fix(drafter: FeatureCheckpoint, key: str, value: object) -> str:
    place = "the config.json of its safetensors, and use those" if drafter.checkpoint.gguf else "its config.json"
    return f"set {'.'.join(drafter.config.path_of(key))} to {json.dumps(value)} in {place}"


def _edits(drafter: FeatureCheckpoint, target: TargetSpec) -> Iterator[tuple[str, str, str, object]]:
    config, spec = drafter.config, drafter.spec
    for base in sorted({*_USUAL_ROPE_BASES, *(rotary.base for rotary in target.rotaries)} - {spec.rotary.base}):
        yield "RoPE base", "", "rope_theta", int(base) if base == int(base) else base
    for shift in (-1, 1):
        yield "taps", "", config.tap_ids.key, [tap - config.tap_ids.offset + shift for tap in spec.taps]
    if not isinstance(spec, DFlashSpec):
        return
    label = "anchor is context only" if spec.sample_from_anchor else "anchor predicts"
    yield "anchor convention", label, "sample_from_anchor", not spec.sample_from_anchor
    # The speculators format has no way to make a full-attention layer causal.
    masks = [mask for mask in spec.stack.masks if mask.window or not config.speculators]
    for causal in (True, False):
        if any(mask.causal != causal for mask in masks):
            key, value = ("sliding_window_non_causal", not causal) if config.speculators else ("is_causal", causal)
            yield "block attention", "causal" if causal else "bidirectional", key, value
    if len({bool(mask.window) for mask in masks}) > 1 and any(mask.causal != bool(mask.window) for mask in masks):
        yield (
            "block attention",
            "causal in sliding layers",
            "is_causal" if "is_causal" in config.keys else "causal",
            None,
        )
