"""From a GGUF's keys to transformers' `rope_parameters`."""

from typing import Any

from foredraft.checkpoints.gguf.hyperparameters import Hyperparameters

_DEFAULT_BASE = 10_000.0
_YARN_KEYS = {
    "beta_fast": ("rope.scaling.yarn_beta_fast", float),
    "beta_slow": ("rope.scaling.yarn_beta_slow", float),
    "attention_factor": ("rope.scaling.yarn_attn_factor", float),
    "truncate": ("rope.scaling.yarn_truncate", bool),
}


def parameters(keys: Hyperparameters) -> dict[str, Any]:
    base = keys.optional("rope.freq_base", float) or _DEFAULT_BASE
    kind = keys.optional("rope.scaling.type", str) or "linear"  # the first files state only a factor
    factor = keys.optional("rope.scaling.factor", float) or keys.optional("rope.scale_linear", float) or 1.0
    original = keys.optional("rope.scaling.original_context_length", int) or keys.size("context_length")
    if kind == "none" or (kind == "linear" and factor == 1):
        return {"rope_type": "default", "rope_theta": base}
    scaled = {"rope_type": kind, "rope_theta": base, "factor": factor}
    if kind == "linear":
        return scaled
    if kind != "yarn":
        raise keys.wrong("rope.scaling.type", "none, linear or yarn")
    keys.expect("rope.scaling.yarn_ext_factor", 1.0)
    stated = {name: keys.needed(key, type) for name, (key, type) in _YARN_KEYS.items() if key in keys}
    return scaled | stated | {"original_max_position_embeddings": original}
