"""PEFT's adapter_config.json."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, ValidationError

from foredraft.checkpoints.adapters import CONFIG_FILE
from foredraft.checkpoints.lora.adapter import unsupported
from foredraft.core.errors import CheckpointError

# The other starts, such as PiSSA's, take something out of the base's weights, which the adapter then counts on.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
# PEFT's variants are switched on by such keys, so one that is newer than this list is refused too.
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|invocation_string|layer_replication")
_HARMLESS = ("use_rslora", "use_dora", "runtime_config", "eva_config", "loftq_config", "corda_config", "velora_config")


class PeftConfig(BaseModel):
    """With PEFT's defaults. Which modules are adapted follows from the tensors."""

    model_config = ConfigDict(frozen=True)

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    use_rslora: bool | None = None
    use_dora: bool | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def is_copied(self, module: str) -> bool:
        return not self.ensure_weight_tying and module.endswith(tuple(self.modules_to_save or ()))

    def token_ids(self, module: str) -> list[int]:
        ids = self.trainable_token_indices or []
        return ids if isinstance(ids, list) else next((ids[key] for key in ids if module.endswith(key)), [])


def read_peft_config(name: str, keys: Mapping[str, Any]) -> PeftConfig:
    allowed = {"peft_type": ("LORA",), "task_type": (None, "CAUSAL_LM"), "init_lora_weights": _PLAIN_STARTS}
    for key, values in allowed.items():
        if keys.get(key) not in values:
            raise unsupported(name, f"the {key} {keys.get(key)!r}")
    for key, value in keys.items():
        if value and _VARIANT.fullmatch(key) and key not in _HARMLESS:
            raise unsupported(name, key)
    try:
        config = PeftConfig.model_validate(keys)
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            re.compile(pattern)
    except ValidationError as error:
        problem = error.errors()[0]
        raise CheckpointError(f"{problem['loc'][0]} in {CONFIG_FILE} of {name} is wrong: {problem['msg']}") from error
    except re.error as error:
        raise CheckpointError(f"the pattern {error.pattern!r} in {CONFIG_FILE} of {name} is wrong: {error}") from error
    return config


def _by_pattern(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    """The first that matches the end of the name, from a dot on."""
    tails = [module, *(module[dot.end() :] for dot in re.finditer(r"\.", module))]
    for pattern, value in (patterns or {}).items():
        if any(re.fullmatch(pattern, tail) for tail in (tails[:1] if pattern.startswith("^") else tails)):
            return value
    return default
