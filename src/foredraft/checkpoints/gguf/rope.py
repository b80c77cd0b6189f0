"""From a GGUF's keys to transformers' `rope_parameters`. Where a key has two names, the second is Ollama's."""

import math
from typing import Any

from foredraft.checkpoints.gguf.hyperparameters import Hyperparameters

DEFAULT_BASE = 10_000.0

_UNSCALED = ("none", "default", "mrope")
_YARN_KEYS = {
    "beta_fast": ("yarn_beta_fast", "beta_fast"),
    "beta_slow": ("yarn_beta_slow", "beta_slow"),
    "mscale_all_dim": ("yarn_log_multiplier", "mscale_all_dim"),
    "mscale": ("mscale",),
    "attention_factor": ("yarn_attn_factor", "attn_factor"),
    "extrapolation_factor": ("yarn_ext_factor", "extrapolation_factor"),
}


def parameters(keys: Hyperparameters, *, base: float = DEFAULT_BASE, kind: str = "linear") -> dict[str, Any]:
    """`base` and `kind` are for a file that states none. The first files had only the factor of a linear scaling."""
    base = keys.first(float, "rope.freq_base", "rope.global.freq_base") or base
    kind = keys.optional("rope.scaling.type", str) or kind
    factor = keys.first(float, "rope.scaling.factor", "rope.scale_linear") or 1.0
    if kind == "yarn":
        return {"rope_type": kind, "rope_theta": base, "factor": factor, **_yarn(keys)}
    keys.ignore("rope.scaling.original_context_length", "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")
    keys.expect("rope.scaling.attn_factor", 1.0)
    if kind in _UNSCALED or (kind == "linear" and factor == 1):
        return unscaled(base)
    if kind != "linear":
        raise keys.wrong("rope.scaling.type", "none, linear or yarn")
    return {"rope_type": kind, "rope_theta": base, "factor": factor}


def unscaled(base: float) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": base}


def original_length(keys: Hyperparameters) -> int:
    return keys.optional("rope.scaling.original_context_length", int) or keys.size("context_length")


def rotated_share(channels: int, head_size: int) -> float:
    """Readers of a config cut the product off, so it must not fall short."""
    share = channels / head_size
    return share if int(share * head_size) == channels else math.nextafter(share, 1)


def sections(keys: Hyperparameters) -> dict[str, Any]:
    """M-RoPE's. Without them, the architecture's own apply."""
    names = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")
    keys.ignore(*names, "rope.mrope_interleaved", "mrope_interleaved")
    for name in names:
        if stated := keys.listed(name, int):
            if any(stated[3:]) or min(stated) < 0:
                raise keys.wrong(name, "three counts of frequencies")
            return {"mrope_section": stated[:3]}
    return {}


def _yarn(keys: Hyperparameters) -> dict[str, Any]:
    found = {name: keys.first(float, *(f"rope.scaling.{key}" for key in own)) for name, own in _YARN_KEYS.items()}
    yarn: dict[str, Any] = {name: value for name, value in found.items() if value}
    if yarn.pop("extrapolation_factor", 1) != 1:
        stated = next(key for key in _YARN_KEYS["extrapolation_factor"] if f"rope.scaling.{key}" in keys)
        raise keys.wrong(f"rope.scaling.{stated}", "1")
    if yarn.get("attention_factor", 1) < 1:  # from a config's `attn_factor`, on which no reference acts
        del yarn["attention_factor"]
    if "mscale_all_dim" in yarn:
        yarn.setdefault("mscale", 1.0)
    if (truncates := keys.optional("rope.scaling.yarn_truncate", bool)) is not None:
        yarn["truncate"] = truncates
    return yarn | {"original_max_position_embeddings": original_length(keys)}
